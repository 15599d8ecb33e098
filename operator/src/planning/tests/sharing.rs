//! Time-sliced GPUs and MPS.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;

use super::*;

/// A node whose L40Ss have four slices each.
fn sliced(name: &str, gpus: u32) -> Value {
    let labels = [("sharing-strategy", "time-slicing"), ("replicas", "4"), ("count", &gpus.to_string())];
    named(name, labelled(gpu_node(4 * gpus, "NVIDIA-L40S", 46068), &labels))
}

/// A pod with the flags of an earlier release.
fn tenant(model: &str, node: &str, fraction: &str) -> Pod {
    let mut pod = pod(model, model, node, 1);
    pod.spec.as_mut().unwrap().containers[0].args = Some(["--memory-fraction", fraction].map(String::from).into());
    pod
}

fn admit(key: &str, fields: Value, fleet: &Fleet) -> Result<Plan, Cause> {
    PlanInput { key, ..plan_input(&spec(fields)) }.plan(&source(LLAMA_8B), fleet)
}

fn apart_from(plan: Result<Plan, Cause>) -> Vec<String> {
    plan.unwrap().gpu_share.unwrap().apart_from
}

#[test]
fn models_that_come_together_divide_a_gpu_before_any_has_a_pod() {
    let fleet = fleet(&[sliced("a", 1)]);
    for key in ["ml/first", "ml/second"] {
        assert_eq!(admit(key, json!({}), &fleet).unwrap().memory_fraction, Some(0.45));
    }
    assert_rejected(admit("ml/third", json!({}), &fleet), Reason::InsufficientGpuMemory, "other models have 39.9 GiB");

    fleet.expire_reservations(Instant::now());
    admit("ml/third", json!({}), &fleet).unwrap_err();
    assert!(fleet.expire_reservations(Instant::now()).is_empty(), "a refusal must not wake its own model");
    assert!(fleet.expire_reservations(Instant::now() + Duration::from_secs(60)).contains("ml/third"));
    admit("ml/third", json!({}), &fleet).unwrap();
}

#[test]
fn a_model_takes_what_the_pods_on_the_gpu_leave() {
    let beside = |fraction, fields| {
        admit("ml/llama", fields, &running(fleet(&[sliced("a", 1)]), &[tenant("other", "a", fraction)]))
    };
    assert_eq!(beside("0.58", json!({})).unwrap().memory_fraction, Some(0.42));
    assert_eq!(beside("0.3", json!({"memoryFraction": 0.7})).unwrap().memory_fraction, Some(0.7));
    assert_rejected(
        beside("0.3", json!({"memoryFraction": 0.71})),
        Reason::InsufficientGpuMemory,
        "(memoryFraction 0.7)",
    );
}

#[test]
fn a_pod_keeps_off_full_nodes_and_off_replicas_that_it_could_not_fit_beside() {
    let fleet = || running(fleet(&[sliced("a", 1), sliced("b", 1)]), &[tenant("other", "a", "0.9")]);
    assert_eq!(apart_from(admit("ml/llama", json!({}), &fleet())), ["ml/other"]);
    for fields in [json!({"memoryFraction": 0.6}), json!({"replicas": 3})] {
        assert_eq!(apart_from(admit("ml/llama", fields, &fleet())), ["ml/llama", "ml/other"]);
    }
}

#[test]
fn each_gpu_of_a_node_has_its_own_memory() {
    let with =
        |pods: &[Pod]| admit("ml/llama", json!({"memoryFraction": 0.9}), &running(fleet(&[sliced("a", 2)]), pods));
    assert!(apart_from(with(&[tenant("one", "a", "0.9")])).is_empty());
    with(&[tenant("one", "a", "0.9"), tenant("two", "a", "0.9")]).unwrap_err();
}

#[test]
fn a_model_on_an_overfull_gpu_can_be_made_smaller() {
    let fleet = running(fleet(&[sliced("a", 1)]), &[tenant("llama", "a", "0.9"), tenant("other", "a", "0.9")]);
    assert!(apart_from(admit("ml/llama", json!({"memoryFraction": 0.45}), &fleet)).iter().all(|key| key != "ml/other"));
}

#[test]
fn a_model_that_was_scaled_to_zero_must_find_room_again() {
    let (idle, woken) = (spec(json!({"replicas": 0})), spec(json!({})));
    let plan = plan(LLAMA_8B, &idle, &[sliced("a", 1)]).unwrap();
    let fleet = running(fleet(&[sliced("a", 1)]), &[tenant("other", "a", "0.9")]);
    assert!(plan_input(&idle).can_keep(&plan, &fleet, &[]) && !plan_input(&woken).can_keep(&plan, &fleet, &[]));
}

#[test]
fn an_mps_pod_is_told_its_share() {
    let mps =
        labelled(gpu_node(2, "NVIDIA-L40S", 46068), &[("sharing-strategy", "mps"), ("replicas", "2"), ("count", "1")]);
    let spec = spec(json!({}));
    let pod = json!(deployment(&spec, &plan(LLAMA_8B, &spec, &[mps]).unwrap()))["spec"]["template"]["spec"].take();
    // Half of what CUDA sees, which is 640 MiB less than the label.
    let limit = json!({"name": "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "value": "0=22714M"});
    assert!(pod["containers"][0]["env"].as_array().unwrap().contains(&limit), "{pod}");
}
