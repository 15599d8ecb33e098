//! What the chart grants, and what outlives it.

use serde_json::json;
use shardwright_e2e::{OPERATOR_NAMESPACE, Scene};

#[test]
fn the_operator_may_get_a_secret_but_not_look_for_them_nor_delete_anything() {
    let scene = Scene::new("rbac");
    let account = format!("system:serviceaccount:{OPERATOR_NAMESPACE}:shardwright-operator");
    let may = |deed: &str| scene.cluster.attempt(&format!("kubectl auth can-i {deed} -A --as {account}"), "").is_ok();

    assert!(may("get secrets"));
    for deed in ["list secrets", "watch secrets", "create pods", "patch nodes", "patch imodel", "delete deployments"] {
        assert!(!may(deed), "the operator may {deed}");
    }
}

#[test]
fn models_outlive_the_release_and_are_picked_up_by_the_next() {
    let scene = Scene::new("reinstall");
    scene.publish_shape("chart/8b", "llama-3.1-8b");
    let model = scene.apply("llama", "chart/8b", json!({"device": "cpu", "replicas": 0}));
    model.becomes("Planned=True", "Fits");
    let uid = model.deployment()["metadata"]["uid"].take();

    scene.cluster.run(&format!("helm uninstall shardwright --namespace {OPERATOR_NAMESPACE}"));
    scene.cluster.install_chart();

    model.edit(json!({"maxContextTokens": 512}));
    model.becomes("Planned=True", "Fits");
    assert_eq!(model.deployment()["metadata"]["uid"], uid);
}
