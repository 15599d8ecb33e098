//! What nodes, clouds, DRA and the spec say of GPUs.

use super::*;
use crate::fleet::dra;

fn on_aws(domain: &str, count: u32, name: &str, mib: u32) -> Value {
    let key = |fact| format!("{domain}/instance-gpu-{fact}");
    bare_node(name, count, json!({key("name"): name, key("count"): count.to_string(), key("memory"): mib.to_string()}))
}

fn on_karpenter(count: u32, name: &str, mib: u32) -> Value {
    on_aws("karpenter.k8s.aws", count, name, mib)
}

fn on_gke(count: u32, accelerator: &str, more: &[(&str, &str)]) -> Value {
    let labels = [("accelerator", accelerator)].into_iter().chain(more.iter().copied());
    bare_node(accelerator, count, labels.map(|(key, value)| (format!("cloud.google.com/gke-{key}"), value)).collect())
}

#[test]
fn turns_at_a_shared_gpu_are_not_gpus() {
    let signs =
        [("sharing-strategy", "time-slicing"), ("replicas", "4"), ("count", "2"), ("product", "NVIDIA-A10G-SHARED")];
    for sign in signs {
        let nodes = [labelled(a10g(8), &[sign])];
        assert_rejected(plan(LLAMA_70B, &spec(json!({})), &nodes), Reason::InsufficientGpuMemory, "shared or sliced");
        assert_eq!(plan(LLAMA_8B, &spec(json!({})), &nodes).unwrap().shards, 1, "{sign:?}");
    }
}

#[test]
fn mps_divides_the_memory_and_a_mig_slice_serves_one_shard() {
    let mps = labelled(a10g(2), &[("sharing-strategy", "mps"), ("replicas", "2"), ("count", "1")]);
    let slices = gpu_node(7, "NVIDIA-A100-SXM4-80GB-MIG-1g.10gb", 9728);
    for node in [mps, slices] {
        let verdict = plan(LLAMA_8B, &spec(json!({})), &[node]);
        assert_rejected(verdict.clone(), Reason::InsufficientGpuMemory, "on 1 GPU");
        assert_rejected(verdict, Reason::InsufficientGpuMemory, "It would fit on 1 × 80 GiB GPUs. At less precision");
    }
}

#[test]
fn old_gpus_are_refused_by_name_or_by_their_compute_label() {
    let unknown = labelled(gpu_node(8, "Quadro-RTX-8000", 49152), &[("compute.major", "7"), ("compute.minor", "5")]);
    assert_rejected(plan(LLAMA_8B, &spec(json!({})), &[unknown]), Reason::NoEligibleNodes, "Quadro-RTX-8000 is sm_75");
    let t4 = gpu_node(8, "Tesla-T4", 15360);
    assert_rejected(plan(LLAMA_8B, &spec(json!({})), &[t4]), Reason::NoEligibleNodes, "Tesla-T4 is sm_75");
}

#[test]
fn memory_comes_from_the_label_then_the_spec_then_the_table() {
    let unlabelled = |product| {
        let mut node = gpu_node(8, product, 0);
        node["metadata"]["labels"].as_object_mut().unwrap().remove("nvidia.com/gpu.memory");
        [node]
    };
    let stating = |product| spec(json!({"gpu": {"type": product, "memory": "80Gi"}}));
    assert_eq!(placed(plan(LLAMA_70B, &stating("A10G"), &[a10g(8)])), "8 x NVIDIA-A10G");
    assert_eq!(placed(plan(LLAMA_70B, &stating("Z9"), &unlabelled("NVIDIA-Z9"))), "2 x NVIDIA-Z9");
    assert_eq!(placed(plan(LLAMA_70B, &spec(json!({})), &unlabelled("NVIDIA-A10G"))), "8 x NVIDIA-A10G");
    assert_rejected(plan(LLAMA_70B, &spec(json!({})), &unlabelled("NVIDIA-Z9")), Reason::NoEligibleNodes, "gpu.memory");
}

#[test]
fn each_mig_profile_and_a_renamed_shared_gpu_is_asked_for_by_its_own_resource() {
    let mut mixed = a100(0);
    for (profile, mib) in [("1g.10gb", "9728"), ("3g.40gb", "40192")] {
        mixed["metadata"]["labels"][format!("nvidia.com/mig-{profile}.memory")] = mib.into();
        mixed["status"]["allocatable"][format!("nvidia.com/mig-{profile}")] = "4".into();
    }
    let mut renamed = a10g(0);
    renamed["status"]["allocatable"]["nvidia.com/gpu.shared"] = "8".into();
    for (node, resource) in [(mixed, "nvidia.com/mig-3g.40gb"), (renamed, "nvidia.com/gpu.shared")] {
        let on_it = |config| plan(config, &spec(json!({})), std::slice::from_ref(&node));
        assert_eq!(on_it(LLAMA_8B).unwrap().gpu_request.unwrap().name, resource);
        assert_rejected(on_it(LLAMA_70B), Reason::InsufficientGpuMemory, "shared or sliced");
    }
}

