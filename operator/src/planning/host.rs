//! What a pod needs beside GPU memory, and whether its limits, its claim and a node can give that.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use shardwright_crds::{GpuRequest, InferenceModelSpec, Plan, Resources};
use shardwright_planner::Bytes;

use crate::fleet::Node;
use crate::quantity::{Amounts, amounts, rounded_up};
use crate::reason::{Cause, Reason};

const CPU: &str = "cpu";
const MEMORY: &str = "memory";
const DISK: &str = "ephemeral-storage";

/// Disk for the tokenizer, compiled kernels and logs.
const DISK_BESIDE_WEIGHTS: u64 = 256 << 20;
/// With `device: cpu`, a pod uses whatever cores are idle, and the user says how many it is sure of.
const LEAST_CPU: &str = "100m";

/// The figures of a plan that decide its pod's resources.
#[derive(Clone, Copy)]
pub struct Footprint<'a> {
    pub host_memory: Bytes,
    pub download: Bytes,
    pub gpu_request: Option<&'a GpuRequest>,
    pub shards: u32,
    pub pods_per_replica: u32,
}

impl<'a> From<&'a Plan> for Footprint<'a> {
    fn from(plan: &'a Plan) -> Self {
        Self {
            host_memory: Bytes(plan.host_memory_bytes),
            download: Bytes(plan.download_bytes),
            gpu_request: plan.gpu_request.as_ref(),
            shards: plan.shards,
            pods_per_replica: plan.pods_per_replica(),
        }
    }
}

impl Footprint<'_> {
    /// The user's requests and limits, and the planned ones for what the user leaves out.
    pub fn resources(&self, spec: &InferenceModelSpec) -> Resources {
        let Resources { mut requests, mut limits } = spec.pod.resources.clone().unwrap_or_default();
        // Each rank has a thread that launches its GPU's kernels, and all ranks wait for the slowest.
        let cores = if self.gpu_request.is_some() { self.shards.to_string() } else { LEAST_CPU.to_owned() };
        let planned = BTreeMap::from([
            (CPU, Quantity(cores)),
            (MEMORY, rounded_up(self.host_memory.0)),
            (DISK, rounded_up(self.download.0.saturating_add(DISK_BESIDE_WEIGHTS))),
        ]);
        // Kubernetes uses a limit as the request if there is none, so a resource that the user limits gets no request.
        for (resource, amount) in planned.into_iter().filter(|(resource, _)| !limits.contains_key(*resource)) {
            requests.entry(resource.to_owned()).or_insert(amount);
        }
        if let Some(gpus) = self.gpu_request.filter(|gpus| gpus.device_selector.is_none()) {
            for list in [&mut requests, &mut limits] {
                list.insert(gpus.name.clone(), Quantity(self.shards.to_string()));
            }
        }
        if let Some(group) = spec.group.as_ref().filter(|_| self.pods_per_replica > 1) {
            // Kubernetes wants the two equal for devices and huge pages.
            for list in [&mut requests, &mut limits] {
                list.extend(group.resources.clone());
            }
        }
        Resources { requests, limits }
    }

    /// Fails if the pod would be killed or evicted for exceeding one of its own limits.
    pub(super) fn check_limits(&self, spec: &InferenceModelSpec) -> Result<(), Cause> {
        let limits = amounts(spec.pod.resources.as_ref().map(|resources| &resources.limits));
        for (resource, used) in self.used() {
            if let Some(limit) = limits.get(resource).filter(|limit| **limit < used) {
                let (needs, limit) = (needs(resource, used), figure(resource, *limit));
                let least = rounded_up(used as u64).0;
                let message = format!("{needs}, but resources.limits.{resource} is {limit}. Raise it to {least}.");
                return Err(reason(resource).because(message));
            }
        }
        Ok(())
    }

    /// What a node must have: the pod's requests, or what it will really use if that is more.
    pub(super) fn demand(&self, spec: &InferenceModelSpec) -> Demand {
        let Resources { requests, limits } = self.resources(spec);
        let mut demand = amounts(Some(&limits));
        demand.extend(amounts(Some(&requests)));
        demand.retain(|resource, _| [CPU, MEMORY, DISK].contains(&resource.as_str()));
        for (resource, used) in self.used() {
            demand.entry(resource.to_owned()).and_modify(|requested| *requested = requested.max(used));
        }
        Demand(demand)
    }

    fn used(&self) -> [(&'static str, f64); 2] {
        [(MEMORY, self.host_memory.0 as f64), (DISK, self.download.0 as f64)]
    }
}

pub(super) struct Demand(Amounts);

impl Demand {
    /// Whether the pod would fit on `node` if nothing else ran there.
    pub fn fits(&self, node: &Node) -> bool {
        self.lacking(node).next().is_none()
    }

    /// How many such pods would fit on `node` if nothing else ran there.
    pub fn pods_on(&self, node: &Node) -> u32 {
        let needed = self.0.iter().filter(|(_, need)| **need > 0.0);
        needed.filter_map(|(name, need)| Some((node.allocatable.get(name)? / need) as u32)).fold(u32::MAX, u32::min)
    }

    /// If there are `nodes` and the pod fits on none, what the nearest one lacks.
    pub fn shortage<'n>(&self, nodes: impl Iterator<Item = &'n Node>) -> Option<Cause> {
        let share = |(_, need, has): &(&str, f64, f64)| has / need;
        let worst = |node| self.lacking(node).min_by(|one, other| share(one).total_cmp(&share(other)));
        let lacks: Vec<_> = nodes.map(worst).collect::<Option<_>>()?;
        let (resource, need, has) = lacks.into_iter().max_by(|one, other| share(one).total_cmp(&share(other)))?;
        let (needs, has) = (needs(resource, need), figure(resource, has));
        Some(reason(resource).because(format!("{needs}, but the nodes that it may use have at most {has}.")))
    }

    /// Each resource that `node` has too little of, with what is needed and what it has.
    fn lacking<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = (&'a str, f64, f64)> {
        let compared =
            self.0.iter().filter_map(|(name, need)| Some((name.as_str(), *need, *node.allocatable.get(name)?)));
        compared.filter(|(_, need, has)| need > has)
    }
}

/// Adds to a [`Demand::shortage`] what the user can do about it.
pub(super) fn with_remedy(Cause { reason, message }: Cause, spec: &InferenceModelSpec) -> Cause {
    let remedy = match reason {
        Reason::InsufficientDisk => "Give the nodes larger disks, or keep the model on a claim.",
        Reason::InsufficientCpu => "Add a larger node, or lower resources.requests.cpu.",
        _ => "Add a larger node.",
    };
    let can_describe = spec.device == shardwright_crds::Device::Cuda && spec.gpu.is_none();
    let describe = if can_describe { " If a cloud's autoscaler can add a larger node, set gpu.type." } else { "" };
    reason.because(format!("{message} {remedy}{describe}"))
}

fn reason(resource: &str) -> Reason {
    match resource {
        CPU => Reason::InsufficientCpu,
        MEMORY => Reason::InsufficientHostMemory,
        _ => Reason::InsufficientDisk,
    }
}

fn needs(resource: &str, amount: f64) -> String {
    let what = match resource {
        CPU => "",
        MEMORY => " of host memory",
        _ => " of node disk",
    };
    format!("A pod needs {}{what}", figure(resource, amount))
}

fn figure(resource: &str, amount: f64) -> String {
    if resource == CPU { format!("{amount} CPU") } else { Bytes(amount as u64).to_string() }
}
