//! Server-side apply: who owns the fields of a model's objects, and that a dropped field goes away.

use serde_json::{Value, json};
use shardwright_cluster::{Model, OPERATOR_NAMESPACE, TestEnv, assert_mentions};

use crate::rest::catch_up;

/// The operations of the operator's entries in the object's managed fields.
fn operations(testenv: &TestEnv, object: &str) -> Vec<Value> {
    let entries = testenv.get(&format!("{object} --show-managed-fields"))["metadata"]["managedFields"].take();
    let ours = entries.as_array().unwrap().iter().filter(|entry| entry["manager"] == "shardwright-operator");
    ours.map(|entry| entry["operation"].clone()).collect()
}

fn optional_fields() -> Value {
    json!({
        "device": "cpu", "replicas": 0, "serviceAccountName": "models", "runtimeImage": "localhost/mine:latest",
        "env": [{"name": "ADDED", "value": "1"}], "podLabels": {"team": "ml"}, "nodeSelector": {"rack": "7"},
        "imagePullSecrets": [{"name": "registry"}, {"name": "registry"}], "resources": {"limits": {"cpu": 3}},
    })
}

#[track_caller]
fn assert_optional_fields_can_be_removed(model: &Model) {
    let traces = ["serviceAccount", "Always\"", "ADDED", "team", "rack", "registry", "limits"];
    let present = || {
        let mut template = model.deployment()["spec"]["template"].take();
        template["spec"]["restartPolicy"].take();
        traces.into_iter().filter(|trace| template.to_string().contains(trace)).collect::<Vec<_>>()
    };
    assert_eq!(present(), traces);
    let mut removal = optional_fields();
    removal.as_object_mut().unwrap().retain(|field, _| field != "device" && field != "replicas");
    removal.as_object_mut().unwrap().values_mut().for_each(|value| *value = Value::Null);
    model.edit(removal);
    model.becomes("Planned=True", "Fits");
    assert_eq!(present(), [""; 0]);
}

#[test]
fn objects_are_applied_and_a_field_that_leaves_the_spec_leaves_the_deployment() {
    let testenv = TestEnv::new("applied");
    testenv.cluster.publish_known_config("apply/8b", "llama-3.1-8b");
    testenv.kubectl("create serviceaccount models");
    let model = testenv.apply("llama", "apply/8b", optional_fields());
    model.becomes("Progressing=False", "ScaledToZero");
    for object in ["deployment/llama", "service/llama", "pdb/llama"] {
        assert_eq!(operations(&testenv, object), ["Apply"], "{object}");
    }
    assert_optional_fields_can_be_removed(&model);

    let spread = json!({"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"});
    model.edit(json!({"topologySpreadConstraints": [spread, spread]}));
    assert_mentions(&model.becomes("Planned=False", "InvalidSpec"), "topologySpreadConstraints");
}

#[test]
fn a_deployment_that_an_older_operator_created_is_migrated_without_a_rollout() {
    let testenv = TestEnv::new("migrated");
    testenv.cluster.publish_known_config("apply/8b", "llama-3.1-8b");
    testenv.kubectl("create serviceaccount models");
    let models = ["scaled", "edited", "twice"].map(|name| testenv.apply(name, "apply/8b", optional_fields()));
    models.iter().for_each(|model| _ = model.becomes("Progressing=False", "ScaledToZero"));

    // A create gives the manager an Update entry, which also owns the API server's defaults.
    testenv.upgrade("--set operator.replicas=0");
    testenv.kubectl(&format!("-n {OPERATOR_NAMESPACE} wait pods --all --for delete --timeout 3m"));
    let mut deployments = testenv.get("deployments");
    // It also passed on a pull secret that was named twice.
    let twice = &mut deployments["items"][2];
    twice["spec"]["template"]["spec"]["imagePullSecrets"] = optional_fields()["imagePullSecrets"].take();
    let (record, secret) =
        (&mut twice["metadata"]["annotations"]["shardwright.dev/built-template"], r#"{"name":"registry"}"#);
    *record = record.as_str().unwrap().replace(secret, &format!("{secret},{secret}")).into();
    testenv.kubectl("delete deployments --all --cascade=foreground");
    testenv.try_kubectl("create --field-manager shardwright-operator -f -", &deployments).unwrap();
    testenv.upgrade("");
    catch_up(&testenv);
    assert_eq!(operations(&testenv, "deployment/scaled"), ["Update"]);

    for (name, model) in [("scaled", &models[0]), ("twice", &models[2])] {
        let original = deployments["items"].as_array().unwrap().iter().find(|each| each["metadata"]["name"] == name);
        testenv.kubectl(&format!("scale imodel/{name} --replicas 1"));
        testenv.kubectl(&format!("wait deployment/{name} --for jsonpath={{.spec.replicas}}=1 --timeout 3m"));
        assert_eq!(model.deployment()["spec"]["template"], original.unwrap()["spec"]["template"]);
    }
    assert_eq!(operations(&testenv, "deployment/scaled"), ["Apply"]);
    // The one node has too little disk for a pod of this model.
    testenv.kubectl("scale imodel --all --replicas 0");
    models.iter().for_each(assert_optional_fields_can_be_removed);
}
