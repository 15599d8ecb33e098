//! Host memory, CPU, disk and quotas.

use k8s_openapi::api::core::v1::ResourceQuota;

use super::*;
use crate::claim::Access;

fn having(resource: &str, amount: &str, mut node: Value) -> Value {
    node["status"]["allocatable"][resource] = amount.into();
    node
}

fn under(label: &str, mut node: Value) -> Value {
    node["metadata"]["labels"][label] = "x".into();
    node
}

#[test]
fn a_limit_below_what_the_pod_uses_is_refused_with_the_figure() {
    let limited =
        |device, limits| plan(LLAMA_8B, &spec(json!({"device": device, "resources": {"limits": limits}})), &[a10g(1)]);
    assert_rejected(limited("cuda", json!({"memory": "1Gi"})), Reason::InsufficientHostMemory, "Raise it to 2Gi.");
    assert_rejected(limited("cpu", json!({"memory": "8Gi"})), Reason::InsufficientHostMemory, "memory is 8.0 GiB");
    assert_rejected(
        limited("cuda", json!({"ephemeral-storage": "9Gi"})),
        Reason::InsufficientDisk,
        "15.0 GiB of node disk",
    );
    limited("cuda", json!({"memory": "2Gi", "ephemeral-storage": "16Gi", "cpu": "500m"})).unwrap();
}

#[test]
fn a_cache_claim_must_hold_the_download_and_spares_the_nodes_disk() {
    let (spec, nodes) = (spec(json!({})), fleet(&[having("ephemeral-storage", "1Gi", a10g(1))]));
    let with = |gib: u64, current_plan| {
        let capacity = Some(Bytes::mib(gib << 10));
        let claim = Claim { name: "cache".to_owned(), access: Access::AnyNode, nodes: None, capacity };
        PlanInput { claim: Some(&claim), current_plan, ..plan_input(&spec) }.plan(&source(LLAMA_8B), &nodes)
    };
    assert_rejected(with(10, None), Reason::InsufficientDisk, "takes 15.0 GiB, but the claim cache holds 10.0 GiB");
    let cached = with(20, None).unwrap();
    with(10, Some(&cached)).unwrap();
}

#[test]
fn a_pool_whose_nodes_are_too_small_gives_way_to_another_or_is_refused() {
    for (resource, amount, reason, words) in [
        (
            "memory",
            "8Gi",
            Reason::InsufficientHostMemory,
            "host memory, but the nodes that it may use have at most 8.0 GiB",
        ),
        ("cpu", "3920m", Reason::InsufficientCpu, "needs 8 CPU, but the nodes that it may use have at most 3.92 CPU"),
        ("ephemeral-storage", "20Gi", Reason::InsufficientDisk, "128.7 GiB of node disk"),
    ] {
        let (spec, small) = (spec(json!({"shards": 8})), having(resource, amount, a10g(8)));
        assert_rejected(plan(LLAMA_70B, &spec, std::slice::from_ref(&small)), reason, words);
        assert_eq!(placed(plan(LLAMA_70B, &spec, &[small, a100(8)])), "8 x NVIDIA-A100-SXM4-80GB");
    }
    let understated = spec(json!({"resources": {"requests": {"ephemeral-storage": "1Gi"}}}));
    let small = having("ephemeral-storage", "9Gi", a10g(1));
    assert_rejected(plan(LLAMA_8B, &understated, &[small]), Reason::InsufficientDisk, "15.0 GiB");
}

#[test]
fn a_node_that_an_autoscaler_could_better_is_no_reason_to_refuse() {
    let (karpenter, node_group) = ("karpenter.k8s.aws/instance-family", "eks.amazonaws.com/nodegroup");
    let on = |label, resource, fields| plan(LLAMA_8B, &spec(fields), &[under(label, having(resource, "1Gi", a10g(1)))]);
    assert!(on(karpenter, "memory", json!({})).unwrap().summary.ends_with("It waits for a larger one."));
    assert_rejected(on(karpenter, "ephemeral-storage", json!({})), Reason::InsufficientDisk, "set gpu.type");
    assert_rejected(on(node_group, "memory", json!({})), Reason::InsufficientHostMemory, "set gpu.type");
    for fields in [json!({"gpu": {"type": "A10G"}}), json!({"device": "cpu"})] {
        on(node_group, "memory", fields.clone()).unwrap();
        assert_rejected(on("rack", "memory", fields), Reason::InsufficientHostMemory, "at most 1.0 GiB");
    }
    on("rack", "memory", json!({"device": "cpu", "nodeSelector": {"group": "empty"}})).unwrap();
}

#[test]
fn a_quota_decides_between_pools_that_need_different_numbers_of_gpus() {
    let gpus = "requests.nvidia.com/gpu";
    let with_quota = |key: &str, mut quota: Value, used: &str| {
        quota["hard"] = json!({gpus: quota["hard"]});
        let quota = json!({"metadata": {"name": "gpus"}, "spec": quota, "status": {"used": {gpus: used}}});
        let mut fleet = fleet(&[gpu_node(8, "NVIDIA-A100-SXM4-40GB", 40960), gpu_node(8, "NVIDIA-B200", 183359)]);
        fleet.set_quota(key, Some(serde_json::from_value::<ResourceQuota>(quota).unwrap().into()));
        fleet
    };
    let spec = spec(json!({}));
    let shards = |fleet| plan_input(&spec).plan(&source(LLAMA_70B), &fleet).unwrap().shards;
    assert_eq!(shards(with_quota("ml/gpus", json!({"hard": "4"}), "0")), 4);
    assert_eq!(shards(with_quota("ml/gpus", json!({"hard": "3"}), "0")), 1);
    assert_eq!(shards(with_quota("ml/gpus", json!({"hard": "8"}), "6")), 1);
    assert_eq!(shards(with_quota("web/gpus", json!({"hard": "3"}), "0")), 4);
    assert_eq!(shards(with_quota("ml/gpus", json!({"hard": "3", "scopes": ["Terminating"]}), "0")), 4);

    let wide = plan_input(&spec).plan(&source(LLAMA_70B), &with_quota("ml/gpus", json!({"hard": "4"}), "0")).unwrap();
    let input = PlanInput { current_plan: Some(&wide), ..plan_input(&spec) };
    let used_by_itself = with_quota("ml/gpus", json!({"hard": "5"}), "4");
    assert_eq!(input.plan(&source(LLAMA_70B), &used_by_itself).unwrap(), wide);
    assert!(!input.can_keep(&wide, &with_quota("ml/gpus", json!({"hard": "3"}), "0"), &[]));
    let nowhere = input.plan(&source(LLAMA_70B), &with_quota("ml/gpus", json!({"hard": "0"}), "0")).unwrap();
    assert!(nowhere.summary.contains("The ResourceQuota gpus allows 0 of requests.nvidia.com/gpu"));
}

#[test]
fn a_gpu_pod_requests_a_core_for_each_rank() {
    let spec = spec(json!({}));
    let pod = json!(deployment(&spec, &plan(LLAMA_70B, &spec, &[a10g(8)]).unwrap()))["spec"]["template"]["spec"].take();
    assert_eq!(pod["containers"][0]["resources"]["requests"]["cpu"], "8");
}
