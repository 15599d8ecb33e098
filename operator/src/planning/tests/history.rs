//! How the current plan affects the next.

use proptest::prelude::*;
use shardwright_planner::{Gpu, GpuNode, Shortfall};

use super::*;
use crate::pods::ModelPod;

fn first_plan() -> Plan {
    plan(LLAMA_70B, &spec(json!({})), &[a10g(8)]).unwrap()
}

/// By an operator whose default image has changed since the first plan.
fn next_plan(fields: Value, replan: Option<&str>, nodes: &[Value]) -> Result<Plan, Cause> {
    let (spec, first) = (spec(fields), first_plan());
    let input = PlanInput { current_plan: Some(&first), replan, default_image: "runtime:2", ..plan_input(&spec) };
    input.plan(&source(LLAMA_70B), &fleet(nodes))
}

#[test]
fn an_edit_stays_on_the_pool_in_force_while_it_fits_but_a_replan_does_not() {
    let nodes = [a10g(8), a100(8)];
    assert_eq!(placed(next_plan(json!({"maxContextTokens": 1024}), None, &nodes)), "8 x NVIDIA-A10G");
    assert_eq!(placed(next_plan(json!({"shards": 4}), None, &nodes)), "4 x NVIDIA-A100-SXM4-80GB");
    assert_eq!(placed(next_plan(json!({}), Some("now"), &nodes)), "2 x NVIDIA-A100-SXM4-80GB");
}

#[test]
fn the_image_changes_only_when_asked() {
    let image = |fields, replan| next_plan(fields, replan, &[a100(8)]).unwrap().runtime_image;
    assert_eq!(image(json!({"replicas": 2}), None), "runtime:1");
    assert_eq!(image(json!({"maxContextTokens": 1024}), None), "runtime:2");
    assert_eq!(image(json!({}), Some("now")), "runtime:2");
    assert_eq!(image(json!({"runtimeImage": "mine:7"}), Some("now")), "mine:7");
}

#[test]
fn a_plan_holds_until_the_spec_or_the_nodes_force_a_change() {
    let holds = |fields, nodes: &[Value], own: &[&str], others: u32| {
        let fleet = running(fleet(nodes), &[pod("other", "other", "8xNVIDIA-A10G", others)]);
        let pods: Vec<ModelPod> = own.iter().map(|node| (&pod("own", "llama", node, 8)).into()).collect();
        plan_input(&spec(fields)).can_keep(&first_plan(), &fleet, &Vec::from_iter(&pods))
    };
    assert!(holds(json!({"replicas": 3, "rollout": {"maxSurge": 2}}), &[a10g(8), a100(8)], &[""], 0));
    assert!(holds(json!({}), &[cordoned(a10g(8)), a100(8)], &["8xNVIDIA-A10G"], 0));
    assert!(!holds(json!({}), &[cordoned(a10g(8)), a100(8)], &[], 0));
    assert!(!holds(json!({}), &[a10g(4)], &["8xNVIDIA-A10G"], 0));
    assert!(!holds(json!({"memoryFraction": 0.95}), &[a10g(8)], &[], 0));
    assert!(holds(json!({}), &[a10g(8)], &[], 1));
    assert!(!holds(json!({}), &[a10g(8)], &[""], 1));
}

#[test]
fn a_pin_that_selects_no_node_any_more_is_dropped_once_a_pod_waits_for_it() {
    let host = "8xNVIDIA-A10G";
    let holds = |node: Value, own: &[&str]| {
        let pods: Vec<ModelPod> = own.iter().map(|node| (&pod("own", "llama", node, 8)).into()).collect();
        plan_input(&spec(json!({}))).can_keep(&first_plan(), &fleet(&[node]), &Vec::from_iter(&pods))
    };
    let relabelled = labelled(a10g(8), &[("memory", "22731")]);
    assert!(holds(relabelled.clone(), &[host]) && !holds(relabelled, &[host, ""]));
    // As while the device plugin or feature discovery restarts.
    assert!(holds(named(host, a10g(0)), &[host, ""]) && holds(bare_node(host, 8, json!({})), &[host, ""]));
}

