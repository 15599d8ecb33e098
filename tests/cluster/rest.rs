//! What the operator does when nothing has changed, by the API server's audit log.

use std::process::Command;

use serde_json::json;
use shardwright_cluster::{OPERATOR_NAMESPACE, TestEnv, assert_mentions, built, eventually, is_write, manifest};

/// Has the operator judge a model of another namespace, by when it has dealt with whatever came before.
pub fn catch_up(testenv: &TestEnv) {
    let bystander = manifest("bystander", json!({"model": {"huggingFace": {"repo": "rest/absent"}}}));
    testenv.try_kubectl("-n default apply -f -", &bystander).unwrap();
    testenv.kubectl("-n default wait imodel/bystander --for condition=Planned=False --timeout 3m");
    testenv.kubectl("-n default delete imodel/bystander");
}

#[test]
fn heartbeats_cause_no_work_and_a_second_reconcile_writes_nothing() {
    let testenv = TestEnv::new("rest");
    testenv.cluster.publish_known_config("rest/8b", "llama-3.1-8b");
    testenv.add_a10g_node("gpu", 4);
    // The API server spells these amounts otherwise, and drops the empty value.
    let resources = json!({"requests": {"cpu": "0.5", "memory": "4096Mi"}});
    let respelt =
        json!({"shards": 2, "memoryFraction": 1, "resources": resources, "env": [{"name": "A", "value": ""}]});
    let model = testenv.apply("llama", "rest/8b", respelt);
    let rejected = testenv.apply("rejected", "rest/8b", json!({"shards": 8}));
    model.scheduled_on("gpu");
    model.becomes("Progressing=True", "Starting");
    rejected.becomes("Planned=False", "InsufficientGpuMemory");
    catch_up(&testenv);
    let requests = || testenv.cluster.operator_requests(testenv.namespace);
    let hub_requests = || testenv.cluster.hub.requests().iter().filter(|each| each.path.contains("rest/8b")).count();
    let (settled, hub_settled) = (requests().len(), hub_requests());
    let is_reconciled_since = |start: usize| {
        let reads = || requests()[start..].iter().filter(|request| request.starts_with("get inferencemodels/")).count();
        eventually("both models are reconciled", || (reads() >= 2).then_some(()));
        catch_up(&testenv);
    };

    for second in 0..5 {
        let ready =
            json!({"type": "Ready", "status": "True", "lastHeartbeatTime": format!("2030-01-01T00:00:0{second}Z")});
        let patch = "patch node gpu --subresource status --patch-file /dev/stdin";
        testenv.try_kubectl(patch, &json!({"status": {"conditions": [ready]}})).unwrap();
    }
    catch_up(&testenv);
    assert_eq!(requests()[settled..], [""; 0]);

    testenv.kubectl("label node gpu rack=7");
    is_reconciled_since(settled);
    assert_eq!(hub_requests(), hub_settled);

    let before_restart = requests().len();
    testenv.kubectl(&format!("-n {OPERATOR_NAMESPACE} delete pods --all"));
    is_reconciled_since(before_restart);
    assert_eq!(requests().into_iter().skip(settled).filter(|request| is_write(request)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
#[ignore = "starts two clusters of its own"]
fn the_benchmark_runs_and_finds_no_writes_at_rest() {
    let mut bench = Command::new(env!("CARGO_BIN_EXE_operator-bench"));
    let output = bench.arg(built("shardwright-operator")).args(["--models", "20", "--nodes", "10"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let table = String::from_utf8(output.stdout).unwrap();
    assert_mentions(&table, "each node | 0 | 0 |");
    assert_mentions(&table, "node label | 0 | 0 |");
}
