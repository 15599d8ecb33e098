//! What `kubectl apply` refuses.

use serde_json::json;
use shardwright_cluster::{TestEnv, assert_mentions, eventually};

#[test]
fn an_invalid_resource_is_refused_with_the_cause() {
    let testenv = TestEnv::new("schema");
    let refusal = |name, repo, fields| testenv.try_apply(name, repo, fields).err().expect("it was accepted");
    let adapter = |name, hub| json!({"name": name, "model": {"huggingFace": crate::with(hub, json!({"repo": "a/b"}))}});

    assert_mentions(&refusal("llama-3.1", "a/b", json!({})), "the name becomes a Service name");
    assert_mentions(&refusal("70b", "a/b", json!({})), "the name becomes a Service name");
    assert_mentions(&refusal("m", "https://huggingface.co/a/b", json!({})), "spec.model.huggingFace.repo");
    for (fields, cause) in [
        (json!({"shards": 0}), "spec.shards"),
        (json!({"replicas": -1}), "spec.replicas"),
        (json!({"memoryFraction": 0}), "spec.memoryFraction"),
        (json!({"memoryFraction": 90}), "spec.memoryFraction"),
        (json!({"device": "tpu"}), "spec.device"),
        (json!({"device": "cpu", "gpu": {"type": "A10G"}}), "gpu has no meaning with device: cpu"),
        (json!({"device": "cpu", "memoryFraction": 0.5}), "memoryFraction has no meaning"),
        (json!({"shards": 8, "gpu": {"type": "A10G", "perNode": 4}}), "shards cannot exceed gpu.perNode"),
        (json!({"gpu": {"type": "Z9", "memory": "24"}}), "spec.gpu.memory"),
        (json!({"resources": {"limits": {"nvidia.com/gpu": 2}}}), "set shards"),
        (json!({"resources": {"requests": {"memory": "2 GB"}}}), "spec.resources.requests.memory"),
        (json!({"servedModelNames": ["$(HF_TOKEN)"]}), "spec.servedModelNames[0]"),
        (json!({"podLabels": {"shardwright.dev/model": "other"}}), "set by the operator"),
        (json!({"serviceAnnotations": {"a.b/c": "", "bad key": ""}}), "must be an annotation's name"),
        (json!({"env": [{"name": "A"}, {"name": "A"}]}), "spec.env[1]"),
        (json!({"model": {"volume": {"claimName": "models"}}}), "exactly one of"),
        (json!({"model": {"volume": {"claimName": "models", "path": "a/../.."}}}), "must stay within the volume"),
        (json!({"rollout": {"maxSurge": 0, "maxUnavailable": "0%"}}), "cannot both be 0"),
        (json!({"rollout": {"maxSurge": -1}}), "spec.rollout.maxSurge"),
        (json!({"rollout": {"maxUnavailable": "half"}}), "spec.rollout.maxUnavailable"),
        (json!({"apiKeySecretRef": {"name": "api", "optional": true}}), "an API key cannot be optional"),
        (json!({"scaling": {"minReplicas": 3, "maxReplicas": 2}}), "minReplicas cannot exceed maxReplicas"),
        (json!({"scaling": {"minReplicas": 0}}), "minReplicas: 0 needs gateway"),
        (json!({"scaling": {"idleSeconds": 0}}), "spec.scaling.idleSeconds"),
        (json!({"gateway": {"enabled": false}}), "spec.gateway.enabled"),
        (json!({"adapters": [adapter("a", json!({})), adapter("a", json!({}))]}), "Duplicate value"),
        (json!({"adapters": [adapter("a b", json!({}))]}), "spec.adapters[0].name"),
        (json!({"adapters": [adapter("a", json!({"cache": {"claimName": "c"}}))]}), "no cache of its own"),
        (json!({"adapters": [{"name": "a", "model": {}}]}), "exactly one of"),
        (json!({"adapters": [adapter("m", json!({}))]}), "one of its base model's names"),
        (json!({"adapters": [adapter("a/b", json!({}))]}), "one of its base model's names"),
        (json!({"adapters": [adapter("x", json!({}))], "servedModelNames": ["x"]}), "one of its base model's names"),
        (json!({"lora": {"maxLoraRank": 513}}), "spec.lora.maxLoraRank"),
        (json!({"toolCallParser": "hermez"}), "spec.toolCallParser"),
        (json!({"reasoningParser": "$(HF_TOKEN)"}), "spec.reasoningParser"),
        (json!({"chatTemplate": {}}), "exactly one of inline and configMapKeyRef"),
        (json!({"chatTemplate": {"inline": "chat.jinja"}}), "not the name of a file"),
        (json!({"chatTemplate": {"inline": format!("{{{{ '{}' }}}}", "é".repeat(40_000))}}), "the limit is 64 KiB"),
    ] {
        assert_mentions(&refusal("m", "a/b", fields), cause);
    }
}

#[test]
fn a_pod_setting_that_kubernetes_refuses_is_an_invalid_spec() {
    let testenv = TestEnv::new("pod-setting");
    testenv.cluster.publish_known_config("schema/llama", "llama-3.1-8b");
    let model =
        testenv.apply("llama", "schema/llama", json!({"gpu": {"type": "L4"}, "podLabels": {"team": "no spaces"}}));

    assert_mentions(&model.becomes("Planned=False", "InvalidSpec"), "no spaces");
    assert_eq!(testenv.workloads(), "");
}

#[test]
fn a_resource_that_the_operator_cannot_read_blocks_no_other() {
    let testenv = TestEnv::new("unreadable");
    // As if it had been stored under another version's schema.
    let allow_shards_from = |least: i32| {
        let path = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/shards/minimum";
        let patch = "patch crd inferencemodels.shardwright.dev --type json --patch-file /dev/stdin";
        testenv.try_kubectl(patch, &json!([{"op": "replace", "path": path, "value": least}])).unwrap();
    };
    allow_shards_from(-1);
    let broken = eventually("the schema is in force", || {
        testenv.try_apply("broken", "schema/llama", json!({"shards": -1})).ok()
    });
    assert_mentions(&broken.becomes("Planned=False", "InvalidSpec"), "cannot be read");
    allow_shards_from(1);

    testenv.cluster.publish_known_config("schema/llama", "llama-3.1-8b");
    testenv.apply("sound", "schema/llama", json!({})).becomes("Planned=False", "NoEligibleNodes");
}
