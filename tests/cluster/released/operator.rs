//! The operator's routes and metrics, and the exit codes of `explain`.

use std::fs;

use serde_json::json;
use shardwright_cluster::{TestEnv, built, eventually, manifest};

use super::ask_operator;
use super::fixtures::{Facts, path};

#[test]
fn the_operator_keeps_its_routes_metrics_and_exit_codes() {
    let (testenv, mut facts) = (TestEnv::new("released-operator"), Facts::default());
    testenv.cluster.hub.publish("released/explained", path("inputs/configs/llama-2-70b")).unwrap();
    testenv.add_a10g_node("gpu", 8);
    testenv
        .apply("llama", "released/explained", json!({"shards": 1}))
        .becomes("Planned=False", "InsufficientGpuMemory");

    for route in ["/livez", "/readyz"] {
        facts.add(format!("GET {route} succeeds: {}", ask_operator(&testenv, route).is_ok()));
    }
    let has_counted = |metrics: &String| metrics.contains("InsufficientGpuMemory") && metrics.contains("\"ok\"");
    facts.add_metrics(&eventually("the pass is counted", || {
        ask_operator(&testenv, "/metrics").ok().filter(has_counted)
    }));

    let file = testenv.cluster.scratch_folder().join("model.json");
    let kubeconfig = testenv.cluster.scratch_folder().join("kubeconfig");
    fs::write(&kubeconfig, testenv.cluster.run("kubectl config view --raw")).unwrap();
    for (field, value) in [("shards", 8), ("shards", 1), ("noSuchField", 1)] {
        let spec = json!({"model": {"huggingFace": {"repo": "released/explained"}}, field: value});
        fs::write(&file, manifest("asked", spec).to_string()).unwrap();
        let mut command = testenv.cluster.operator_command(&built("shardwright-operator"), &kubeconfig);
        let code = command.args(["explain", "-n", testenv.namespace, "-f"]).arg(&file).output().unwrap().status.code();
        facts.add(format!("explain of Llama-2-70B with {field}: {value} on 8 A10Gs exits with {}", code.unwrap()));
    }
    facts.assert_keeps("operator.txt");
}
