use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{LLAMA_8B, a10g, deployment, plan, spec};
use crate::pods::ModelPod;

/// A model whose Deployment is applied, with one current pod for each of these pod statuses.
fn running(replicas: i32, pods: &[Value]) -> (Observed, Outcome) {
    let spec = spec(json!({"replicas": replicas}));
    let plan = plan(LLAMA_8B, &spec, &[a10g(4)]).unwrap();
    let deployment = deployment(&spec, &plan);
    let metadata =
        json!({"name": "p", "annotations": json!(deployment)["spec"]["template"]["metadata"]["annotations"]});
    let pods = pods.iter().map(|status| pod(json!({"metadata": metadata, "status": status}))).collect();
    let observed = Observed {
        key: String::new(),
        metadata: Default::default(),
        spec: Ok(spec),
        status: Default::default(),
        unreadable: Default::default(),
        deployment: Some(deployment),
        has_service: true,
        pods,
        group_sets: Vec::new(),
        desired_groups: None,
        group_refusal: None,
    };
    (observed, Outcome::Applied(plan, None))
}

fn pod(manifest: Value) -> ModelPod {
    (&serde_json::from_value::<Pod>(manifest).unwrap()).into()
}

fn assess(observed: &Observed, outcome: &Outcome) -> InferenceModelStatus {
    super::assess(observed, outcome, ModelFacts::default(), History::default(), None)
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
    let told = conditions.iter().filter(|each| [READY, PROGRESSING, DEGRADED].contains(&each.type_.as_str()));
    told.map(|each| format!("{} {}", each.status, each.reason)).collect::<Vec<_>>().join(", ")
}

#[test]
fn one_ready_pod_makes_the_model_ready() {
    assert_eq!(story(&running(2, &[])), "False Starting, True Starting, False NoFailures");
    assert_eq!(story(&running(2, &[serving(), json!({})])), "True Serving, True Starting, False NoFailures");
    assert_eq!(story(&running(2, &[serving(), serving()])), "True Serving, False Complete, False NoFailures");
    assert_eq!(story(&running(1, &[serving(), serving()])), "True Serving, True ScalingDown, False NoFailures");
    assert_eq!(story(&running(0, &[])), "False ScaledToZero, False NoFailures");
}

#[test]
fn a_pod_from_before_an_edit_does_not_make_it_ready() {
    let mut model = running(1, &[serving()]);
    model.0.pods[0] = pod(json!({"metadata": {}, "status": serving()}));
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
    let crowded = format!("no room: {}", shardwright_planner::Shortfall::OtherProcess { held_bytes: 1 });
    let report = shardwright_protocol::ExitReport::from_text(&crowded).to_json();
    for (pod, reason) in [
        (waiting("ImagePullBackOff"), "ImageUnavailable"),
        (waiting("CreateContainerConfigError"), "ContainerNotCreated"),
        (container(json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}), json!({})), "OutOfHostMemory"),
        (container(json!({"terminated": {"exitCode": 1, "message": "é".repeat(4000)}}), json!({})), "RuntimeFailed"),
        (container(json!({"terminated": {"exitCode": 1, "message": crowded}}), json!({})), "GpuMemoryInUse"),
        (container(json!({"terminated": {"exitCode": 1, "message": report}}), json!({})), "GpuMemoryInUse"),
    ] {
        let model = running(1, std::slice::from_ref(&pod));
        assert_eq!(story(&model), format!("False {reason}, False {reason}, True {reason}"));
        assert!(assess(&model.0, &model.1).conditions.iter().all(|each| each.message.len() <= MESSAGE_BYTES));
    }
}

#[test]
fn an_evicted_pod_is_no_failure_and_is_forgotten_once_it_is_replaced() {
    let evicted = json!({"phase": "Failed", "message": "The node was low on disk."});
    let replacing = running(1, &[evicted.clone(), json!({})]);
    assert_eq!(story(&replacing), "False PodEvicted, True PodEvicted, False NoFailures");
    assert_eq!(kstatus(&replacing.0, &replacing.1), "InProgress");
    assert_eq!(story(&running(1, &[evicted, serving()])), "True Serving, False Complete, False NoFailures");
}

/// By the rules of kstatus for a custom resource.
fn kstatus(observed: &Observed, outcome: &Outcome) -> &'static str {
    let status = assess(observed, outcome);
    let is = |kind, value| find(&status, kind).is_some_and(|condition| condition.status == value);
    match () {
        () if is("Reconciling", "True") => "InProgress",
        () if is("Stalled", "True") => "Failed",
        () if is("Ready", "False") || is("Ready", "Unknown") => "InProgress",
        () => "Current",
    }
}

#[test]
fn kstatus_tells_what_is_done_from_what_is_under_way_and_what_has_failed() {
    let crashed = container(json!({"terminated": {"exitCode": 1}}), json!({}));
    for ((observed, outcome), expected) in [
        (running(1, &[serving()]), "Current"),
        (running(0, &[]), "Current"),
        (running(2, &[serving(), json!({})]), "InProgress"),
        (running(2, &[serving(), crashed]), "Failed"),
    ] {
        assert_eq!(kstatus(&observed, &outcome), expected);
    }
    let while_serving = |reason: Reason| kstatus(&running(1, &[serving()]).0, &Outcome::Unplanned(reason.because("")));
    assert_eq!([Reason::InsufficientGpuMemory, Reason::Inspecting].map(while_serving), ["Failed", "InProgress"]);
}

