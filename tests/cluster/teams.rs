//! What people may do with models: the built-in roles, and the admission policy.

use serde_json::{Value, json};
use shardwright_cluster::{CHART, TestEnv, assert_mentions, eventually, manifest};

/// The chart's role that allows models, and nothing else.
const MODELS_ONLY: &str = "shardwright-shardwright-edit";

/// Gives the user of a role's name that role in the test's namespace.
fn bind(testenv: &TestEnv, role: &str) {
    testenv.kubectl(&format!("create rolebinding {role} --clusterrole {role} --user {role}"));
    eventually("the role takes effect", || may(testenv, role, "list imodel").then_some(()));
}

fn may(testenv: &TestEnv, user: &str, deed: &str) -> bool {
    testenv.try_kubectl(&format!("auth can-i {deed} --as {user}"), &Value::Null).is_ok()
}

fn model_with(name: &str, mut fields: Value) -> Value {
    fields["model"] = json!({"huggingFace": {"repo": "teams/none"}});
    manifest(name, fields)
}

#[test]
fn the_built_in_roles_cover_models_but_none_may_write_a_status() {
    let testenv = TestEnv::new("roles");
    for (role, writes) in [("view", false), ("edit", true), ("admin", true)] {
        bind(&testenv, role);
        let applied = testenv.try_kubectl(&format!("apply -f - --as {role}"), &model_with(role, json!({})));
        assert_eq!(applied.is_ok(), writes, "{role}: {applied:?}");
        for deed in ["patch imodel --subresource scale", "delete imodel"] {
            assert_eq!(may(&testenv, role, deed), writes, "{role}: {deed}");
        }
        for deed in ["patch imodel --subresource status", "update imodel --subresource status", "list imodel -A"] {
            assert!(!may(&testenv, role, deed), "{role} may {deed}");
        }
    }
    assert!(
        !testenv.cluster.run(&format!("helm template {CHART} --set rbac.aggregate=false")).contains("aggregate-to")
    );
}

#[test]
fn the_policy_keeps_the_fields_that_run_code_for_those_who_may_create_pods() {
    let testenv = TestEnv::new("policy");
    testenv.upgrade("--set admissionPolicy.enabled=true");
    bind(&testenv, MODELS_ONLY);
    bind(&testenv, "edit");
    let guarded = json!({
        "runtimeImage": "localhost/mine", "serviceAccountName": "default", "env": [{"name": "A", "value": "1"}],
        "podSecurityContext": {"runAsUser": 1}, "securityContext": {"runAsUser": 1}, "runtimeClassName": "mine",
        "podLabels": {"a": "1"}, "podAnnotations": {"a": "1"}, "serviceAnnotations": {"a": "1"}, "gateway": {},
    });
    let create = |user: &str, flags: &str, fields: Value| {
        testenv.try_kubectl(&format!("create -f - --as {user} {flags}"), &model_with("tiny", fields))
    };
    eventually("the policy is in force", || create(MODELS_ONLY, "--dry-run=server", guarded.clone()).err());
    for (field, value) in guarded.as_object().unwrap() {
        let refusal = create(MODELS_ONLY, "--dry-run=server", json!({field: value})).unwrap_err();
        assert!(refusal.trim_end().ends_with(&format!("may set, change or remove spec.{field}")), "{refusal}");
    }
    create(MODELS_ONLY, "--dry-run=server", json!({"shards": 2, "env": [], "podLabels": {}})).unwrap();

    create("edit", "", guarded.clone()).unwrap();
    let edit = |fields: Value| {
        let patch = format!("patch imodel/tiny --type merge --patch-file /dev/stdin --as {MODELS_ONLY}");
        testenv.try_kubectl(&patch, &json!({"spec": fields}))
    };
    edit(json!({"maxContextTokens": 512})).unwrap();
    testenv.kubectl(&format!("scale imodel/tiny --replicas 0 --as {MODELS_ONLY}"));
    assert_mentions(&edit(json!({"env": [{"name": "A", "value": "2"}]})).unwrap_err(), "remove spec.env");
    assert_mentions(&edit(json!({"runtimeClassName": null})).unwrap_err(), "remove spec.runtimeClassName");
    testenv.kubectl(&format!("delete imodel/tiny --as {MODELS_ONLY}"));
}
