//! Instance types, processors, and the labels that each platform allows.

use std::collections::BTreeSet;

use super::*;

const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";

fn instance(name: &str, gpus: u32) -> Value {
    bare_node(name, gpus, json!({INSTANCE_TYPE: name}))
}

fn on(processor: &str, mut node: Value) -> Value {
    node["metadata"]["labels"]["kubernetes.io/arch"] = processor.into();
    node
}

fn asking(gpu_type: &str) -> InferenceModelSpec {
    spec(json!({"gpu": {"type": gpu_type}}))
}

fn keys(plan: &Plan) -> BTreeSet<&str> {
    let requirements = plan.node_selector_terms.iter().flat_map(|term| term.match_expressions.iter().flatten());
    requirements.map(|requirement| requirement.key.as_str()).collect()
}

#[test]
fn an_instance_type_alone_describes_a_node() {
    for (name, gpus, expected) in [
        ("p4d.24xlarge", 8, "4 x NVIDIA-A100-40GB"),
        ("p4de.24xlarge", 8, "2 x NVIDIA-A100-80GB"),
        ("Standard_ND96isr_H100_v5", 8, "2 x NVIDIA-H100"),
        ("standard_nc80adis_h100_v5", 2, "2 x NVIDIA-H100-NVL"),
        ("a4-highgpu-8g", 8, "1 x NVIDIA-B200"),
    ] {
        let plan = plan(LLAMA_70B, &spec(json!({})), &[instance(name, gpus)]).unwrap();
        assert!(admits(&plan, &instance(name, gpus)) && !admits(&plan, &instance("g5.48xlarge", 8)), "{name}");
        assert_eq!(placed(Ok(plan)), expected);
    }
    let refusal = |node| plan(LLAMA_70B, &spec(json!({})), &[node]);
    assert_rejected(refusal(instance("g4dn.metal", 8)), Reason::NoEligibleNodes, "T4 is sm_75");
    assert_rejected(refusal(instance("g5.xlarge", 8)), Reason::InsufficientGpuMemory, "shared or sliced");
    assert_rejected(refusal(instance("z9.large", 8)), Reason::NoEligibleNodes, "no known instance type");
}

#[test]
fn a_pool_may_grow_by_other_instance_types_with_its_gpu_unless_they_are_shared() {
    let plan = plan(LLAMA_8B, &spec(json!({})), &[instance("g5.xlarge", 1), instance("g5.2xlarge", 4)]).unwrap();
    assert!(admits(&plan, &instance("g5.12xlarge", 4)) && !admits(&plan, &instance("g5.2xlarge", 4)));
}

#[test]
fn a_node_to_come_is_selected_only_by_the_labels_of_the_clusters_platform() {
    let gke =
        ["accelerator", "gpu-partition-size", "gpu-sharing-strategy"].map(|key| format!("cloud.google.com/gke-{key}"));
    for (name, label, expected) in [
        ("n", "karpenter.k8s.aws/instance-family", vec!["karpenter.k8s.aws/instance-gpu-name", INSTANCE_TYPE]),
        ("n", "eks.amazonaws.com/instance-family", vec!["eks.amazonaws.com/instance-gpu-name", INSTANCE_TYPE]),
        ("n", "eks.amazonaws.com/nodegroup", vec![INSTANCE_TYPE]),
        ("n", "kubernetes.azure.com/cluster", vec![INSTANCE_TYPE]),
        ("gke-n", "cloud.google.com/gke-nodepool", gke.iter().map(String::as_str).collect()),
        ("gk3-n", "cloud.google.com/gke-nodepool", vec![&gke[0]]),
    ] {
        let plan = plan(LLAMA_70B, &asking("H100"), &[bare_node(name, 0, json!({label: "x"}))]).unwrap();
        assert_eq!(Vec::from_iter(keys(&plan)), expected, "{name} with {label}");
    }
}

#[test]
fn a_pod_for_autopilot_names_one_accelerator_in_its_node_selector_and_nothing_else() {
    let accelerator = "cloud.google.com/gke-accelerator";
    let spec = spec(json!({"gpu": {"type": "H100"}, "nodeSelector": {"cloud.google.com/gke-spot": "true"}}));
    let system = bare_node("gk3-system", 0, json!({"cloud.google.com/gke-nodepool": "a"}));
    let gpus = bare_node("gk3-gpus", 8, json!({accelerator: "nvidia-h100-80gb", "cloud.google.com/gke-spot": "true"}));
    for nodes in [vec![system.clone()], vec![system, gpus]] {
        let pod = json!(deployment(&spec, &plan(LLAMA_70B, &spec, &nodes).unwrap()))["spec"]["template"]["spec"].take();
        assert_eq!(pod["nodeSelector"][accelerator], "nvidia-h100-80gb");
        assert_eq!(
            pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"],
            json!([{"matchExpressions": [{"key": accelerator, "operator": "In", "values": ["nvidia-h100-80gb"]}]}])
        );
    }
}

#[test]
fn a_type_that_the_cloud_does_not_sell_selects_no_other_gpu() {
    let l4 = bare_node("n", 8, json!({"cloud.google.com/gke-accelerator": "nvidia-l4"}));
    let plan = plan(LLAMA_8B, &asking("L40S"), std::slice::from_ref(&l4)).unwrap();
    assert!(!plan.node_selector_terms.is_empty() && !admits(&plan, &l4));
}

