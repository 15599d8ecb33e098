//! What the chart grants, and what outlives it.

use std::fs;

use serde_json::json;
use shardwright_cluster::{OPERATOR_NAMESPACE, RUNTIME_IMAGE, TestEnv, assert_mentions, eventually, manifest};

use crate::serving_scene;

/// Only the shape of another project's definition. Returns its name.
pub fn define(testenv: &TestEnv, group: &str, kind: &str) -> String {
    let plural = format!("{}s", kind.to_lowercase().trim_end_matches('s'));
    let name = format!("{plural}.{group}");
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    testenv.create(json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": name},
        "spec": {
            "group": group, "scope": "Namespaced", "names": {"plural": plural, "kind": kind},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    }));
    // `kubectl wait` fails at once while the conditions are still null.
    let established = format!("kubectl wait crd/{name} --for condition=Established");
    eventually("the definition is established", || testenv.cluster.try_run(&established, "").ok());
    name
}

fn operator_may(testenv: &TestEnv, deed: &str) -> bool {
    let account = format!("system:serviceaccount:{OPERATOR_NAMESPACE}:shardwright-operator");
    testenv.cluster.try_run(&format!("kubectl auth can-i {deed} --as {account}"), "").is_ok()
}

#[test]
fn the_operator_may_get_a_secret_but_not_look_for_them_nor_delete_more_than_stateful_sets() {
    let testenv = TestEnv::new("rbac");
    let may = |deed: &str| operator_may(&testenv, &format!("{deed} -A"));

    assert!(may("get secrets") && may("create secrets") && may("patch secrets") && may("delete statefulsets"));
    let secrets = ["list secrets", "watch secrets", "update secrets", "delete secrets"];
    for deed in secrets.into_iter().chain(["create pods", "patch nodes", "patch imodel", "delete deployments"]) {
        assert!(!may(deed), "the operator may {deed}");
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn models_outlive_the_release_and_the_definition_is_upgraded_with_the_next() {
    let testenv = TestEnv::new("reinstall");
    testenv.cluster.publish_known_config("chart/8b", "llama-3.1-8b");
    let model = testenv.apply("llama", "chart/8b", json!({"device": "cpu", "replicas": 0}));
    model.becomes("Planned=True", "Fits");
    let uid = model.deployment()["metadata"]["uid"].take();

    testenv.cluster.run(&format!("helm uninstall shardwright --namespace {OPERATOR_NAMESPACE}"));
    let older = testenv.cluster.scratch_folder().join("chart");
    testenv.cluster.run(&format!("cp -r charts/shardwright {}", older.display()));
    let definition = older.join("files/inferencemodel.yaml");
    fs::write(&definition, fs::read_to_string(&definition).unwrap().replace("runtimeImage", "olderName")).unwrap();
    let has_older_definition = || testenv.get("crd/inferencemodels.shardwright.dev").to_string().contains("olderName");
    testenv.cluster.install_chart(older.to_str().unwrap(), "--set operator.replicas=0");
    assert!(has_older_definition());
    testenv.cluster.install_chart("charts/shardwright", "");
    assert!(!has_older_definition());

    model.edit(json!({"maxContextTokens": 512}));
    model.becomes("Planned=True", "Fits");
    assert_eq!(model.deployment()["metadata"]["uid"], uid);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn an_upgrade_restarts_no_model_until_it_is_asked_to() {
    const NEWER: &str = "localhost/shardwright-runtime:newer";
    let (testenv, repo) = serving_scene("upgrade", 0);
    let model = testenv.apply("tiny", &repo, json!({"device": "cpu"}));
    let pinned =
        testenv.apply("pinned", &repo, json!({"device": "cpu", "replicas": 0, "runtimeImage": "localhost/mine:1"}));
    model.becomes("Ready=True", "Serving");
    let (plan, pods, template) = (model.plan(), model.pod_names(), model.deployment()["spec"]["template"].take());
    assert_eq!((&plan["runtimeImage"], plan["version"].is_u64()), (&json!(RUNTIME_IMAGE), true));

    testenv.upgrade(&format!("--set runtime.image={NEWER},hub.noProxy=example.test,imagePullSecrets[0].name=registry"));
    model.edit(json!({"rollout": {"maxSurge": 2}}));
    model.becomes("Progressing=False", "Complete");
    assert_eq!(
        (model.plan(), model.pod_names(), model.deployment()["spec"]["template"].take()),
        (plan, pods.clone(), template)
    );

    testenv.kubectl("annotate imodel --all shardwright.dev/replan=1");
    assert_mentions(&model.becomes("Degraded=True", "ImageUnavailable"), NEWER);
    assert_eq!(model.deployment()["spec"]["template"]["spec"]["imagePullSecrets"], json!([{"name": "registry"}]));
    assert!(model.pod_names().contains(&pods[0]));
    eventually("the pinned model is replanned", || (pinned.status()["observedReplan"] == "1").then_some(()));
    assert_eq!(pinned.deployment()["spec"]["template"]["spec"]["containers"][0]["image"], "localhost/mine:1");
}

#[test]
fn an_operator_for_one_namespace_has_no_say_in_any_other() {
    let testenv = TestEnv::new("scoped");
    testenv.cluster.publish_known_config("chart/8b", "llama-3.1-8b");
    testenv.add_a10g_node("gpu", 1);
    define(&testenv, "monitoring.coreos.com", "PodMonitor");
    define(&testenv, "monitoring.coreos.com", "PrometheusRule");
    testenv.upgrade(
        "--set watchNamespace=scoped,networkPolicy.enabled=true,podMonitor.enabled=true,prometheusRule.enabled=true",
    );

    let outside = manifest("outside", json!({"model": {"huggingFace": {"repo": "chart/8b"}}}));
    testenv.try_kubectl("-n default apply -f -", &outside).unwrap();
    let pod = testenv.apply("llama", "chart/8b", json!({})).scheduled_on("gpu");
    assert_eq!(testenv.get("imodel/outside -n default")["status"]["observedGeneration"], -1);
    testenv.kubectl("-n default delete imodel/outside");
    assert!(operator_may(&testenv, "get secrets -n scoped"));
    assert!(!operator_may(&testenv, "get secrets -n default") && !operator_may(&testenv, "list pods -A"));

    let policy = testenv.get("networkpolicy/shardwright-models")["spec"].take();
    let operator = testenv.get(&format!("deployment/shardwright-operator -n {OPERATOR_NAMESPACE}"))["spec"].take();
    let home = json!({"matchLabels": {"kubernetes.io/metadata.name": OPERATOR_NAMESPACE}});
    let peers = json!([{"podSelector": {}}, {"namespaceSelector": home, "podSelector": operator["selector"]}]);
    assert_eq!(policy["ingress"][0]["from"], peers);
    let monitor = testenv.get(&format!("podmonitor/shardwright-models -n {OPERATOR_NAMESPACE}"))["spec"].take();
    assert_eq!(monitor["namespaceSelector"], json!({"matchNames": ["scoped"]}));
    let alerts = testenv.get(&format!("prometheusrule/shardwright-alerts -n {OPERATOR_NAMESPACE}"))["spec"].take();
    assert_eq!(alerts["groups"][0]["rules"][0]["alert"], "ShardwrightOperatorDown");
    for (selector, port) in [
        (&policy["podSelector"], &policy["ingress"][0]["ports"][0]["port"]),
        (&monitor["selector"], &monitor["podMetricsEndpoints"][0]["port"]),
    ] {
        assert!(pod["metadata"]["labels"][selector["matchExpressions"][0]["key"].as_str().unwrap()].is_string());
        assert_eq!(port, &pod["spec"]["containers"][0]["ports"][0]["name"]);
    }
}

#[test]
fn a_wrong_value_is_refused_by_name() {
    let testenv = TestEnv::new("values");
    for (value, name) in [
        ("hub.endpoint=mirror", "endpoint"),
        ("runtime.imag=a", "imag"),
        ("gateway.limits.maxWaiting=0", "maxWaiting"),
        ("hub.caBundle=ca.pem", "caBundle"),
        ("admissionPolicy.enabled=true,admissionPolicy.fields={envs}", "envs"),
    ] {
        assert_mentions(
            &testenv.cluster.try_run(&format!("helm template charts/shardwright --set {value}"), "").unwrap_err(),
            name,
        );
    }
}
