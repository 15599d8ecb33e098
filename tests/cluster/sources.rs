//! The hub, and the token for it.

use serde_json::json;
use shardwright_cluster::{PrivateMirror, TestEnv, assert_mentions, eventually};
use shardwright_hub_standin::Fault;

use crate::{continuation, tiny_model};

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
