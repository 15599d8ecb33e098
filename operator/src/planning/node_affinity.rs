//! The node affinity that keeps pods on their pool, written so that an autoscaler can satisfy it.
//!
//! A node must match any one term. An autoscaler skips a term that requires a label which it does not know, but not a
//! term that only excludes such a label. Karpenter and GKE Autopilot refuse the whole pod for one key that they do not
//! allow, so the terms name only the labels of the cluster's own platforms.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm};
use shardwright_crds::{Gpu as WantedGpu, InferenceModelSpec};

use super::pools::{Member, Pool, type_name};
use crate::fleet::{
    COUNT, Fleet, GpuKind, PRODUCT, Platform, SHARING, SHARING_STRATEGIES, Sharing, cloud, instance_types,
    required_nodes, requirement, term,
};

type Requirements = Vec<NodeSelectorRequirement>;

pub fn terms(pool: &Pool, spec: &InferenceModelSpec, fleet: &Fleet) -> Vec<NodeSelectorTerm> {
    let per_node = spec.gpu.as_ref().and_then(|gpu| gpu.per_node);
    let mut alternatives = match &spec.gpu {
        // A claim selects its own devices.
        _ if pool.request.device_selector.is_some() => Vec::new(),
        Some(wanted) if pool.members.is_empty() => {
            [for_existing_nodes(&pool.outgrown, per_node, fleet), for_future_nodes(pool, wanted, spec, fleet)].concat()
        }
        _ => for_existing_nodes(&pool.members, per_node, fleet),
    };
    if fleet.platforms().contains(&Platform::Gke) {
        alternatives.iter_mut().for_each(|requirements| drop_needless_exclusions(requirements, fleet));
    }
    let mut seen = BTreeSet::new();
    alternatives.into_iter().filter(|each| seen.insert(format!("{each:?}"))).map(term).collect()
}

/// Selects the pool's nodes by GPU feature discovery's labels, and nodes yet to be added by their cloud's labels.
fn for_existing_nodes(members: &[Member], per_node: Option<u32>, fleet: &Fleet) -> Vec<Requirements> {
    let Some((first, devices)) = members.first() else { return Vec::new() };
    let kind = &devices.kind;
    let mut discovered: Requirements =
        kind.labels.iter().map(|(key, value)| requirement::equal(key, value.as_deref())).collect();
    if !discovered.is_empty() && members.iter().all(|(node, _)| node.label(COUNT).is_some()) {
        discovered.extend(count(per_node).filter(|count| first.meets(std::slice::from_ref(count))));
    }
    let by_cloud = members.iter().filter_map(|(node, _)| cloud::selector_for(node, per_node.is_some()));
    let by_cloud = by_cloud.chain(by_instance_type(members, kind, per_node, fleet));
    let distinct: BTreeMap<String, Requirements> = by_cloud.map(|each| (format!("{each:?}"), each)).collect();
    let guarded = distinct.into_values().map(|selector| {
        let is_unlike = |other: &GpuKind| other.sharing != kind.sharing || other.memory < kind.memory;
        let mut unlike = labels_of_unlike_nodes(&selector, &kind.labels, is_unlike, fleet);
        if kind.sharing == Sharing::Exclusive {
            unlike.entry(SHARING).or_default().extend(SHARING_STRATEGIES);
        }
        [excluding(unlike), selector].concat()
    });
    Some(discovered).filter(|term| !term.is_empty()).into_iter().chain(guarded).collect()
}

/// For the members that have no other label of their cloud: their instance types, and the others with the same GPU.
fn by_instance_type(members: &[Member], kind: &GpuKind, per_node: Option<u32>, fleet: &Fleet) -> Option<Requirements> {
    let unnamed = members.iter().filter(|(node, _)| cloud::selector_for(node, false).is_none());
    let own: BTreeMap<&str, _> =
        unnamed.filter_map(|(node, _)| node.label(instance_types::LABEL).zip(instance_types::of(node))).collect();
    let mut names: BTreeSet<&str> = own.keys().copied().collect();
    if kind.sharing == Sharing::Exclusive {
        let alike = instance_types::all().iter().filter(|other| {
            let is_alike = own.values().any(|own| (own.cloud, own.gpu) == (other.cloud, other.gpu));
            is_alike && per_node.is_none_or(|count| count == other.count)
        });
        let shared = shared_instance_types(fleet);
        names.extend(alike.map(|other| other.name).filter(|name| !shared.contains(name)));
    } else if !kind.labels.is_empty() {
        // How a new node of this type would be shared is not known.
        return None;
    }
    (!names.is_empty()).then(|| vec![requirement::new(instance_types::LABEL, "In", &Vec::from_iter(names))])
}