#[test]
fn the_commit_is_kept_until_the_revision_is_edited() {
    let first = first_plan();
    let is_pinned = |fields, replan| {
        PlanInput { current_plan: Some(&first), replan, ..plan_input(&spec(fields)) }.pinned_commit().is_some()
    };
    assert!(is_pinned(
        json!({"model": {"huggingFace": {"repo": "meta/llama", "tokenSecretRef": {"name": "hf"}}}}),
        None
    ));
    assert!(!is_pinned(json!({"model": {"huggingFace": {"repo": "meta/llama", "revision": "v2"}}}), None));
    assert!(!is_pinned(json!({"model": {"huggingFace": {"repo": "meta/other"}}}), None));
    assert!(!is_pinned(json!({}), Some("now")));
}

/// If this fails, upgrading the operator restarts every model. A new field must be left out while it is unset.
#[test]
fn a_spec_has_the_digest_that_it_had_in_earlier_versions() {
    assert_eq!(first_plan().spec_digest, "b36c776c999ec1b0");
}

/// If this fails, the next edit of a stored model moves it to the newest commit of its branch.
#[test]
fn a_revision_has_the_digest_that_it_had_in_earlier_versions() {
    let digest = |model: Value| plan_input(&spec(json!({"model": model}))).revision_digest();
    assert_eq!(digest(json!({"huggingFace": {"repo": "meta/llama"}})), "f0ba39a53cebdaa7");
    assert_eq!(digest(json!({"volume": {"claimName": "models", "path": "a"}})), "d226131e76938b2e");
}

#[test]
fn what_another_process_holds_changes_no_plan() {
    let mut measurements = Vec::new();
    learn(&mut measurements, "NVIDIA-A10G", Shortfall::OtherProcess { held_bytes: 1 << 33 });
    assert_eq!(measurements, []);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_plan_that_allows_for_a_measurement_fits_what_was_measured(
        gpu_mib in 12_000..23_000u64, extra_mib in 0..6_000u64, percent in 80..=100u32,
    ) {
        let (gpu, extra, fraction) = (Bytes::mib(gpu_mib), Bytes::mib(extra_mib), f64::from(percent) / 100.0);
        let mut measurements = Vec::new();
        learn(&mut measurements, "NVIDIA-A10G", Shortfall::Overhead { gpu_bytes: gpu.0, extra_bytes: extra.0 });
        let spec = spec(json!({"memoryFraction": fraction}));
        let input = PlanInput { measurements: &measurements, ..plan_input(&spec) };
        prop_assert!(input.is_ruled_out(&plan(LLAMA_8B, &spec, &[a10g(8)]).unwrap()));
        let next = input.plan(&source(LLAMA_8B), &fleet(&[a10g(8)])).unwrap();
        prop_assert!(!input.is_ruled_out(&next));

        // As the runtime does with these flags.
        let flags = Request { shards: Some(next.shards), max_context_tokens: Some(next.max_context_tokens), ..input.request() };
        let found = GpuNode { gpu: Gpu { product: String::new(), memory: gpu, compute: None }, count: next.shards };
        let layout = planner::plan(&ModelConfig::parse(LLAMA_8B).unwrap(), &flags, &Hardware::Gpus(found)).unwrap();
        prop_assert!(layout.refit(|_| (gpu.share(fraction), layout.tightest_rank().reserve + extra)).is_ok());
    }
}

#[test]
fn an_undone_edit_gets_its_image_back_even_on_another_pool() {
    let edited = next_plan(json!({"maxContextTokens": 1024}), None, &[a100(8)]).unwrap();
    assert_eq!(edited.runtime_image, "runtime:2");
    let (spec, ready_revisions) = (spec(json!({})), &[Revision { plan: first_plan(), pod_template: String::new() }]);
    let input =
        PlanInput { current_plan: Some(&edited), ready_revisions, default_image: "runtime:2", ..plan_input(&spec) };
    assert_eq!(input.plan(&source(LLAMA_70B), &fleet(&[a100(8)])).unwrap().runtime_image, "runtime:1");
}
