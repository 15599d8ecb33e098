//! Records the objects that a release's operator makes, and puts them back into a cluster.

use std::fs;

use serde_json::{Value, json};
use shardwright_cluster::{TestEnv, eventually};

use super::fixtures::path;
use super::stage::{RELEASED_IMAGE, Stage};
use super::{list, name_of};

/// The kinds that an operator keeps for a model.
pub const OWNED: &str = "resourceclaimtemplates,deployments,services,poddisruptionbudgets";

/// Runs with the release's programs and chart.
pub fn record(release: &str) {
    let stage = Stage::new(release, "node-0");
    let testenv = &stage.testenv;
    let chart = std::env::var("SHARDWRIGHT_CHART").unwrap();
    testenv.cluster.install_chart(&chart, &format!("--set runtime.image={RELEASED_IMAGE}"));
    testenv.kubectl("create -f tests/released/inputs/models.yaml");

    for (name, node) in
        [("sliding", "l4"), ("edited", "l4"), ("experts", "h100"), ("every-field", "h100"), ("dra", "dra")]
    {
        testenv.model(name).scheduled_on(node);
    }
    testenv.model("edited").edit(json!({"shards": 1, "minConcurrentSequences": 60_000}));
    for name in ["edited", "rejected"] {
        testenv.model(name).becomes("Planned=False", "InsufficientGpuMemory");
    }
    testenv.model("cpu").becomes("Ready=True", "Serving");
    let first_pods = testenv.model("cpu").pod_names();
    testenv.kubectl("rollout restart deployment/cpu");
    eventually("the first pod is gone", || (!testenv.model("cpu").pod_names().contains(&first_pods[0])).then_some(()));
    for name in ["cpu", "volume", "measured"] {
        testenv.model(name).becomes("Ready=True", "Serving");
        testenv.model(name).becomes("Progressing=False", "Complete");
    }

    let objects = list(testenv, &format!("inferencemodels,{OWNED} --show-managed-fields"));
    let lines: String = objects.iter().map(|object| format!("{object}\n")).collect();
    fs::write(path(&format!("{release}/objects.jsonl")), lines).unwrap();
}

/// Only the uids, generations and Service addresses differ from those recorded: the API server assigns them.
/// No operator may be running.
pub fn restore(testenv: &TestEnv, objects: &[Value]) {
    let (models, owned): (Vec<_>, Vec<_>) = objects.iter().cloned().partition(|each| each["kind"] == "InferenceModel");
    let models = create(testenv, models);
    let adopt = |mut object: Value| {
        let owner = &mut object["metadata"]["ownerReferences"][0];
        let model = models.iter().find(|model| owner["name"] == name_of(model)).unwrap();
        // Managed fields name the owner by its uid too.
        let [old, new] = [&owner["uid"], &model["metadata"]["uid"]].map(|uid| uid.as_str().unwrap().to_owned());
        let spec = object["spec"].as_object_mut().unwrap();
        spec.retain(|field, _| !field.starts_with("clusterIP"));
        serde_json::from_str(&object.to_string().replace(&old, &new)).unwrap()
    };
    create(testenv, owned.into_iter().map(adopt).collect());
}

/// Creating an object drops its status and makes the creator the manager of every field, so both are then put back.
fn create(testenv: &TestEnv, mut objects: Vec<Value>) -> Vec<Value> {
    for object in &mut objects {
        object["metadata"].as_object_mut().unwrap().retain(|field, _| field != "uid" && field != "resourceVersion");
    }
    let all = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    let created = testenv.try_kubectl("create -f - -o json", &all).unwrap();
    for object in &objects {
        let patch = |flags: &str, path: &str, value: &Value| {
            let target = format!("{}/{}", object["kind"].as_str().unwrap(), name_of(object));
            let command =
                format!("patch {target} {flags} --type json --patch-file /dev/stdin -o json --show-managed-fields");
            let patched = testenv.try_kubectl(&command, &json!([{"op": "add", "path": path, "value": value}])).unwrap();
            serde_json::from_str::<Value>(&patched).unwrap()
        };
        if object["kind"] == "InferenceModel" {
            assert_eq!(patch("--subresource status", "/status", &object["status"])["status"], object["status"]);
        }
        let managers = &object["metadata"]["managedFields"];
        let live = patch("", "/metadata/managedFields", managers);
        assert_eq!(&live["metadata"]["managedFields"], managers);
        assert!(includes(&live["spec"], &object["spec"]), "{live}");
    }
    serde_json::Deserializer::from_str(&created).into_iter().map(Result::unwrap).collect()
}

/// Whether `live` is `released` with at most more fields.
pub fn includes(live: &Value, released: &Value) -> bool {
    match (live, released) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, field)| includes(&live[name], field)),
        (Value::Array(live), Value::Array(released)) => {
            live.len() == released.len() && live.iter().zip(released).all(|(live, released)| includes(live, released))
        }
        _ => live == released,
    }
}
