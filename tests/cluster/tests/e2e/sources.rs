//! The hub, and the token for it.

use serde_json::json;
use shardwright_e2e::{Scene, assert_mentions};
use shardwright_hub_standin::Fault;

#[test]
fn a_source_that_cannot_be_used_is_named_as_such() {
    let scene = Scene::new("bad-sources");
    scene.publish_config("sources/bert", r#"{"model_type": "bert", "architectures": ["BertModel"]}"#);
    scene.publish_config("sources/broken", "{");
    let rejection = |name, reason| {
        scene.apply(name, &format!("sources/{name}"), json!({"device": "cpu"})).becomes("Planned=False", reason)
    };

    assert_mentions(&rejection("absent", "ModelNotFound"), "sources/absent");
    assert_mentions(&rejection("bert", "UnsupportedModel").to_lowercase(), "bert");
    assert_mentions(&rejection("broken", "UnsupportedModel"), "JSON");
    assert_eq!(scene.workloads(), "");
}

#[test]
fn a_gated_model_opens_with_a_token_that_is_shown_nowhere() {
    const TOKEN: &str = "hf_made_up_for_this_test";
    let scene = Scene::new("gated");
    scene.publish_shape("sources/gated", "llama-3.1-8b");
    scene.cluster.hub.gate("sources/gated", TOKEN);
    scene.add_a10g_node("gpu", 1);

    let model = scene.apply("llama", "sources/gated", json!({}));
    assert_mentions(&model.becomes("Planned=False", "ModelAccessDenied"), "tokenSecretRef");
    model.edit(json!({"model": {"huggingFace": {"tokenSecretRef": {"name": "hf"}}}}));
    assert_mentions(&model.becomes("Planned=False", "ModelAccessDenied"), "Secret hf does not exist");
    scene.kubectl(&format!("create secret generic hf --from-literal token={TOKEN}"));

    let pod = model.lands_on("gpu");
    let variables = pod["spec"]["containers"][0]["env"].as_array().unwrap();
    let token = variables.iter().find(|variable| variable["name"] == "HF_TOKEN").unwrap();
    assert_eq!(token["valueFrom"]["secretKeyRef"]["name"], "hf");
    let shown = scene.kubectl("get imodel,deployments,pods,events -o yaml") + &scene.operator_log();
    assert!(!shown.contains(TOKEN));
}

#[test]
fn an_outage_is_no_verdict_and_passes_by_itself() {
    let scene = Scene::new("outage");
    scene.publish_shape("sources/flaky", "llama-3.1-8b");
    // One lookup tries three times.
    for _ in 0..3 {
        scene.cluster.hub.inject("config.json", Fault::Status(503));
    }

    let model = scene.apply("llama", "sources/flaky", json!({"device": "cpu", "replicas": 0}));
    assert_mentions(&model.event("SourceUnreachable"), "503");
    model.becomes("Planned=True", "Fits");
}

#[test]
fn a_silent_hub_holds_up_no_other_model() {
    let scene = Scene::new("silence");
    scene.publish_shape("sources/slow", "llama-3.1-8b");
    scene.cluster.hub.inject("config.json", Fault::StallAfter(1));
    let idle = json!({"device": "cpu", "replicas": 0});

    scene.apply("stuck", "sources/slow", idle.clone()).becomes("Planned=Unknown", "Inspecting");
    scene.apply("next", "sources/slow", idle).becomes("Planned=True", "Fits");
    scene.model("stuck").becomes("Planned=Unknown", "Inspecting");
}

#[test]
fn a_moved_branch_is_followed_only_when_the_revision_is_edited() {
    let scene = Scene::new("branch");
    let first = scene.publish_shape("sources/moving", "llama-3.1-8b");
    let model = scene.apply("llama", "sources/moving", json!({"device": "cpu", "replicas": 0}));
    model.becomes("Planned=True", "Fits");

    let second = scene.publish_shape("sources/moving", "llama-2-13b");
    model.edit(json!({"maxContextTokens": 1024}));
    model.becomes("Planned=True", "Fits");
    assert_eq!((&model.plan()["commit"], &model.plan()["maxContextTokens"]), (&json!(first), &json!(1024)));

    model.edit(json!({"model": {"huggingFace": {"revision": second}}}));
    model.becomes("Planned=True", "Fits");
    assert_eq!(model.plan()["commit"], second);
}
