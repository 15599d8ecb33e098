//! Sorts nodes into pools of like GPUs, by the labels of NVIDIA's GPU feature discovery.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::NodeSelectorRequirement;
use shardwright_crds::{Gpu as WantedGpu, InferenceModelSpec};
use shardwright_planner::{Gpu, GpuNode, Hardware};

use super::{Reason, Unplanned};
use crate::nodes::{GPU_RESOURCE, Node, Nodes};

const PRODUCT: &str = "nvidia.com/gpu.product";
const MEMORY_MIB: &str = "nvidia.com/gpu.memory";
const COUNT: &str = "nvidia.com/gpu.count";
const REPLICAS: &str = "nvidia.com/gpu.replicas";
const SHARING: &str = "nvidia.com/gpu.sharing-strategy";
const COMPUTE_MAJOR: &str = "nvidia.com/gpu.compute.major";
const COMPUTE_MINOR: &str = "nvidia.com/gpu.compute.minor";

/// Nodes that agree in these labels give a pod the same GPUs.
const KIND_LABELS: [&str; 4] = [PRODUCT, MEMORY_MIB, SHARING, REPLICAS];
const SHARING_STRATEGIES: [&str; 2] = ["time-slicing", "mps"];

#[derive(Clone, Debug)]
pub struct Pool {
    /// Selects the pool's nodes and no others.
    pub requirements: Vec<NodeSelectorRequirement>,
    /// The node that has the most GPUs. The GPU request keeps pods off those with too few.
    pub node: GpuNode,
    pub is_shared: bool,
}

/// The GPUs that one model may use.
pub struct Survey {
    /// In an order that does not depend on the nodes' names.
    pub pools: Vec<Pool>,
    /// What is wrong with the other GPU nodes, in words that follow "nodes that".
    pub left_out: BTreeSet<String>,
}

impl Survey {
    pub fn new(spec: &InferenceModelSpec, nodes: &Nodes) -> Result<Self, Unplanned> {
        let mut by_kind = BTreeMap::<_, Pool>::new();
        let mut left_out = BTreeSet::new();
        for node in nodes.values().filter(|node| node.allocatable_gpus > 0 || node.label(PRODUCT).is_some()) {
            match Pool::of(node, spec) {
                Ok(pool) => {
                    let largest = by_kind.entry(KIND_LABELS.map(|key| node.label(key))).or_insert_with(|| pool.clone());
                    largest.node.count = largest.node.count.max(pool.node.count);
                }
                Err(objection) => _ = left_out.insert(objection),
            }
        }
        let mut pools: Vec<Pool> = by_kind.into_values().collect();
        if pools.is_empty()
            && let Some(wanted @ WantedGpu { per_node: Some(count), .. }) = &spec.gpu
        {
            pools.push(Pool::to_come(wanted, *count)?);
        }
        Ok(Self { pools, left_out })
    }
}

impl Pool {
    pub fn hardware(&self) -> Hardware {
        Hardware::Gpus(self.node.clone())
    }

