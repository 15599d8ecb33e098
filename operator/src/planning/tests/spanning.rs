//! Models that no one node holds.

use k8s_openapi::api::core::v1::ResourceQuota;

use super::*;
use crate::claim::Access;

fn shape(fields: Value, nodes: &[Value]) -> (u32, u32) {
    let plan = plan(LLAMA_70B, &spec(fields), nodes).unwrap();
    assert_eq!(plan.ranks.len() as u32, plan.pods_per_replica() * plan.shards);
    (plan.pods_per_replica(), plan.shards)
}

fn with_more(mut nodes: Vec<Value>, more: Value) -> Vec<Value> {
    nodes.push(more);
    nodes
}

#[test]
fn a_model_spans_the_fewest_nodes_and_only_if_it_may_and_must() {
    assert_rejected(plan(LLAMA_70B, &spec(json!({})), &small_nodes(4)), Reason::InsufficientGpuMemory, "maxNodes 2");
    assert_eq!(shape(json!({"maxNodes": 4}), &small_nodes(4)), (2, 4));
    assert_eq!(shape(json!({"maxNodes": 4}), &with_more(small_nodes(4), a100(8))), (1, 2));
    assert_eq!(plan(LLAMA_8B, &spec(json!({"maxNodes": 4})), &small_nodes(4)).unwrap().nodes, None);
}

#[test]
fn a_pool_must_have_the_nodes_and_more_small_ones_do_for_too_few_large_ones() {
    let rejected = plan(LLAMA_70B, &spec(json!({"maxNodes": 2})), &small_nodes(1));
    assert_rejected(rejected, Reason::InsufficientGpuMemory, "needs 2 such nodes, and there are 1.");
    let pairs = (0..4).map(|index| named(&format!("pair{index}"), a10g(2))).collect();
    assert_eq!(shape(json!({"maxNodes": 8}), &with_more(pairs, a10g(4))), (4, 2));
}

#[test]
fn nodes_may_be_yet_to_come_and_the_plan_stays_while_they_do() {
    let fields = json!({"maxNodes": 2, "gpu": {"type": "A10G", "perNode": 4}});
    assert_eq!([0, 1].map(|count| shape(fields.clone(), &small_nodes(count))), [(2, 4); 2]);
    let spec = spec(fields);
    let planned = plan(LLAMA_70B, &spec, &small_nodes(1)).unwrap();
    let waiting = crate::groups::replicas(&[group_set("g")], &model_pods(&[member("g", 0, "n0"), member("g", 1, "")]));
    let (input, fleet) = (plan_input(&spec), fleet(&small_nodes(1)));
    assert!(input.can_keep(&planned, &fleet, &[&waiting[0]]));
    assert_eq!(input.shortage(&planned, &fleet, &waiting).unwrap().reason, Reason::WaitingForNode);

    // The nodes that there are go before a larger one that may never come.
    assert_eq!(shape(json!({"maxNodes": 2, "gpu": {"type": "A10G"}}), &small_nodes(2)), (2, 4));
}

#[test]
fn a_groups_nodes_share_the_topology_key_and_have_its_resources() {
    let fields = json!({"maxNodes": 2, "group": {"topologyKey": "rack", "resources": {"rdma/ib": "1"}}});
    let nodes = |racks: [Option<&str>; 2], devices: &str| {
        let mut nodes = small_nodes(2);
        for (node, rack) in nodes.iter_mut().zip(racks) {
            rack.into_iter().for_each(|rack| node["metadata"]["labels"]["rack"] = rack.into());
            node["status"]["allocatable"]["rdma/ib"] = devices.into();
        }
        nodes
    };
    assert_eq!(shape(fields.clone(), &nodes([Some("a"); 2], "1")), (2, 4));
    for nodes in [nodes([Some("a"), Some("b")], "1"), nodes([None; 2], "1"), nodes([Some("a"); 2], "0")] {
        let rejected = plan(LLAMA_70B, &spec(fields.clone()), &nodes);
        assert_rejected(rejected, Reason::InsufficientGpuMemory, "with 1 of rdma/ib and the same rack");
    }
}

#[test]
fn each_group_is_pointed_to_a_domain_that_holds_all_of_it() {
    let (spec, mut nodes) = (spec(json!({"maxNodes": 2, "group": {"topologyKey": "rack"}})), small_nodes(6));
    for (node, rack) in nodes.iter_mut().zip(["a", "b", "b", "b", "c", "c"]) {
        node["metadata"]["labels"]["rack"] = rack.into();
    }
    let planned = plan(LLAMA_70B, &spec, &nodes).unwrap();
    let mut room = fleet(&nodes).room(&planned, &plan_input(&spec).placement(), |_| false);
    assert_eq!(room.replicas(), 2);
    assert_eq!([room.take(), room.take(), room.take()], [Some("c".to_owned()), Some("b".to_owned()), None]);
}

#[test]
fn neither_shared_gpus_nor_a_claim_for_one_node_make_a_group() {
    let spec = spec(json!({"maxNodes": 16}));
    let sliced =
        Vec::from_iter(small_nodes(16).into_iter().map(|node| labelled(node, &[("sharing-strategy", "time-slicing")])));
    assert_rejected(plan(LLAMA_70B, &spec, &sliced), Reason::InsufficientGpuMemory, "can use only one");
    let claim = Claim { name: "models".to_owned(), access: Access::OneNode, nodes: None, capacity: None };
    let planned =
        PlanInput { claim: Some(&claim), ..plan_input(&spec) }.plan(&source(LLAMA_70B), &fleet(&small_nodes(2)));
    assert_rejected(planned, Reason::InsufficientGpuMemory, "maxNodes has no effect");
}

#[test]
fn a_quota_must_admit_the_whole_group() {
    let mut fleet = fleet(&small_nodes(2));
    let quota = json!({"metadata": {"name": "gpus"}, "spec": {"hard": {"requests.nvidia.com/gpu": "6"}}});
    fleet.set_quota("ml/gpus", Some(serde_json::from_value::<ResourceQuota>(quota).unwrap().into()));
    let planned = plan_input(&spec(json!({"maxNodes": 2}))).plan(&source(LLAMA_70B), &fleet).unwrap();
    assert!(planned.summary.ends_with("and a group takes 8."), "{}", planned.summary);
}

#[test]
fn on_the_cpu_a_model_spans_nodes_for_want_of_memory() {
    let on_cpu = |config, max_nodes: u32, nodes| {
        plan(config, &spec(json!({"device": "cpu", "maxNodes": max_nodes})), &small_nodes(nodes))
    };
    // Each node has 64 GiB, and the weights take 128.5.
    assert_eq!(on_cpu(LLAMA_70B, 8, 8).unwrap().nodes, Some(3));
    assert_eq!(on_cpu(LLAMA_8B, 8, 8).unwrap().nodes, None);
    assert_rejected(on_cpu(LLAMA_70B, 2, 8), Reason::InsufficientHostMemory, "Nor does a group fit");
    assert_rejected(on_cpu(LLAMA_70B, 3, 2), Reason::InsufficientHostMemory, "needs 3 such nodes, and there are 2");
}