#[test]
fn a_model_that_waits_for_its_objects_is_planned_and_under_way() {
    let (mut observed, _) = running(1, &[]);
    (observed.deployment, observed.has_service) = (None, false);
    let queued = Outcome::Queued(plan(LLAMA_8B, &spec(json!({})), &[a10g(4)]).unwrap());
    let status = assess(&observed, &queued);
    assert!(status.plan.is_some() && status.endpoint.is_none());
    let conditions = [PLANNED, READY, RECONCILING].map(|kind| find(&status, kind).unwrap().reason.as_str());
    assert_eq!(conditions, ["Fits", "Starting", "Starting"]);
}

#[test]
fn a_blocked_edit_does_not_replace_the_plan_that_runs() {
    let (mut observed, applied) = running(1, &[serving()]);
    observed.status = assess(&observed, &applied);
    let edited = plan(LLAMA_8B, &spec(json!({"shards": 2})), &[a10g(4)]).unwrap();
    let status = assess(&observed, &Outcome::Blocked(edited.clone(), Reason::AdmissionDenied.because("no")));
    assert_eq!((status.plan, &status.conditions[0].message), (observed.status.plan, &edited.summary));
}

#[test]
fn a_rollback_is_ready_but_degraded_and_kstatus_sees_a_failure() {
    let model = (running(1, &[serving()]).0, Outcome::Unplanned(Reason::RolledBack.because("why")));
    assert_eq!(story(&model), "True Serving, False RolledBack, True RolledBack");
    assert_eq!(kstatus(&model.0, &model.1), "Failed");
}

#[test]
fn a_refusal_is_no_failure_while_a_new_pod_starts_or_an_old_one_holds_the_quota() {
    let refused = |why: &str, pods: &[Value], has_old_pod: bool| {
        let mut model = running(1, pods);
        let status = json!({"conditions": [{"type": "ReplicaFailure", "status": "True", "message": why}]});
        model.0.deployment.as_mut().unwrap().status = serde_json::from_value(status).unwrap();
        model.0.pods.extend(has_old_pod.then(|| pod(json!({"metadata": {}, "status": serving()}))));
        kstatus(&model.0, &model.1)
    };
    assert_eq!([refused("policy", &[], true), refused("exceeded quota", &[], false)], ["Failed"; 2]);
    assert_eq!([refused("policy", &[json!({})], false), refused("exceeded quota", &[], true)], ["InProgress"; 2]);
}

#[test]
fn a_sleeping_model_is_ready_if_it_has_served_and_keeps_a_failure_if_it_had_one() {
    let (mut observed, outcome) = running(0, &[]);
    observed.spec = Ok(spec(json!({"scaling": {"minReplicas": 0}})));
    let Outcome::Applied(plan, _) = &outcome else { unreachable!() };
    let status = InferenceModelStatus { plan: Some(plan.clone()), ..Default::default() };
    let told = |observed: &Observed, has_served| {
        let history = History::of(&status, observed.deployment.as_ref(), has_served);
        let conditions = super::assess(observed, &outcome, ModelFacts::default(), history, None).conditions;
        Vec::from_iter(conditions[1..].iter().map(|each| format!("{}={} {}", each.type_, each.status, each.reason)))
            .join(", ")
    };
    assert_eq!(told(&observed, true), "Ready=True Sleeping, Progressing=False Sleeping, Degraded=False NoFailures");
    assert_eq!(told(&observed, false), "Progressing=False Sleeping, Degraded=False NoFailures");

    let crashed = running(1, &[container(json!({}), json!({"terminated": {"exitCode": 1}}))]);
    observed.status = assess(&crashed.0, &crashed.1);
    for _ in 0..2 {
        let failed = "Ready=False RuntimeFailed, Progressing=False RuntimeFailed, Degraded=True RuntimeFailed";
        assert_eq!(told(&observed, true), format!("{failed}, Stalled=True RuntimeFailed"));
        observed.status = InferenceModelStatus { desired_replicas: Some(0), ..assess(&observed, &outcome) };
    }

    // One replica failed, but another served.
    let crashed_once = container(json!({}), json!({"terminated": {"exitCode": 1}}));
    let partly = running(2, &[serving(), crashed_once]);
    observed.status = assess(&partly.0, &partly.1);
    assert_eq!(find(&observed.status, DEGRADED).unwrap().status, "True");
    assert!(told(&observed, true).starts_with("Ready=True Sleeping"));

    // What blocked a model that slept already is forgotten once it has gone.
    let blocked = assess(&observed, &Outcome::Blocked(plan.clone(), Reason::AdmissionDenied.because("no")));
    observed.status = InferenceModelStatus { desired_replicas: Some(0), ..blocked };
    assert!(told(&observed, true).starts_with("Ready=True Sleeping"));
}