/// The instance types of nodes whose GPUs are shared with no label to say so.
fn shared_instance_types(fleet: &Fleet) -> BTreeSet<&'static str> {
    let shared =
        fleet.device_sets().filter(|(_, at)| at.kind.sharing != Sharing::Exclusive && at.kind.labels.is_empty());
    shared.filter_map(|(node, _)| Some(instance_types::of(node)?.name)).collect()
}

/// Cloud labels name the GPU but not how it is shared. These labels mark the selected nodes that share it differently.
fn labels_of_unlike_nodes<'a>(
    selector: &Requirements,
    own: &[(String, Option<String>)],
    is_unlike: impl Fn(&GpuKind) -> bool,
    fleet: &'a Fleet,
) -> BTreeMap<&'a str, BTreeSet<&'a str>> {
    let mut unlike = BTreeMap::<&str, BTreeSet<&str>>::new();
    for (_, devices) in fleet.device_sets().filter(|(node, devices)| is_unlike(&devices.kind) && node.meets(selector)) {
        for (key, value) in devices.kind.labels.iter().filter(|label| !own.contains(label)) {
            value.iter().for_each(|value| _ = unlike.entry(key).or_default().insert(value));
        }
    }
    unlike
}

fn excluding(labels: BTreeMap<&str, BTreeSet<&str>>) -> Requirements {
    labels.into_iter().map(|(key, values)| requirement::new(key, "NotIn", &Vec::from_iter(values))).collect()
}

/// While no such node exists, only what an autoscaler knows beforehand can select one.
fn for_future_nodes(pool: &Pool, wanted: &WantedGpu, spec: &InferenceModelSpec, fleet: &Fleet) -> Vec<Requirements> {
    let (platforms, product) = (fleet.platforms(), &pool.node.gpu.product);
    let is_autopilot = platforms.contains(&Platform::GkeAutopilot);
    let mut alternatives = match pool.sharing {
        Sharing::Exclusive => cloud::selectors(product, wanted.per_node, &platforms),
        _ => Vec::new(),
    };
    for selector in &mut alternatives {
        let mut shared = labels_of_unlike_nodes(selector, &[], |other| other.sharing != pool.sharing, fleet);
        // The other labels may be the same on a node that is not shared.
        shared.retain(|key, _| *key == SHARING);
        selector.extend(excluding(shared));
    }
    // A name that is not a short one is taken for a product label, which a node group can declare.
    let is_declared = *product == type_name(wanted) && pool.outgrown.is_empty() && !is_autopilot;
    if is_declared || alternatives.is_empty() {
        alternatives
            .push([requirement::equal(PRODUCT, Some(product))].into_iter().chain(count(wanted.per_node)).collect());
    }
    // The user's own selector may name a node group of which nothing else is known.
    if (!spec.pod.node_selector.is_empty() || required_nodes(spec).is_some()) && !is_autopilot {
        let known = fleet.nodes().filter(|node| instance_types::of(node).is_some());
        let known: BTreeSet<&str> = known.filter_map(|node| node.label(instance_types::LABEL)).collect();
        let mut unknown = [cloud::unnamed(&platforms), vec![requirement::equal(PRODUCT, None)]].concat();
        if !known.is_empty() {
            unknown.push(requirement::new(instance_types::LABEL, "NotIn", &Vec::from_iter(known)));
        }
        alternatives.push(unknown);
    }
    alternatives
}

/// GKE allows only some keys, and Autopilot fewer. There, a label is excluded only if some node has it.
fn drop_needless_exclusions(requirements: &mut Requirements, fleet: &Fleet) {
    let is_autopilot = fleet.platforms().contains(&Platform::GkeAutopilot);
    requirements.retain(|each| {
        let is_allowed = each.key.starts_with(cloud::GKE_DOMAIN) && !is_autopilot;
        let only_excludes = matches!(each.operator.as_str(), "NotIn" | "DoesNotExist");
        is_allowed || !only_excludes || fleet.nodes().any(|node| node.label(&each.key).is_some())
    });
}

fn count(per_node: Option<u32>) -> Option<NodeSelectorRequirement> {
    per_node.map(|count| requirement::equal(COUNT, Some(&count.to_string())))
}
