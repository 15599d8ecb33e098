use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::fixtures::{LLAMA_8B, LLAMA_70B, a10g, fleet, gpu_node, labelled, node, plan, source, spec};

fn a100(count: u32) -> Node {
    gpu_node(count, "NVIDIA-A100-SXM4-80GB", 81920)
}

fn cordoned(original: Node) -> Node {
    Node { taints: node(json!({"spec": {"unschedulable": true}})).taints, ..original }
}

fn placed(plan: Result<Plan, Unplanned>) -> String {
    let plan = plan.unwrap();
    format!("{} x {}", plan.shards, plan.gpu_product.unwrap())
}

#[track_caller]
fn assert_rejected(plan: Result<Plan, Unplanned>, reason: Reason, words: &str) {
    let unplanned = plan.unwrap_err();
    assert_eq!(unplanned.reason, reason, "{}", unplanned.message);
    assert!(unplanned.message.contains(words), "{}", unplanned.message);
}

#[test]
fn gpus_of_different_nodes_are_never_added_up() {
    let twin = Node { name: "twin".to_owned(), ..a10g(4) };
    let nodes = [a10g(4), twin, gpu_node(2, "NVIDIA-L4", 23034)];
    assert_rejected(plan(LLAMA_70B, &spec(json!({})), &nodes), Reason::InsufficientGpuMemory, "8 × NVIDIA-A10G");
}

#[test]
fn the_pool_that_ties_up_the_least_memory_wins() {
    let nodes = [a10g(4), a10g(8), a100(8)];
    assert_eq!(placed(plan(LLAMA_70B, &spec(json!({})), &nodes)), "2 x NVIDIA-A100-SXM4-80GB");
    assert_eq!(placed(plan(LLAMA_8B, &spec(json!({})), &nodes)), "1 x NVIDIA-A10G");
}

#[test]
fn an_edit_stays_on_the_pool_in_force_while_it_fits() {
    let first = plan(LLAMA_70B, &spec(json!({})), &[a10g(8)]).unwrap();
    let edit = |fields| super::plan(&spec(fields), &source(LLAMA_70B), &fleet(&[a10g(8), a100(8)]), Some(&first));
    assert_eq!(placed(edit(json!({"maxContextTokens": 1024}))), "8 x NVIDIA-A10G");
    assert_eq!(placed(edit(json!({"shards": 4}))), "4 x NVIDIA-A100-SXM4-80GB");
}

#[test]
fn turns_at_a_shared_gpu_are_not_gpus() {
    let signs =
        [("sharing-strategy", "time-slicing"), ("replicas", "4"), ("count", "2"), ("product", "NVIDIA-A10G-SHARED")];
    for sign in signs {
        let nodes = [labelled(a10g(8), &[sign])];
        assert_rejected(plan(LLAMA_70B, &spec(json!({})), &nodes), Reason::InsufficientGpuMemory, "shared or sliced");
        assert_eq!(plan(LLAMA_8B, &spec(json!({})), &nodes).unwrap().shards, 1, "{sign:?}");
    }
}

#[test]
fn mps_divides_the_memory_and_a_mig_slice_serves_one_shard() {
    let mps = labelled(a10g(2), &[("sharing-strategy", "mps"), ("replicas", "2"), ("count", "1")]);
    let slices = gpu_node(7, "NVIDIA-A100-SXM4-80GB-MIG-1g.10gb", 9728);
    for node in [mps, slices] {
        assert_rejected(plan(LLAMA_8B, &spec(json!({})), &[node]), Reason::InsufficientGpuMemory, "on 1 GPU");
    }
}

#[test]
fn old_gpus_are_refused_by_name_or_by_their_compute_label() {
    let unknown = labelled(gpu_node(8, "Quadro-RTX-8000", 49152), &[("compute.major", "7"), ("compute.minor", "5")]);
    assert_rejected(plan(LLAMA_8B, &spec(json!({})), &[unknown]), Reason::NoEligibleNodes, "Quadro-RTX-8000 is sm_75");
    let t4 = gpu_node(8, "Tesla-T4", 15360);
    assert_rejected(plan(LLAMA_8B, &spec(json!({})), &[t4]), Reason::NoEligibleNodes, "Tesla-T4 is sm_75");
}

#[test]
fn a_rejection_names_the_nodes_that_were_left_out() {
    let rejection = |nodes: &[Node]| plan(LLAMA_70B, &spec(json!({})), nodes);
    assert_rejected(rejection(&[]), Reason::NoEligibleNodes, "device: cpu");
    assert_rejected(rejection(&[a10g(4), cordoned(a10g(8))]), Reason::InsufficientGpuMemory, "are cordoned");
    assert_rejected(rejection(&[Node { allocatable_gpus: 0, ..a10g(8) }]), Reason::NoEligibleNodes, "no allocatable");
    let bare = Node { labels: Default::default(), ..a10g(8) };
    assert_rejected(rejection(&[bare]), Reason::NoEligibleNodes, "lack the label nvidia.com/gpu.product");
}

