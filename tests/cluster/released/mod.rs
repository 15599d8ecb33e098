//! What was released keeps working in a cluster. `tests/released/README.md` describes the fixtures.

mod chart;
#[path = "../../released/fixtures/mod.rs"]
mod fixtures;
mod operator;
mod stage;
mod stored;
mod upgrade;

use serde_json::Value;
use shardwright_cluster::{OPERATOR_NAMESPACE, Scene};

fn list(scene: &Scene, what: &str) -> Vec<Value> {
    serde_json::from_value(scene.get(what)["items"].take()).unwrap()
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn ask_operator(scene: &Scene, route: &str) -> Result<String, String> {
    let pods = list(scene, &format!("pods -n {OPERATOR_NAMESPACE}"));
    scene.cluster.curl(&format!("http://{}:8080{route}", pods[0]["status"]["podIP"].as_str().unwrap()), None)
}
