//! The node affinity that keeps pods on their pool, written so that an autoscaler can satisfy it.
//!
//! A node must match any one term. An autoscaler skips a term that requires a label which it does not know, but not a
//! term that only excludes such a label.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm};
use shardwright_crds::{Gpu as WantedGpu, InferenceModelSpec};

use super::pools::Pool;
use crate::fleet::{
    COUNT, Fleet, GpuKind, PRODUCT, SHARING, SHARING_STRATEGIES, Sharing, cloud, required_nodes, requirement, term,
};

type Requirements = Vec<NodeSelectorRequirement>;

pub fn terms(pool: &Pool, spec: &InferenceModelSpec, fleet: &Fleet) -> Vec<NodeSelectorTerm> {
    let alternatives = match (pool.members.first(), &spec.gpu) {
        // A claim selects its own devices.
        _ if pool.request.device_selector.is_some() => Vec::new(),
        (Some((_, devices)), wanted) => {
            for_existing_nodes(pool, &devices.kind, wanted.as_ref().and_then(|gpu| gpu.per_node), fleet)
        }
        (None, Some(wanted)) => for_future_nodes(pool, wanted, spec),
        (None, None) => Vec::new(),
    };
    alternatives.into_iter().map(term).collect()
}

/// Selects the pool's nodes by GPU feature discovery's labels, and nodes yet to be added by their cloud's labels.
fn for_existing_nodes(pool: &Pool, kind: &GpuKind, per_node: Option<u32>, fleet: &Fleet) -> Vec<Requirements> {
    let mut discovered: Requirements =
        kind.labels.iter().map(|(key, value)| requirement::equal(key, value.as_deref())).collect();
    if !discovered.is_empty() && pool.members.iter().all(|(node, _)| node.label(COUNT).is_some()) {
        discovered.extend(count(per_node).filter(|count| pool.members[0].0.meets(std::slice::from_ref(count))));
    }
    let by_cloud = pool.members.iter().filter_map(|(node, _)| cloud::selector_for(node, per_node.is_some()));
    let distinct: BTreeMap<String, Requirements> = by_cloud.map(|each| (format!("{each:?}"), each)).collect();
    let guarded =
        distinct.into_values().map(|selector| [exclude_other_sharing(&selector, kind, fleet), selector].concat());
    Some(discovered).filter(|term| !term.is_empty()).into_iter().chain(guarded).collect()
}

/// Cloud labels name the GPU but not how it is shared. These requirements exclude nodes that share it differently.
fn exclude_other_sharing(selector: &Requirements, kind: &GpuKind, fleet: &Fleet) -> Requirements {
    let mut unlike = BTreeMap::<&str, BTreeSet<&str>>::new();
    if kind.sharing == Sharing::Exclusive {
        unlike.insert(SHARING, SHARING_STRATEGIES.into());
    }
    let is_unlike = |other: &GpuKind| other.sharing != kind.sharing || other.memory < kind.memory;
    for (_, devices) in fleet.device_sets().filter(|(node, devices)| is_unlike(&devices.kind) && node.meets(selector)) {
        for (key, value) in devices.kind.labels.iter().filter(|label| !kind.labels.contains(label)) {
            value.iter().for_each(|value| _ = unlike.entry(key).or_default().insert(value));
        }
    }
    unlike.into_iter().map(|(key, values)| requirement::new(key, "NotIn", &Vec::from_iter(values))).collect()
}

/// While no such node exists, only what an autoscaler knows beforehand can select one.
fn for_future_nodes(pool: &Pool, wanted: &WantedGpu, spec: &InferenceModelSpec) -> Vec<Requirements> {
    let mut alternatives = match pool.sharing {
        Sharing::Exclusive => cloud::selectors(&wanted.r#type, wanted.per_node),
        _ => Vec::new(),
    };
    // Any other name is taken for a product label, which a node group can declare.
    if !cloud::sells(&wanted.r#type) {
        let product = requirement::equal(PRODUCT, Some(&pool.node.gpu.product));
        alternatives.push([product].into_iter().chain(count(wanted.per_node)).collect());
    }
    // The user's own selector may name a node group of which nothing else is known.
    if !spec.pod.node_selector.is_empty() || required_nodes(spec).is_some() {
        alternatives.push([cloud::unnamed(), vec![requirement::equal(PRODUCT, None)]].concat());
    }
    alternatives
}

fn count(per_node: Option<u32>) -> Option<NodeSelectorRequirement> {
    per_node.map(|count| requirement::equal(COUNT, Some(&count.to_string())))
}
