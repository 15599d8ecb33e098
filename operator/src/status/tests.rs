use serde_json::{Value, json};

use super::*;
use crate::fixtures::{LLAMA_8B, a10g, deployment, plan, spec};
use crate::planning::Reason;

/// A model whose Deployment is applied, with one current pod for each of these pod statuses.
fn running(replicas: i32, pods: &[Value]) -> (Observed, Outcome) {
    let spec = spec(json!({"replicas": replicas}));
    let plan = plan(LLAMA_8B, &spec, &[a10g(4)]).unwrap();
    let deployment = deployment(&spec, &plan);
    let metadata = json!({"name": "p", "annotations": deployment["spec"]["template"]["metadata"]["annotations"]});
    let pods: Vec<Value> = pods.iter().map(|status| json!({"metadata": metadata, "status": status})).collect();
    let observed = Observed {
        metadata: Default::default(),
        spec: Ok(spec),
        status: Default::default(),
        deployment: serde_json::from_value(deployment).unwrap(),
        service: None,
        name_taken_by: None,
        pods: serde_json::from_value(pods.into()).unwrap(),
    };
    (observed, Outcome::Applied(plan))
}

fn serving() -> Value {
    json!({"conditions": [{"type": "Ready", "status": "True"}]})
}

fn container(state: Value, last_state: Value) -> Value {
    json!({"containerStatuses": [{"name": "runtime", "image": "runtime:1", "state": state, "lastState": last_state}]})
}

/// Ready, Progressing and Degraded, each as its status and reason.
fn story((observed, outcome): &(Observed, Outcome)) -> String {
    let conditions = assess(observed, outcome).conditions;
    conditions[1..].iter().map(|each| format!("{} {}", each.status, each.reason)).collect::<Vec<_>>().join(", ")
}

#[test]
fn one_ready_pod_makes_the_model_ready() {
    assert_eq!(story(&running(2, &[])), "False Starting, True Starting, False NoFailures");
    assert_eq!(story(&running(2, &[serving(), json!({})])), "True Serving, True Starting, False NoFailures");
    assert_eq!(story(&running(2, &[serving(), serving()])), "True Serving, False Complete, False NoFailures");
    assert_eq!(story(&running(1, &[serving(), serving()])), "True Serving, True ScalingDown, False NoFailures");
    assert_eq!(story(&running(0, &[])), "False ScaledToZero, False Complete, False NoFailures");
}

#[test]
fn a_pod_from_before_an_edit_does_not_make_it_ready() {
    let mut model = running(1, &[serving()]);
    model.0.pods[0].metadata.annotations = None;
    assert_eq!(story(&model), "False RollingOut, True RollingOut, False NoFailures");
    assert_eq!(assess(&model.0, &model.1).ready_replicas, 1);
}

#[test]
fn a_rejected_edit_keeps_the_plan_and_stays_ready() {
    let (mut observed, applied) = running(1, &[serving()]);
    observed.status = assess(&observed, &applied);
    for (reason, planned) in [(Reason::InsufficientGpuMemory, "False"), (Reason::SourceUnreachable, "Unknown")] {
        let status = assess(&observed, &Outcome::Unplanned(reason.because("no")));
        assert_eq!((status.conditions[0].status.as_str(), status.conditions[1].status.as_str()), (planned, "True"));
        assert_eq!(status.plan, observed.status.plan);
    }
}

#[test]
fn a_crash_loop_reads_the_same_all_the_way_round() {
    let exited = json!({"terminated": {"exitCode": 1, "message": "rank 1 computes wrongly\n"}});
    let (mut observed, outcome) = running(1, &[container(exited.clone(), json!({}))]);
    observed.status = assess(&observed, &outcome);
    assert_eq!(observed.status.conditions[3].message, "Pod p exited with code 1: rank 1 computes wrongly");
    for state in [json!({"waiting": {"reason": "CrashLoopBackOff"}}), json!({"running": {}})] {
        observed.pods = running(1, &[container(state, exited.clone())]).0.pods;
        assert_eq!(assess(&observed, &outcome), observed.status);
    }
}

#[test]
fn each_way_that_a_pod_fails_has_its_reason() {
    let waiting = |reason| container(json!({"waiting": {"reason": reason, "message": "why"}}), json!({}));
    for (pod, reason) in [
        (waiting("ImagePullBackOff"), "ImageUnavailable"),
        (waiting("CreateContainerConfigError"), "ContainerNotCreated"),
        (container(json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}), json!({})), "OutOfHostMemory"),
        (container(json!({"terminated": {"exitCode": 1, "message": "é".repeat(4000)}}), json!({})), "RuntimeFailed"),
        (json!({"phase": "Failed", "message": "The node was low on disk."}), "PodEvicted"),
    ] {
        let model = running(1, std::slice::from_ref(&pod));
        assert_eq!(story(&model), format!("False {reason}, False {reason}, True {reason}"));
        assert!(assess(&model.0, &model.1).conditions.iter().all(|each| each.message.len() <= MESSAGE_BYTES));
    }
}

#[test]
fn an_evicted_pod_is_forgotten_once_it_is_replaced() {
    let evicted = json!({"phase": "Failed", "message": "The node was low on disk."});
    assert_eq!(story(&running(1, &[evicted, serving()])), "True Serving, False Complete, False NoFailures");
}