#[test]
fn memory_comes_from_the_label_then_the_spec_then_the_table() {
    let unlabelled = |product| {
        let mut node = gpu_node(8, product, 0);
        node.labels.remove("nvidia.com/gpu.memory");
        [node]
    };
    let stating = |product| spec(json!({"gpu": {"type": product, "memory": "80Gi"}}));
    assert_eq!(placed(plan(LLAMA_70B, &stating("A10G"), &[a10g(8)])), "8 x NVIDIA-A10G");
    assert_eq!(placed(plan(LLAMA_70B, &stating("Z9"), &unlabelled("NVIDIA-Z9"))), "2 x NVIDIA-Z9");
    assert_eq!(placed(plan(LLAMA_70B, &spec(json!({})), &unlabelled("NVIDIA-A10G"))), "8 x NVIDIA-A10G");
    assert_rejected(plan(LLAMA_70B, &spec(json!({})), &unlabelled("NVIDIA-Z9")), Reason::NoEligibleNodes, "gpu.memory");
}

#[test]
fn the_gpu_field_chooses_among_nodes_or_describes_one_to_come() {
    let nodes = [a10g(4), a100(8), gpu_node(1, "NVIDIA-GeForce-RTX-4090", 24564)];
    let on = |config, gpu| plan(config, &spec(json!({"gpu": gpu})), &nodes);
    assert_eq!(placed(on(LLAMA_8B, json!({"type": "A100-80GB"}))), "1 x NVIDIA-A100-SXM4-80GB");
    assert_eq!(placed(on(LLAMA_8B, json!({"type": "RTX4090"}))), "1 x NVIDIA-GeForce-RTX-4090");
    assert_rejected(on(LLAMA_8B, json!({"type": "A10"})), Reason::NoEligibleNodes, "do not match gpu.type");
    assert_rejected(on(LLAMA_8B, json!({"type": "Z9", "perNode": 1})), Reason::InvalidSpec, "set gpu.memory");

    let to_come = on(LLAMA_70B, json!({"type": "A10G", "perNode": 8})).unwrap();
    assert!(a10g(8).meets(&to_come.node_requirements) && !a10g(4).meets(&to_come.node_requirements));
}

#[test]
fn a_request_that_no_hardware_could_meet_is_an_invalid_spec() {
    let too_long = spec(json!({"maxContextTokens": 1_000_000}));
    assert_rejected(plan(LLAMA_70B, &too_long, &[]), Reason::InvalidSpec, "maxContextTokens");
}

#[test]
fn a_plan_holds_until_the_spec_or_the_nodes_force_a_change() {
    let plan = plan(LLAMA_70B, &spec(json!({})), &[a10g(8)]).unwrap();
    let holds = |fields, nodes: &[Node], occupied: &[&str]| still_holds(&plan, &spec(fields), &fleet(nodes), occupied);
    assert!(holds(json!({"replicas": 3, "podLabels": {"a": "b"}}), &[a10g(8), a100(8)], &[]));
    assert!(holds(json!({}), &[cordoned(a10g(8)), a100(8)], &[&a10g(8).name]));
    assert!(!holds(json!({}), &[cordoned(a10g(8)), a100(8)], &[]));
    assert!(!holds(json!({}), &[a10g(4)], &[]));
    assert!(!holds(json!({"memoryFraction": 0.95}), &[a10g(8)], &[]));
    assert!(!holds(json!({"nodeSelector": {"zone": "b"}}), &[a10g(8)], &[]));
}

#[test]
fn the_commit_is_kept_until_the_source_is_edited() {
    let plan = plan(LLAMA_70B, &spec(json!({})), &[a10g(8)]).unwrap();
    let revision = |fields| pinned_source(&spec(fields), Some(&plan)).revision;
    assert_eq!(revision(json!({"shards": 4})), plan.commit);
    assert_eq!(revision(json!({"model": {"huggingFace": {"repo": "meta/llama", "revision": "v2"}}})), "v2");
    assert_eq!(revision(json!({"model": {"huggingFace": {"repo": "meta/other"}}})), "main");
}

fn any_node() -> impl Strategy<Value = Node> {
    let products = prop::sample::select(vec!["NVIDIA-A10G", "NVIDIA-H100", "Tesla-T4", "X"]);
    let mib = prop::sample::select(vec![0, 1, 23028, 81559, u32::MAX.into(), u64::MAX]);
    let sharing = prop::sample::select(vec!["none", "none", "time-slicing", "mps"]);
    (0..9u32, products, mib, sharing, any::<bool>()).prop_map(|(count, product, mib, sharing, is_cordoned)| {
        let node = labelled(gpu_node(count, product, mib), &[("sharing-strategy", sharing)]);
        if is_cordoned { cordoned(node) } else { node }
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn a_plan_holds_where_it_was_made_whatever_the_nodes_are_called(nodes in prop::collection::vec(any_node(), 0..10)) {
        let spec = spec(json!({}));
        let named = |name: fn(usize) -> usize| -> Vec<Node> {
            let rename = |(index, node)| Node { name: name(index).to_string(), ..node };
            nodes.iter().cloned().enumerate().map(rename).collect()
        };
        let (forwards, backwards) = (named(|index| index), named(|index| 9 - index));
        let verdict = plan(LLAMA_70B, &spec, &forwards);
        prop_assert_eq!(&verdict, &plan(LLAMA_70B, &spec, &backwards));
        if let Ok(plan) = verdict {
            prop_assert!(still_holds(&plan, &spec, &fleet(&forwards), &[]));
            // Wherever the scheduler may put the pod, the model fits.
            for node in forwards.iter().filter(|node| node.meets(&plan.node_requirements)) {
                if node.objection(&spec).is_none() && node.allocatable_gpus >= plan.shards {
                    let there = self::plan(LLAMA_70B, &spec, std::slice::from_ref(node)).unwrap();
                    prop_assert_eq!(&there.ranks, &plan.ranks);
                }
            }
        }
    }
}
