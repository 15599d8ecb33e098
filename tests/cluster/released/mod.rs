//! What was released keeps working in a cluster. `tests/released/README.md` describes the fixtures.

mod chart;
#[path = "../../released/fixtures/mod.rs"]
mod fixtures;
mod operator;
mod stage;
mod stored;
mod upgrade;

use serde_json::Value;
use shardwright_cluster::{OPERATOR_NAMESPACE, TestEnv};

fn list(testenv: &TestEnv, what: &str) -> Vec<Value> {
    serde_json::from_value(testenv.get(what)["items"].take()).unwrap()
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn ask_operator(testenv: &TestEnv, route: &str) -> Result<String, String> {
    let pods = list(testenv, &format!("pods -n {OPERATOR_NAMESPACE}"));
    testenv.cluster.curl(&format!("http://{}:8080{route}", pods[0]["status"]["podIP"].as_str().unwrap()), None)
}