#[test]
fn a_clouds_labels_stand_in_for_feature_discovery() {
    let on = |config, node| plan(config, &spec(json!({})), &[node]);
    assert_eq!(placed(on(LLAMA_70B, on_karpenter(8, "a10g", 24576))), "8 x NVIDIA-A10G");
    assert_eq!(placed(on(LLAMA_70B, on_karpenter(8, "a100", 40960))), "4 x NVIDIA-A100-40GB");
    assert_eq!(placed(on(LLAMA_70B, on_aws("eks.amazonaws.com", 8, "a100", 81920))), "2 x NVIDIA-A100-80GB");
    assert_eq!(placed(on(LLAMA_70B, on_gke(8, "nvidia-h100-mega-80gb", &[]))), "2 x NVIDIA-H100");
    assert_rejected(on(LLAMA_8B, on_karpenter(4, "t4", 16384)), Reason::NoEligibleNodes, "T4 is sm_75");
    assert_rejected(on(LLAMA_8B, on_gke(4, "nvidia-tesla-v100", &[])), Reason::NoEligibleNodes, "V100 is sm_70");
    for shared in [("gpu-sharing-strategy", "time-sharing"), ("gpu-partition-size", "3g.40gb")] {
        let node = on_gke(8, "nvidia-a100-80gb", &[shared]);
        assert_rejected(on(LLAMA_70B, node), Reason::InsufficientGpuMemory, "shared or sliced");
    }
    let budget = |node| on(LLAMA_8B, node).unwrap().ranks[0].budget_bytes;
    assert_eq!(budget(on_karpenter(8, "h100", 81920)), budget(gpu_node(8, "NVIDIA-H100", 81559)));
}

#[test]
fn the_gpu_field_chooses_among_nodes() {
    let nodes = [a10g(4), a100(8), gpu_node(1, "NVIDIA-GeForce-RTX-4090", 24564)];
    let on = |gpu| plan(LLAMA_8B, &spec(json!({"gpu": gpu})), &nodes);
    assert_eq!(placed(on(json!({"type": "A100-80GB"}))), "1 x NVIDIA-A100-SXM4-80GB");
    assert_eq!(placed(on(json!({"type": "RTX4090"}))), "1 x NVIDIA-GeForce-RTX-4090");
    assert!(!admits(&on(json!({"type": "A10"})).unwrap(), &a10g(4)));
    assert!(!admits(&on(json!({"type": "A10G", "perNode": 4})).unwrap(), &a10g(8)));
    assert_rejected(on(json!({"type": "Z9", "perNode": 1})), Reason::InvalidSpec, "set gpu.memory");
}

#[test]
fn a_node_to_come_is_selected_by_what_its_autoscaler_knows() {
    let described = |fields| plan(LLAMA_70B, &spec(fields), &[]).unwrap();
    let large = described(json!({"gpu": {"type": "A100-80GB", "perNode": 8}}));
    assert!(!json!(large.node_selector_terms).to_string().contains("nvidia.com"));
    for (node, expected) in [
        (on_karpenter(8, "a100", 81920), true),
        (on_aws("eks.amazonaws.com", 8, "a100", 81920), true),
        (on_gke(8, "nvidia-a100-80gb", &[]), true),
        (on_karpenter(8, "a100", 40960), false),
        (on_karpenter(4, "a100", 81920), false),
        (on_gke(8, "nvidia-tesla-a100", &[]), false),
        (on_gke(8, "nvidia-a100-80gb", &[("gpu-sharing-strategy", "time-sharing")]), false),
        (bare_node("unknown", 8, json!({})), false),
    ] {
        assert_eq!(admits(&large, &node), expected, "{node}");
    }
    assert!(admits(&described(json!({"gpu": {"type": "NVIDIA-A100-SXM4-80GB"}})), &a100(8)));

    let by_group = described(json!({"gpu": {"type": "A100-80GB"}, "nodeSelector": {"agentpool": "gpu"}}));
    assert!(admits(&by_group, &bare_node("unknown", 8, json!({}))) && !admits(&by_group, &a10g(8)));
}

#[test]
fn an_autoscaler_can_add_to_a_pool_that_exists() {
    let fresh = on_karpenter(1, "a10g", 24576);
    let discovered = labelled(fresh.clone(), &[("product", "NVIDIA-A10G"), ("memory", "23028")]);
    let sliced = labelled(named("sliced", discovered.clone()), &[("replicas", "4")]);
    let plan = plan(LLAMA_8B, &spec(json!({})), &[discovered, sliced.clone()]).unwrap();
    assert!(admits(&plan, &fresh) && !admits(&plan, &sliced) && !admits(&plan, &on_karpenter(1, "l4", 22888)));
}

#[test]
fn dra_devices_are_counted_by_node_and_newest_generation() {
    let with_slices = |slices: &[(i64, u32, &str)]| {
        let mut fleet = fleet(&[bare_node("n", 0, json!({}))]);
        for (index, (generation, count, version)) in slices.iter().enumerate() {
            let attributes =
                json!({"productName": {"string": "NVIDIA Z9"}, "cudaComputeCapability": {"version": version}});
            let device = |number| json!({"name": format!("gpu-{index}-{number}"), "attributes": attributes, "capacity": {"memory": {"value": "80Gi"}}});
            let (pool, devices) =
                (json!({"name": "n", "generation": generation}), Vec::from_iter((0..*count).map(device)));
            let slice = json!({"metadata": {}, "spec": {"driver": dra::DRIVER, "nodeName": "n", "pool": pool, "devices": devices}});
            fleet.set_slice(&index.to_string(), dra::read_slice(&serde_json::from_value(slice).unwrap()));
        }
        plan_input(&spec(json!({}))).plan(&source(LLAMA_70B), &fleet)
    };
    assert_eq!(placed(with_slices(&[(1, 1, "9.0.0"), (1, 1, "9.0.0")])), "2 x NVIDIA-Z9");
    assert_rejected(with_slices(&[(1, 8, "9.0.0"), (2, 1, "9.0.0")]), Reason::InsufficientGpuMemory, "on 1 GPU");
    assert_rejected(with_slices(&[(1, 8, "7.5.0")]), Reason::NoEligibleNodes, "NVIDIA-Z9 is sm_75");
}
