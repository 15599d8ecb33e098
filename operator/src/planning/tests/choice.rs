//! Which pool a model goes to.

use proptest::prelude::*;

use super::*;

#[test]
fn gpus_of_different_nodes_are_never_added_up() {
    let twin = named("twin", a10g(4));
    let nodes = [a10g(4), twin, gpu_node(2, "NVIDIA-L4", 23034)];
    assert_rejected(plan(LLAMA_70B, &spec(json!({})), &nodes), Reason::InsufficientGpuMemory, "8 × NVIDIA-A10G");
}

#[test]
fn the_pool_that_ties_up_the_least_memory_wins() {
    let nodes = [a10g(4), a10g(8), a100(8)];
    assert_eq!(placed(plan(LLAMA_70B, &spec(json!({})), &nodes)), "2 x NVIDIA-A100-SXM4-80GB");
    assert_eq!(placed(plan(LLAMA_8B, &spec(json!({})), &nodes)), "1 x NVIDIA-A10G");
}

#[test]
fn a_pool_with_free_gpus_goes_before_a_smaller_one_that_others_hold() {
    let choose = |replicas: u32, holder: &str, small: u32, large: u32| {
        let pods = [pod("a", holder, "2xNVIDIA-A10G", small), pod("b", holder, "2xNVIDIA-A100-SXM4-80GB", large)];
        let fleet = running(fleet(&[a10g(2), a100(2)]), &pods);
        placed(plan_input(&spec(json!({"replicas": replicas}))).plan(&source(LLAMA_8B), &fleet))
    };
    assert_eq!(choose(1, "other", 1, 0), "1 x NVIDIA-A10G");
    assert_eq!(choose(2, "other", 1, 0), "1 x NVIDIA-A100-SXM4-80GB");
    assert_eq!(choose(1, "other", 2, 0), "1 x NVIDIA-A100-SXM4-80GB");
    assert_eq!(choose(1, "other", 2, 2), "1 x NVIDIA-A10G");
    assert_eq!(choose(1, "llama", 2, 0), "1 x NVIDIA-A10G");
}

#[test]
fn a_pod_holds_what_the_scheduler_counts_until_it_has_ended() {
    let free = |init: Value, phase: &str| {
        let mut holder = json!(pod("a", "other", "8xNVIDIA-A10G", 2));
        (holder["spec"]["initContainers"], holder["status"]["phase"]) = (init, phase.into());
        let fleet = running(fleet(&[a10g(8)]), &[serde_json::from_value(holder).unwrap()]);
        fleet.free(fleet.device_sets().next().unwrap().1, |_| false)
    };
    let init = |gpus: &str, policy: Option<&str>| json!({"name": "i", "restartPolicy": policy, "resources": {"limits": {"nvidia.com/gpu": gpus}}});
    assert_eq!(free(json!([init("1", None)]), "Running"), 6);
    assert_eq!(free(json!([init("1", Some("Always"))]), "Running"), 5);
    assert_eq!(free(json!([init("1", Some("Always")), init("4", None)]), "Running"), 3);
    assert_eq!(free(json!([]), "Succeeded"), 8);
}

#[test]
fn a_rejection_names_the_nodes_that_were_left_out() {
    let rejection = |nodes: &[Value]| plan(LLAMA_70B, &spec(json!({})), nodes);
    assert_rejected(rejection(&[]), Reason::NoEligibleNodes, "device: cpu");
    assert_rejected(rejection(&[a10g(4), cordoned(a10g(8))]), Reason::InsufficientGpuMemory, "are cordoned");
    assert_rejected(rejection(&[a10g(0)]), Reason::NoEligibleNodes, "no allocatable");
    let bare = bare_node("bare", 8, json!({}));
    assert_rejected(rejection(&[bare]), Reason::NoEligibleNodes, "lack the label nvidia.com/gpu.product");
}

#[test]
fn a_request_that_no_hardware_could_meet_is_an_invalid_spec() {
    let too_long = spec(json!({"maxContextTokens": 1_000_000}));
    assert_rejected(plan(LLAMA_70B, &too_long, &[]), Reason::InvalidSpec, "maxContextTokens");
}

fn any_node() -> impl Strategy<Value = Value> {
    let products = prop::sample::select(vec!["NVIDIA-A10G", "NVIDIA-H100", "Tesla-T4", "X"]);
    let mib = prop::sample::select(vec![0, 1, 23028, 81559, u32::MAX.into(), u64::MAX]);
    let sharing = prop::sample::select(vec!["none", "none", "time-slicing", "mps"]);
    (0..9u32, products, mib, sharing, any::<[bool; 2]>()).prop_map(
        |(count, product, mib, sharing, [is_cordoned, on_aws])| {
            let mut node = labelled(gpu_node(count, product, mib), &[("sharing-strategy", sharing)]);
            if on_aws {
                node["metadata"]["labels"]["karpenter.k8s.aws/instance-gpu-name"] = product.into();
            }
            if is_cordoned { cordoned(node) } else { node }
        },
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_plan_holds_where_it_was_made_whatever_the_nodes_are_called(nodes in prop::collection::vec(any_node(), 0..10)) {
        let spec = spec(json!({}));
        let renamed = |name: fn(usize) -> usize| -> Vec<Value> {
            nodes.iter().enumerate().map(|(index, node)| named(&name(index).to_string(), node.clone())).collect()
        };
        let (forwards, backwards) = (renamed(|index| index), renamed(|index| 9 - index));
        let verdict = plan(LLAMA_70B, &spec, &forwards);
        prop_assert_eq!(&verdict, &plan(LLAMA_70B, &spec, &backwards));
        if let Ok(plan) = verdict {
            prop_assert!(plan_input(&spec).can_keep(&plan, &fleet(&forwards), &[]));
            // Wherever the scheduler may put the pod, the model fits.
            for manifest in forwards.iter().filter(|node| admits(&plan, node) && node["spec"].is_null()) {
                if node(manifest).allocatable["nvidia.com/gpu"] >= plan.shards.into() {
                    let there = self::plan(LLAMA_70B, &spec, std::slice::from_ref(manifest)).unwrap();
                    prop_assert!(there.shards <= plan.shards && there.ranks[0].budget_bytes >= plan.ranks[0].budget_bytes);
                }
            }
        }
    }
}
