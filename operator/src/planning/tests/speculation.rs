//! Speculative decoding: what a draft adds to a plan, and what is refused.

use super::*;
use crate::claim::Access;
use crate::history::{pods_digest, undone_to};

fn on_hub(repo: &str) -> Value {
    json!({"huggingFace": {"repo": repo}})
}

fn claim(name: &str, access: Access, capacity: Option<Bytes>) -> Claim {
    Claim { name: name.to_owned(), access, nodes: None, capacity }
}

fn plan_with_draft(input: PlanInput, config: &str, nodes: &[Value]) -> Result<Plan, Cause> {
    let draft = draft_source(input.spec, "d1");
    PlanInput { draft_source: Some(&draft), ..input }.plan(&source(config), &fleet(nodes))
}

fn planned(spec: &InferenceModelSpec) -> Plan {
    plan_with_draft(plan_input(spec), LLAMA_8B, &[a100(1)]).unwrap()
}

#[test]
fn the_plan_counts_the_draft_and_records_its_commit() {
    let (plain, plan) =
        (plan(LLAMA_8B, &spec(json!({})), &[a100(1)]).unwrap(), planned(&spec(drafting(on_hub("meta/small")))));
    assert!(json!(plain).get("speculation").is_none());
    assert!(plan.summary.contains("It speculates by draft, up to 7 tokens ahead."), "{}", plan.summary);
    assert!(plan.ranks[0].weight_bytes > plain.ranks[0].weight_bytes && plan.kv_cache_tokens < plain.kv_cache_tokens);
    let recorded = plan.speculation.unwrap();
    assert_eq!((recorded.num_speculative_tokens, recorded.draft_commit.as_deref()), (7, Some("d1")));
}

#[test]
fn what_does_not_suit_the_model_is_refused_with_its_field() {
    let drafted = spec(drafting(on_hub("meta/small")));
    let words = "speculation.model (meta/small) does not suit the model: the draft model has another vocabulary";
    assert_rejected(plan_with_draft(plan_input(&drafted), LLAMA_70B, &[a100(4)]), Reason::InvalidSpec, words);
    for (fields, words) in [
        (json!({"speculation": {"method": "mtp"}}), "speculation.method does not suit the model"),
        (json!({"speculation": {"method": "ngram"}, "task": "embed"}), "not for task embed"),
    ] {
        assert_rejected(plan(LLAMA_8B, &spec(fields), &[a100(1)]), Reason::InvalidSpec, words);
    }
    let with_old_image = PlanInput { legacy_image: Some("runtime:1"), ..plan_input(&drafted) };
    let refused = plan_with_draft(with_old_image, LLAMA_8B, &[a100(1)]);
    assert_rejected(refused, Reason::InvalidSpec, "too old for speculation");
}

#[test]
fn a_replica_that_spans_nodes_says_that_it_does_not_speculate_and_fetches_no_draft() {
    let mut spec = spec(drafting(on_hub("meta/small")));
    spec.max_nodes = Some(4);
    let llama_3 = include_str!("../../../../planner/tests/configs/llama-3.3-70b.json");
    let plan = plan_with_draft(plan_input(&spec), llama_3, &small_nodes(4)).unwrap();
    assert!(plan.spans_nodes() && plan.speculation.is_none());
    assert!(plan.summary.contains("It does not speculate"), "{}", plan.summary);
    assert!(!plan_input(&spec).draft().unwrap().needs_download(&plan, None));
    let pod = json!(deployment(&spec, &plan).spec.unwrap().template).to_string();
    assert!(!pod.contains("draft") && !pod.contains("specul"), "{pod}");

    let drafts = claim("drafts", Access::OneNode, None);
    let input = PlanInput { draft_claim: Some(&drafts), ..plan_input(&spec) };
    let refused = plan_with_draft(input, llama_3, &small_nodes(4));
    assert_rejected(refused, Reason::InsufficientGpuMemory, "Only one node can mount the claim drafts");
}

#[test]
fn each_of_the_two_downloads_counts_where_it_goes() {
    let (hub, s3, volume) = (on_hub("a/b"), json!({"s3": {"uri": "s3://b/m"}}), json!({"volume": {"claimName": "c"}}));
    let cached = json!({"huggingFace": {"repo": "a/b", "cache": {"claimName": "c"}}});
    let download = |model: &Value, draft: &Value, capacity| {
        let spec = spec(json!({"model": model, "speculation": {"method": "draft", "model": draft}}));
        let claim = spec.model.claim_name().map(|name| claim(name, Access::AnyNode, capacity));
        let input = PlanInput { claim: claim.as_ref(), ..plan_input(&spec) };
        plan_with_draft(input, LLAMA_8B, &[a100(1)]).map(|plan| plan.download_bytes).map_err(|cause| cause.reason)
    };
    let bytes = |config: &str| ModelConfig::parse(config).unwrap().checkpoint_bytes().0;
    let (own, of_draft) = (bytes(LLAMA_8B), bytes(&draft_source(&spec(drafting(hub.clone())), "").config));
    for (model, draft, capacity, expected) in [
        (&hub, &hub, None, Ok(own + of_draft)),
        (&hub, &volume, None, Ok(own)),
        (&volume, &hub, None, Ok(of_draft)),
        (&volume, &volume, None, Ok(0)),
        (&cached, &hub, Some(own + of_draft), Ok(0)),
        (&cached, &hub, Some(own), Err(Reason::InsufficientDisk)),
        (&cached, &s3, Some(own), Ok(of_draft)),
    ] {
        assert_eq!(download(model, draft, capacity.map(Bytes)), expected, "{model} {draft}");
    }
}

#[test]
fn the_draft_keeps_its_commit_until_its_own_source_is_edited_or_a_replan() {
    let first = spec(drafting(on_hub("meta/small")));
    let plan = planned(&first);
    let commits = |spec: &InferenceModelSpec, replan| {
        let input = PlanInput { current_plan: Some(&plan), replan, ..plan_input(spec) };
        [input.pinned_commit(), input.pinned_draft_commit()].map(|commit| commit.is_some())
    };
    let other_model = InferenceModelSpec { model: serde_json::from_value(on_hub("a/b")).unwrap(), ..first.clone() };
    let other_draft = spec(drafting(on_hub("meta/smaller")));
    assert_eq!(commits(&InferenceModelSpec { shards: Some(1), ..first.clone() }, None), [true, true]);
    assert_eq!(commits(&other_model, None), [false, true]);
    assert_eq!(commits(&other_draft, None), [true, false]);
    assert_eq!(commits(&first, Some("again")), [false, false]);

    let mut moved = plan.clone();
    moved.speculation.as_mut().unwrap().draft_commit = Some("d2".to_owned());
    assert_ne!(pods_digest(&moved), pods_digest(&plan));

    let is_restored_after = |later: Plan| {
        let ready = [later, plan.clone()].map(|plan| Revision { plan, pod_template: String::new() });
        undone_to(&ready, &plan.spec_digest).is_some()
    };
    assert!(is_restored_after(crate::fixtures::plan(LLAMA_8B, &spec(json!({})), &[a100(1)]).unwrap()));
    assert!(!is_restored_after(planned(&other_draft)));
}

#[test]
fn only_mtp_has_the_model_read_again() {
    let digest = |fields| plan_input(&spec(fields)).source_digest();
    assert_eq!(digest(json!({})), digest(drafting(on_hub("meta/small"))));
    assert_ne!(digest(json!({})), digest(json!({"speculation": {"method": "mtp"}})));
}