    /// The pool that `node` alone would make, or the objection to it.
    fn of(node: &Node, spec: &InferenceModelSpec) -> Result<Self, String> {
        if let Some(objection) = node.objection(spec) {
            return Err(objection);
        }
        let product = node.label(PRODUCT).ok_or_else(|| format!("lack the label {PRODUCT}"))?;
        let wanted = spec.gpu.as_ref();
        let per_node = wanted.and_then(|wanted| wanted.per_node);
        if wanted.is_some_and(|wanted| !is_of_type(product, &wanted.r#type)) {
            return Err("do not match gpu.type".to_owned());
        }
        if per_node.is_some_and(|count| count != number(node, COUNT).unwrap_or(node.allocatable_gpus)) {
            return Err("do not match gpu.perNode".to_owned());
        }
        if node.allocatable_gpus == 0 {
            return Err(format!("have no allocatable {GPU_RESOURCE}"));
        }
        let gpu = gpu_of(node, product, wanted.and_then(memory_mib))
            .ok_or_else(|| format!("have {product} but no label {MEMORY_MIB} (set gpu.memory)"))?;

        let pinned = KIND_LABELS.into_iter().chain(per_node.map(|_| COUNT));
        let as_labelled = |key| match node.label(key) {
            Some(value) => requirement(key, "In", &[value]),
            None => requirement(key, "DoesNotExist", &[]),
        };
        Ok(Self {
            requirements: pinned.map(as_labelled).collect(),
            node: GpuNode { gpu, count: usable_gpus(node) },
            is_shared: is_shared(node),
        })
    }

    /// The pool that the spec describes, while it has no node.
    fn to_come(wanted: &WantedGpu, count: u32) -> Result<Self, Unplanned> {
        let name = &wanted.r#type;
        let gpu = memory_mib(wanted).map(|mib| Gpu::labelled(name, mib)).or_else(|| Gpu::known(name));
        let gpu = gpu.ok_or_else(|| {
            let known = Gpu::known_names().collect::<Vec<_>>().join(", ");
            Reason::InvalidSpec
                .because(format!("gpu.type {name} is on no node and is none of {known}; set gpu.memory."))
        })?;
        let requirements = vec![
            requirement(PRODUCT, "In", &[&gpu.product]),
            requirement(COUNT, "In", &[&count.to_string()]),
            requirement(SHARING, "NotIn", &SHARING_STRATEGIES),
        ];
        let is_shared = is_mig_slice(name);
        Ok(Self { requirements, node: GpuNode { gpu, count: if is_shared { 1 } else { count } }, is_shared })
    }
}

/// The GPUs that one pod can use together. Two turns at a shared GPU may be the same GPU, and CUDA gives a
/// process only one MIG slice.
pub fn usable_gpus(node: &Node) -> u32 {
    if is_shared(node) { node.allocatable_gpus.min(1) } else { node.allocatable_gpus }
}

/// Each version of the device plugin shows sharing in only some of these ways.
fn is_shared(node: &Node) -> bool {
    node.label(SHARING).is_some_and(|strategy| SHARING_STRATEGIES.contains(&strategy))
        || number(node, REPLICAS).is_some_and(|replicas| replicas > 1)
        || number(node, COUNT).is_some_and(|count| count < node.allocatable_gpus)
        || node.label(PRODUCT).is_some_and(|product| product.ends_with("-SHARED") || is_mig_slice(product))
}

fn is_mig_slice(product: &str) -> bool {
    product.contains("-MIG-")
}

/// What the node says of itself comes first, then the spec, then the planner's table.
fn gpu_of(node: &Node, product: &str, stated_mib: Option<u64>) -> Option<Gpu> {
    let mib = number(node, MEMORY_MIB).filter(|mib| *mib > 0).map(u64::from).or(stated_mib);
    let mut gpu = mib.map(|mib| Gpu::labelled(product, mib)).or_else(|| Gpu::known(product))?;
    gpu.product = product.to_owned();
    if let Some(major) = number(node, COMPUTE_MAJOR) {
        gpu.compute = Some(major.saturating_mul(10).saturating_add(number(node, COMPUTE_MINOR).unwrap_or(0)));
    }
    // MPS holds each client to an equal part of the memory, while the label gives the whole.
    if node.label(SHARING) == Some("mps") {
        gpu.memory.0 /= u64::from(number(node, REPLICAS).unwrap_or(1).max(1));
    }
    Some(gpu)
}

/// `A100-80GB` names `NVIDIA-A100-SXM4-80GB`, but not a slice of one; `A10` does not name `NVIDIA-A10G`.
fn is_of_type(product: &str, name: &str) -> bool {
    let has_word = |word: &str| product.split('-').any(|own| own.eq_ignore_ascii_case(word));
    let has_words = name.split('-').all(has_word) && is_mig_slice(product) == is_mig_slice(name);
    has_words || Gpu::known(name).is_some_and(|gpu| gpu.product == product)
}

fn memory_mib(wanted: &WantedGpu) -> Option<u64> {
    let memory = wanted.memory.as_deref()?;
    let in_unit = |unit, mib: u64| memory.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(mib);
    in_unit("Mi", 1).or_else(|| in_unit("Gi", 1024))
}

fn number(node: &Node, label: &str) -> Option<u32> {
    node.label(label)?.parse().ok()
}

fn requirement(key: &str, operator: &str, values: &[&str]) -> NodeSelectorRequirement {
    let values = (!values.is_empty()).then(|| values.iter().map(|&value| value.to_owned()).collect());
    NodeSelectorRequirement { key: key.to_owned(), operator: operator.to_owned(), values }
}
