//! Several operators, and operators that die.

use std::collections::BTreeSet;
use std::process::{Child, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::json;
use shardwright_cluster::{OPERATOR_NAMESPACE, TestEnv, assert_mentions, built, eventually, is_write};

fn leader(testenv: &TestEnv) -> Option<String> {
    let lease = testenv.get(&format!("lease/shardwright-operator -n {OPERATOR_NAMESPACE}"));
    lease["spec"]["holderIdentity"].as_str().map(str::to_owned)
}

/// Kills the operator that it is when dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// An operator outside the cluster's pods, with the chart's permissions.
fn start_operator(testenv: &TestEnv, identity: &str) -> Process {
    let kubeconfig = testenv.cluster.kubeconfig_of(OPERATOR_NAMESPACE, "shardwright-operator");
    let mut command = testenv.cluster.operator_command(&built("shardwright-operator"), &kubeconfig);
    Process(command.args(["--identity", identity]).stdout(Stdio::null()).spawn().unwrap())
}

#[test]
fn one_of_two_operators_acts_and_the_other_takes_over() {
    let testenv = TestEnv::new("leaders");
    testenv.cluster.publish_known_config("leaders/8b", "llama-3.1-8b");
    testenv.upgrade("--set operator.replicas=2");
    let model = testenv.apply("llama", "leaders/8b", json!({}));
    model.becomes("Planned=False", "NoEligibleNodes");

    let first = leader(&testenv).unwrap();
    for pod in testenv.get(&format!("pods -n {OPERATOR_NAMESPACE}"))["items"].as_array().unwrap() {
        let url = format!("http://{}:8080/metrics", pod["status"]["podIP"].as_str().unwrap());
        let metrics = || testenv.cluster.curl(&url, None).unwrap();
        if pod["metadata"]["name"] == first {
            let counted = r#"shardwright_operator_models{reason="NoEligibleNodes"} 1"#;
            eventually("the model is counted", || metrics().contains(counted).then_some(()));
            assert_mentions(&metrics(), "shardwright_operator_leader 1");
            assert_mentions(&metrics(), r#"shardwright_operator_reconciles_total{result="ok"}"#);
        } else {
            assert_mentions(&metrics(), "shardwright_operator_leader 0");
            assert_mentions(&metrics(), "shardwright_operator_reconcile_seconds_count 0");
        }
    }

    testenv.kubectl(&format!("-n {OPERATOR_NAMESPACE} delete pod {first}"));
    testenv.add_a10g_node("gpu", 1);
    model.scheduled_on("gpu");
    assert_ne!(leader(&testenv).unwrap(), first);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn an_operator_that_is_killed_at_any_point_converges() {
    let testenv = TestEnv::new("killed");
    testenv.cluster.publish_known_config("leaders/8b", "llama-3.1-8b");
    testenv.add_a10g_node("gpu", 8);
    testenv.upgrade("--set operator.replicas=0");
    let models: Vec<_> = (0..8).map(|number| testenv.apply(&format!("m{number}"), "leaders/8b", json!({}))).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let requests = || testenv.cluster.operator_requests(testenv.namespace);

    // Each lives only until it has written something, and a moment more.
    let is_done =
        || testenv.kubectl("get imodel -o jsonpath={.items[*].status.endpoint}").split_whitespace().count() == 8;
    for _ in (0..6).take_while(|_| !is_done()) {
        let (before, _operator) = (requests().len(), start_operator(&testenv, "mortal"));
        eventually("it writes", || requests()[before..].iter().any(|request| is_write(request)).then_some(()));
        thread::sleep(Duration::from_millis(random.u64(0..30)));
    }

    let _operator = start_operator(&testenv, "mortal");
    for model in &models {
        model.scheduled_on("gpu");
        model.becomes("Progressing=True", "Starting");
    }
    let made = testenv.kubectl("get replicasets,services,pdb -o name");
    assert_eq!(made.lines().collect::<BTreeSet<_>>().len(), 3 * models.len(), "{made}");
}

#[test]
#[ignore = "waits for a lease to run out"]
fn a_leader_that_dies_is_replaced_and_one_that_loses_its_lease_stops() {
    let testenv = TestEnv::new("expiry");
    testenv.upgrade("--set operator.replicas=0");
    let leads = |name: &str| eventually(&format!("{name} leads"), || leader(&testenv).filter(|leader| leader == name));
    let first = start_operator(&testenv, "first");
    leads("first");
    let mut second = start_operator(&testenv, "second");
    drop(first);
    leads("second");

    let usurp = format!("-n {OPERATOR_NAMESPACE} patch lease/shardwright-operator --patch-file /dev/stdin");
    testenv.try_kubectl(&usurp, &json!({"spec": {"holderIdentity": "third"}})).unwrap();
    assert_eq!(eventually("it stops", || second.0.try_wait().unwrap()).code(), Some(1));
}
