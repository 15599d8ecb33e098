//! Edits to a model, to its nodes and to what it owns.

use serde_json::json;
use shardwright_e2e::{Scene, assert_mentions, eventually};

#[test]
fn a_model_moves_only_when_its_nodes_are_gone() {
    let scene = Scene::new("moving");
    scene.publish_shape("changes/70b", "llama-2-70b");
    scene.add_a10g_node("old", 8);
    let model = scene.apply("llama", "changes/70b", json!({}));
    model.lands_on("old");
    model.becomes("Planned=True", "Fits");
    // The witness is rejected until the operator has seen both the cordon and the better node.
    let witness = scene.apply("witness", "changes/70b", json!({"replicas": 0, "shards": 2}));

    scene.kubectl("cordon old");
    scene.cluster.give_gpus("new", 2, "NVIDIA-A100-SXM4-80GB", 81920);
    witness.becomes("Planned=True", "Fits");
    assert_eq!(model.deployment()["metadata"]["generation"], 1);
    scene.kubectl("scale imodel/llama --replicas 2");
    assert_mentions(&model.becomes("Planned=True", "Fits"), "Fits on 8 × NVIDIA-A10G");

    scene.kubectl("delete node old");
    model.lands_on("new");
    assert_eq!(model.plan()["shards"], 2);
}

#[test]
fn a_pod_is_not_stopped_for_one_that_waits_for_a_node_to_come() {
    let scene = Scene::new("awaiting");
    scene.publish_shape("changes/8b", "llama-3.1-8b");
    scene.add_a10g_node("old", 1);
    let model = scene.apply("llama", "changes/8b", json!({}));
    let pod = model.lands_on("old");

    model.edit(json!({"gpu": {"type": "L40S", "perNode": 1}}));
    model.becomes("Progressing=True", "Unschedulable");
    assert!(model.pods().contains(&pod));

    scene.cluster.give_gpus("new", 1, "NVIDIA-L40S", 46068);
    model.lands_on("new");
}

#[test]
fn kubectl_scale_and_hand_edits_end_in_what_the_spec_says() {
    let scene = Scene::new("scaling");
    scene.publish_shape("changes/8b", "llama-3.1-8b");
    scene.add_a10g_node("gpu", 4);
    let model = scene.apply("llama", "changes/8b", json!({"podLabels": {"team": "ml"}}));
    let has_replicas = |count: u32| {
        let scale = || scene.get("imodel/llama --subresource scale")["status"]["replicas"].as_u64().unwrap_or(0);
        eventually(&format!("there are {count} replicas"), || (scale() == u64::from(count)).then_some(()));
    };
    has_replicas(1);

    scene.kubectl("scale imodel/llama --replicas 3");
    has_replicas(3);
    scene.kubectl("scale imodel/llama --replicas 0");
    model.becomes("Ready=False", "ScaledToZero");

    scene.kubectl("set image deployment/llama runtime=localhost/other:1");
    scene.kubectl("delete service/llama");
    let template = || model.deployment()["spec"]["template"].take();
    eventually("the image is back", || {
        (template()["spec"]["containers"][0]["image"] != "localhost/other:1").then_some(())
    });
    scene.kubectl("wait service/llama --for create --timeout 3m");

    model.edit(json!({"podLabels": null}));
    model.becomes("Planned=True", "Fits");
    assert!(template()["metadata"]["labels"]["team"].is_null());
}

#[test]
fn an_object_of_the_same_name_is_reported_and_not_taken_over() {
    let scene = Scene::new("conflict");
    scene.publish_shape("changes/8b", "llama-3.1-8b");
    scene.kubectl("create service clusterip llama --tcp 80");
    let theirs = scene.get("service/llama");

    let model = scene.apply("llama", "changes/8b", json!({"device": "cpu", "replicas": 0}));
    assert_mentions(&model.becomes("Degraded=True", "NameConflict"), "Service");
    assert_eq!(scene.get("service/llama"), theirs);
    assert_eq!(scene.kubectl("get deployments -o name"), "");

    scene.kubectl("delete service/llama");
    model.becomes("Degraded=False", "NoFailures");
    assert_eq!(scene.get("service/llama")["metadata"]["ownerReferences"][0]["kind"], "InferenceModel");
}

#[test]
fn pods_that_are_not_admitted_are_reported() {
    let scene = Scene::new("admission");
    scene.publish_shape("changes/8b", "llama-3.1-8b");

    let model = scene.apply("llama", "changes/8b", json!({"device": "cpu", "serviceAccountName": "nobody"}));
    assert_mentions(&model.becomes("Degraded=True", "AdmissionDenied"), "nobody");
}
