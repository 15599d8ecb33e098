//! The hub, and the token for it.

use std::fs;

use serde_json::json;
use shardwright_cluster::{PrivateMirror, TestEnv, assert_mentions, eventually, repository};
use shardwright_hub_standin::Fault;

use crate::{continuation, tiny_model, with};

#[test]
fn a_source_that_cannot_be_used_is_named_as_such() {
    let testenv = TestEnv::new("bad-sources");
    testenv.cluster.publish_config("sources/vit", r#"{"model_type": "vit", "architectures": ["ViTModel"]}"#);
    testenv.cluster.publish_config("sources/broken", "{");
    let rejection = |name, reason| {
        testenv.apply(name, &format!("sources/{name}"), json!({"device": "cpu"})).becomes("Planned=False", reason)
    };

    assert_mentions(&rejection("absent", "ModelNotFound"), "sources/absent");
    assert_mentions(&rejection("vit", "UnsupportedModel").to_lowercase(), "vit");
    assert_mentions(&rejection("broken", "UnsupportedModel"), "JSON");
    assert_eq!(testenv.workloads(), "");
}

#[test]
fn a_repository_without_weights_that_we_read_is_refused_with_what_it_has() {
    let testenv = TestEnv::new("no-weights");
    let config = fs::read_to_string(repository().join("planner/tests/configs/llama-3.1-8b.json")).unwrap();
    let index = r#"{"weight_map": {"a": "model-00002-of-00002.safetensors"}}"#;
    let (config, gguf) = (("config.json", &*config), ("model-Q4.gguf", ""));
    for (name, files, reason, words) in [
        ("both", vec![config, gguf], "UnsupportedModel", "It has GGUF (model-Q4.gguf)"),
        ("gguf", vec![gguf], "UnsupportedModel", "It has GGUF (model-Q4.gguf)"),
        ("shard", vec![config, ("model.safetensors.index.json", index)], "ModelNotFound", "no model-00002-of-00002"),
    ] {
        let (repo, folder) = (format!("weights/{name}"), testenv.cluster.scratch_folder());
        files.iter().for_each(|(file, text)| fs::write(folder.join(file), text).unwrap());
        testenv.cluster.hub.publish(&repo, folder).unwrap();
        assert_mentions(&testenv.apply(name, &repo, json!({"device": "cpu"})).becomes("Planned=False", reason), words);
    }
    assert_eq!(testenv.workloads(), "");
}

#[test]
fn a_malformed_source_is_refused_with_what_is_expected() {
    let testenv = TestEnv::new("malformed-sources");
    let s3 = |field: &str, value: &str| json!({"s3": with(json!({"uri": "s3://b/m"}), json!({field: value}))});
    for (model, words) in [
        (json!({"huggingFace": {"repo": "my model"}}), "expected OWNER/NAME"),
        (json!({"huggingFace": {"repo": "https://huggingface.co/a/b"}}), "expected OWNER/NAME"),
        (json!({"huggingFace": {"repo": "a/b", "tokenSecretRef": {"name": "Token"}}}), "the name of a Secret"),
        (json!({"huggingFace": {"repo": "a/b", "tokenSecretRef": {"name": "t", "key": "a b"}}}), "a key of the Secret"),
        (json!({"volume": {"claimName": "my_claim"}}), "the name of a PersistentVolumeClaim"),
        (s3("uri", "https://b.s3.amazonaws.com/m"), "expected s3://BUCKET/FOLDER"),
        (s3("uri", "s3://b/$(AWS_SECRET_ACCESS_KEY)"), "with no '$'"),
        (s3("endpoint", "minio:9000"), "expected a URL"),
        (s3("endpoint", "https://user:password@minio"), "no password"),
        (s3("region", "EU West"), "the name of a region"),
        (json!({"oci": {"reference": "oci://r.example/m:1"}}), "expected REGISTRY/REPOSITORY:TAG"),
        (json!({"oci": {"reference": "r.example/m"}, "s3": {"uri": "s3://b"}}), "exactly one of"),
        (json!({}), "exactly one of"),
    ] {
        assert_mentions(&testenv.try_apply_spec("m", json!({"model": model})).err().expect(words), words);
    }
    testenv.kubectl("apply --dry-run=server -f examples/s3.yaml -f examples/oci.yaml");
}

#[test]
fn a_gated_model_opens_with_a_token_that_is_shown_nowhere() {
    const TOKEN: &str = "hf_made_up_for_this_test";
    let testenv = TestEnv::new("gated");
    testenv.cluster.publish_known_config("sources/gated", "llama-3.1-8b");
    testenv.cluster.hub.gate("sources/gated", TOKEN);
    testenv.add_a10g_node("gpu", 1);

    let model = testenv.apply("llama", "sources/gated", json!({}));
    assert_mentions(&model.becomes("Planned=False", "ModelAccessDenied"), "tokenSecretRef");
    model.edit(json!({"model": {"huggingFace": {"tokenSecretRef": {"name": "hf"}}}}));
    assert_mentions(&model.becomes("Planned=False", "ModelAccessDenied"), "Secret hf does not exist");
    testenv.kubectl(&format!("create secret generic hf --from-literal token={TOKEN}"));

    let pod = model.scheduled_on("gpu");
    let variables = pod["spec"]["containers"][0]["env"].as_array().unwrap();
    let token = variables.iter().find(|variable| variable["name"] == "HF_TOKEN").unwrap();
    assert_eq!(token["valueFrom"]["secretKeyRef"]["name"], "hf");
    let shown = testenv.kubectl("get imodel,deployments,pods,events -o yaml") + &testenv.operator_log();
    assert!(!shown.contains(TOKEN));
}

#[test]
fn an_outage_is_no_verdict_and_passes_by_itself() {
    let testenv = TestEnv::new("outage");
    testenv.cluster.publish_known_config("sources/flaky", "llama-3.1-8b");
    // One lookup tries three times.
    for _ in 0..3 {
        testenv.cluster.hub.inject("config.json", Fault::Status(503));
    }

    let model = testenv.apply("llama", "sources/flaky", json!({"device": "cpu", "replicas": 0}));
    assert_mentions(&model.event("SourceUnreachable"), "503");
    model.becomes("Planned=True", "Fits");
}

#[test]
fn a_silent_hub_holds_up_no_other_model() {
    let testenv = TestEnv::new("silence");
    testenv.cluster.publish_known_config("sources/slow", "llama-3.1-8b");
    testenv.cluster.hub.inject("config.json", Fault::StallAfter(1));
    let idle = json!({"device": "cpu", "replicas": 0});

    testenv.apply("stuck", "sources/slow", idle.clone()).becomes("Planned=Unknown", "Inspecting");
    testenv.apply("next", "sources/slow", idle).becomes("Planned=True", "Fits");
    testenv.model("stuck").becomes("Planned=Unknown", "Inspecting");
}

#[test]
fn a_moved_branch_is_followed_only_when_the_revision_is_edited() {
    let testenv = TestEnv::new("branch");
    let first = testenv.cluster.publish_known_config("sources/moving", "llama-3.1-8b");
    let model = testenv.apply("llama", "sources/moving", json!({"device": "cpu", "replicas": 0}));
    model.becomes("Planned=True", "Fits");

    let second = testenv.cluster.publish_known_config("sources/moving", "llama-2-13b");
    model.edit(json!({"maxContextTokens": 1024}));
    model.becomes("Planned=True", "Fits");
    assert_eq!((&model.plan()["commit"], &model.plan()["maxContextTokens"]), (&json!(first), &json!(1024)));

    model.edit(json!({"model": {"huggingFace": {"revision": second}}}));
    model.becomes("Planned=True", "Fits");
    assert_eq!(model.plan()["commit"], second);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn trouble_with_the_hub_disturbs_no_pod_and_holds_back_an_edit() {
    let testenv = TestEnv::new("undisturbed");
    let (hub, repo) = (&testenv.cluster.hub, "sources/troubled");
    testenv.cluster.publish_known_config(repo, "llama-3.1-8b");
    testenv.add_a10g_node("gpu", 1);
    let model = testenv.apply("llama", repo, json!({}));
    let pod = model.scheduled_on("gpu");

    for (status, verdict, reason) in [
        (503, "Planned=Unknown", "SourceUnreachable"),
        (429, "Planned=Unknown", "SourceUnreachable"),
        (403, "Planned=False", "ModelAccessDenied"),
    ] {
        hub.set_outage(repo, Some(status));
        model.edit(json!({"podLabels": null, "rollout": {"maxUnavailable": status}}));
        model.becomes("Planned=True", "Fits");
        model.edit(json!({"podLabels": {"status": status.to_string()}}));
        model.becomes(verdict, reason);
        assert_eq!(model.pods(), std::slice::from_ref(&pod));
    }
    hub.set_outage(repo, None);
    eventually("the edit goes ahead", || (!model.pods().contains(&pod)).then_some(()));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_mirror_behind_a_proxy_and_a_private_ca_serves_the_operator_and_the_pods() {
    let testenv = TestEnv::new("mirror");
    let mirror = PrivateMirror::start(testenv.cluster);
    mirror.hub.publish("private/tiny", tiny_model(&testenv)).unwrap();
    let through_proxy = format!("--set hub.endpoint={},hub.proxy={}", PrivateMirror::ENDPOINT, mirror.proxy);

    testenv.upgrade(&through_proxy);
    let model = testenv.apply("tiny", "private/tiny", json!({"device": "cpu"}));
    assert_mentions(&model.becomes("Planned=Unknown", "SourceUnreachable"), "certificate");

    testenv.upgrade(&format!("{through_proxy} --set-file hub.caBundle={}", mirror.authority.display()));
    model.becomes("Ready=True", "Serving");
    continuation(&model, "tiny");
}
