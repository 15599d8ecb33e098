//! What a model's pods run as, and what they are not given.

use serde_json::{Value, json};
use shardwright_cluster::{CHART, OPERATOR_NAMESPACE, TestEnv, assert_mentions, eventually};

use crate::chart::define;
use crate::{continuation, serving_scene, tiny_model};

/// As OpenShift takes them from a namespace's range.
const ASSIGNED_ID: u32 = 1_000_650_000;

#[test]
fn a_model_serves_as_another_user_and_its_scheduler_and_service_annotations_arrive() {
    let (testenv, repo) = serving_scene("contexts", 0);
    let fields = json!({
        "device": "cpu", "serviceAnnotations": {"team": "ml", "tier": "gold"},
        "podSecurityContext": {"runAsUser": ASSIGNED_ID, "fsGroup": ASSIGNED_ID}, "securityContext": {"runAsGroup": 0},
    });
    let model = testenv.apply("tiny", &repo, fields);
    model.becomes("Ready=True", "Serving");
    continuation(&model, "tiny");
    let (pods, pod) = (model.pod_names(), model.pods()[0]["spec"].take());
    assert_eq!(pod["securityContext"]["runAsUser"], ASSIGNED_ID);
    assert_eq!(pod["containers"][0]["securityContext"]["runAsGroup"], 0);

    let annotations = || ["team", "tier"].map(|key| testenv.get("service/tiny")["metadata"]["annotations"][key].take());
    assert_eq!(annotations(), ["ml", "gold"]);
    model.edit(json!({"serviceAnnotations": {"team": "search", "tier": null}}));
    model.becomes("Progressing=False", "Complete");
    assert_eq!((annotations(), model.pod_names()), ([json!("search"), Value::Null], pods));

    model.edit(json!({"schedulerName": "another"}));
    eventually("a pod waits for that scheduler", || {
        model.pods().into_iter().find(|pod| pod["spec"]["schedulerName"] == "another")
    });
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_operators_passwords_reach_no_object_of_a_model_and_no_log() {
    let testenv = TestEnv::new("passwords");
    testenv.cluster.publish_known_config("security/8b", "llama-3.1-8b");
    // me:made-up, which the operator itself must still send.
    testenv.cluster.hub.gate("security/8b", "Basic bWU6bWFkZS11cA==");
    testenv.add_a10g_node("gpu", 1);
    testenv.upgrade(
        "--set hub.endpoint=http://me:made-up@10.200.0.1:8080,hub.proxy=http://me:made-up@10.200.0.1:3128 \
         --set hub.noProxy=10.200.0.1",
    );
    let pod = testenv.apply("llama", "security/8b", json!({})).scheduled_on("gpu");
    let variables = pod["spec"]["containers"][0]["env"].as_array().unwrap();
    for (name, value) in [("HTTPS_PROXY", "http://10.200.0.1:3128"), ("HF_ENDPOINT", "http://10.200.0.1:8080")] {
        assert!(variables.contains(&json!({"name": name, "value": value})), "{variables:?}");
    }
    let shown = testenv.kubectl("get imodel,deployments,pods,events -o yaml") + &testenv.operator_log();
    assert!(!shown.contains("made-up"));
    assert_mentions(&shown, "pods get HTTPS_PROXY without its credentials");
}

/// What `restricted-v2` asks beyond the `restricted` Pod Security Standard, which the namespaces here enforce.
#[track_caller]
fn assert_names_no_id(template: &Value) {
    let spec = template["spec"].to_string();
    assert_mentions(&spec, r#""runAsNonRoot":true"#);
    for field in ["runAsUser", "runAsGroup", "fsGroup", "supplementalGroups", "seLinuxOptions"] {
        assert!(!spec.contains(&format!("\"{field}\"")), "{field} in {spec}");
    }
}

#[test]
fn for_openshift_the_chart_names_no_user() {
    let testenv = TestEnv::new("openshift-chart");
    let flags = "--api-versions security.openshift.io/v1 --show-only templates/deployment.yaml";
    let yaml = testenv.cluster.run(&format!("helm template {CHART} {flags}"));
    let json = testenv.cluster.try_run("kubectl label --local -f - -o json read=yes", &yaml).unwrap();
    assert_names_no_id(&serde_json::from_str::<Value>(&json).unwrap()["spec"]["template"]);
}

/// Removes a definition even if the test fails, since no later pod could start beside this one.
struct Defined<'a>(&'a TestEnv, String);

impl Drop for Defined<'_> {
    fn drop(&mut self) {
        self.0.kubectl(&format!("delete crd {}", self.1));
    }
}

/// Nothing here assigns ids, so pods that are to run are given them by hand.
#[test]
#[ignore = "slow: `make test-full` runs it"]
fn on_openshift_no_pod_names_a_user_and_all_run_as_any() {
    let testenv = TestEnv::new("openshift");
    let _group = Defined(&testenv, define(&testenv, "security.openshift.io", "SecurityContextConstraints"));
    testenv.upgrade(&format!("--set operator.podSecurityContext.runAsUser={ASSIGNED_ID}"));
    let operator = testenv.get(&format!("pods -n {OPERATOR_NAMESPACE}"))["items"][0]["spec"].take();
    assert_eq!(operator["securityContext"].get("runAsGroup"), None);

    testenv.add_claim("models", "ReadOnlyMany", "node-0", &tiny_model(&testenv));
    let fields = json!({"device": "cpu", "model": {"volume": {"claimName": "models"}}});
    let model = testenv.try_apply_spec("tiny", fields).unwrap();
    let job = eventually("there is a Job", || testenv.get("jobs")["items"].get(0).cloned());
    assert_names_no_id(&job["spec"]["template"]);
    assert_eq!(job["spec"]["template"]["metadata"]["labels"]["sidecar.istio.io/inject"], "false");

    model.edit(json!({"securityContext": {"runAsUser": ASSIGNED_ID}}));
    model.becomes("Ready=True", "Serving");
    continuation(&model, "tiny");
    let mut template = model.deployment()["spec"]["template"].take();
    template["spec"]["containers"][0]["securityContext"].as_object_mut().unwrap().remove("runAsUser");
    assert_names_no_id(&template);
}