#[test]
fn a_small_node_of_the_asked_type_does_not_rule_out_larger_ones() {
    let single = gpu_node(1, "NVIDIA-L40S", 46068);
    let beside = plan(LLAMA_70B, &asking("L40S"), std::slice::from_ref(&single)).unwrap();
    assert_eq!(beside.ranks, plan(LLAMA_70B, &asking("L40S"), &[]).unwrap().ranks);
    assert!(admits(&beside, &gpu_node(4, "NVIDIA-L40S", 46068)));
    assert!(admits(&beside, &bare_node("n", 4, json!({"karpenter.k8s.aws/instance-gpu-name": "l40s"}))));
    assert!(admits(
        &plan(LLAMA_70B, &asking("L40S"), &[instance("g6e.xlarge", 1)]).unwrap(),
        &instance("g6e.12xlarge", 4)
    ));

    let exactly_one = spec(json!({"gpu": {"type": "L40S", "perNode": 1}}));
    assert_rejected(plan(LLAMA_70B, &exactly_one, &[single]), Reason::InsufficientGpuMemory, "on 1 GPU");
    // Azure has no node with more than two.
    let a10 = [instance("Standard_NV36ads_A10_v5", 1)];
    assert_rejected(plan(LLAMA_70B, &asking("A10"), &a10), Reason::InsufficientGpuMemory, "each of 2 GPUs");
}

#[test]
fn each_h100_has_a_name_and_a_name_may_have_spaces() {
    let nodes = [
        gpu_node(2, "NVIDIA-H100-PCIe", 81559),
        gpu_node(2, "NVIDIA-H100-NVL", 95830),
        gpu_node(2, "NVIDIA-H100-80GB-HBM3", 81559),
        gpu_node(2, "NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition", 97887),
    ];
    for (name, node) in ["H100-PCIe", "H100 NVL", "H100-SXM", "RTX PRO 6000"].into_iter().zip(&nodes) {
        let plan = plan(LLAMA_70B, &asking(name), &nodes).unwrap();
        assert_eq!(Vec::from_iter(nodes.iter().filter(|node| admits(&plan, node))), [node], "{name}");
        assert_eq!(self::plan(LLAMA_70B, &asking(name), &[]).unwrap().ranks, plan.ranks, "{name}");
    }
    assert_eq!(placed(plan(LLAMA_70B, &asking("H100"), &nodes[1..2])), "2 x NVIDIA-H100-NVL");
}

#[test]
fn a_plain_a100_is_asked_about_unless_something_says_which() {
    let plain = asking("A100");
    assert_rejected(plan(LLAMA_70B, &plain, &[]), Reason::InvalidSpec, "A100-40GB or A100-80GB");
    assert_eq!(placed(plan(LLAMA_70B, &plain, &[cordoned(a100(8))])), "2 x NVIDIA-A100-80GB");
    assert_eq!(
        placed(plan(LLAMA_70B, &spec(json!({"gpu": {"type": "A100", "memory": "80Gi"}})), &[])),
        "2 x NVIDIA-A100-80GB"
    );

    let after = |current: &Plan| {
        PlanInput { current_plan: Some(current), ..plan_input(&plain) }.plan(&source(LLAMA_70B), &fleet(&[]))
    };
    assert_eq!(placed(after(&plan(LLAMA_70B, &plain, &[a100(8)]).unwrap())), "2 x NVIDIA-A100-80GB");
    let released = Plan { gpu_product: Some("A100".to_owned()), ..plan(LLAMA_70B, &asking("A100-40GB"), &[]).unwrap() };
    assert_eq!(placed(after(&released)), "4 x A100");
}

#[test]
fn an_image_is_planned_only_onto_processors_that_it_is_built_for() {
    let nodes = [on("arm64", gpu_node(4, "NVIDIA-GB200", 189471))];
    for fields in [
        json!({}),
        json!({"device": "cpu"}),
        json!({"gpu": {"type": "GB200"}}),
        json!({"runtimeImage": "mine:1"}),
        json!({"nodeSelector": {"kubernetes.io/arch": "arm64"}}),
    ] {
        let spec = spec(fields);
        assert_rejected(plan(LLAMA_8B, &spec, &nodes), Reason::NoEligibleNodes, "are arm64");
        let both = ["amd64", "arm64"].map(String::from);
        PlanInput { architectures: &both, ..plan_input(&spec) }.plan(&source(LLAMA_8B), &fleet(&nodes)).unwrap();
    }
    assert_rejected(plan(LLAMA_8B, &asking("GB200"), &[]), Reason::NoEligibleNodes, "are arm64");

    let pinned = spec(json!({"runtimeImage": "mine:1", "nodeSelector": {"kubernetes.io/arch": "arm64"}}));
    assert!(
        !json!(deployment(&pinned, &plan(LLAMA_8B, &pinned, &nodes).unwrap()))["spec"].to_string().contains("s390x")
    );
    // A cloud may have an empty node group of the other kind.
    plan(LLAMA_8B, &spec(json!({"device": "cpu"})), &[on("arm64", instance("g5g.metal", 0))]).unwrap();
}

#[test]
fn a_plan_of_an_earlier_release_stays_on_its_processor() {
    let spec = spec(json!({}));
    let stored = plan(LLAMA_8B, &spec, &[a10g(1)]).unwrap();
    assert!(plan_input(&spec).can_keep(&stored, &fleet(&[on("arm64", a10g(1))]), &[]));
}
