//! Plans for runtimes that are too old for a plan document.

use super::*;

const GEMMA_4B: &str = include_str!("../../../../planner/tests/configs/gemma-3-4b.json");

/// The plan that replaces one whose pod refused its document.
fn fallback(config: &str, fields: Value, nodes: &[Value]) -> Plan {
    let spec = spec(fields);
    let first = plan(config, &spec, nodes).unwrap();
    let input = PlanInput { current_plan: Some(&first), legacy_image: Some(&first.runtime_image), ..plan_input(&spec) };
    assert!(first.version == PLAN_VERSION && !input.can_keep(&first, &fleet(nodes), &[]));
    input.plan(&source(config), &fleet(nodes)).unwrap()
}

#[test]
fn an_image_that_took_flags_keeps_getting_them_until_a_replan() {
    let old = fallback(LLAMA_8B, json!({}), &[a10g(4)]);
    assert!(old.version == 1 && old.summary.contains("plan version 1"), "{old:?}");
    assert!(plan_input(&spec(json!({"replicas": 3}))).can_keep(&old, &fleet(&[a10g(4)]), &[]));

    let version = |fields, replan, default_image| {
        let spec = spec(fields);
        let input = PlanInput { current_plan: Some(&old), replan, default_image, ..plan_input(&spec) };
        input.plan(&source(LLAMA_8B), &fleet(&[a100(8)])).unwrap().version
    };
    assert_eq!(version(json!({}), None, "runtime:2"), 1);
    assert_eq!(version(json!({"shards": 2}), None, "runtime:1"), 1);
    assert_eq!(version(json!({"runtimeImage": "runtime:1"}), None, "runtime:2"), 1);
    assert_eq!(version(json!({"shards": 2}), None, "runtime:2"), PLAN_VERSION);
    assert_eq!(version(json!({}), Some("now"), "runtime:1"), PLAN_VERSION);
}

/// The figures are the most that a runtime of version 1 finds room for. It would refuse a longer context.
#[test]
fn a_plan_of_version_1_asks_for_no_more_than_such_a_runtime_can_hold() {
    for (config, fields, gpus, most) in [
        (GEMMA_4B, json!({}), 1, 86_688),
        (GEMMA_4B, json!({"shards": 2, "minConcurrentSequences": 4}), 2, 52_944),
        (LLAMA_8B, json!({}), 1, 28_736),
        (LLAMA_8B, json!({"shards": 2, "minConcurrentSequences": 4}), 2, 40_304),
    ] {
        let context = fallback(config, fields, &[a10g(gpus)]).max_context_tokens;
        assert!((most * 9 / 10..=most).contains(&context), "{context} tokens, where {most} fit");
    }
}

#[test]
fn a_field_that_an_old_image_would_refuse_is_an_invalid_spec() {
    let verdict = |fields| {
        let spec = spec(fields);
        let input = plan_input(&spec);
        PlanInput { legacy_image: Some(input.default_image), ..input }.plan(&source(LLAMA_8B), &fleet(&[a10g(4)]))
    };
    assert_eq!(verdict(json!({"toolCallParser": "hermes"})).unwrap().version, 1);
    for (field, value) in [
        ("chatTemplate", json!({"inline": "{{ messages }}"})),
        ("model", json!({"s3": {"uri": "s3://models/llama"}})),
        ("model", json!({"oci": {"reference": "registry.example/llama"}})),
        ("reasoningParser", json!("qwen3")),
        ("toolCallParser", json!("pythonic")),
    ] {
        let cause = verdict(json!({field: value})).unwrap_err();
        assert!(cause.reason == Reason::InvalidSpec && cause.message.contains(field), "{cause}");
    }
}
