//! GPUs that NVIDIA's device plugin offers as extended resources, described by GPU feature discovery.

use shardwright_crds::GpuRequest;

use super::device_set::{compute, visible};
use super::{DeviceSet, GPU_RESOURCE, GpuKind, Node, Sharing, cloud, is_mig_slice};

pub const PRODUCT: &str = "nvidia.com/gpu.product";
pub const COUNT: &str = "nvidia.com/gpu.count";
pub const SHARING: &str = "nvidia.com/gpu.sharing-strategy";
pub const SHARING_STRATEGIES: [&str; 2] = ["time-slicing", "mps"];
const COMPUTE_MAJOR: &str = "nvidia.com/gpu.compute.major";
const COMPUTE_MINOR: &str = "nvidia.com/gpu.compute.minor";

/// Under the mixed strategy, each MIG profile is a resource, such as `nvidia.com/mig-1g.10gb`.
const MIG_PREFIX: &str = "nvidia.com/mig-";
/// The plugin can be told to add this to the name of a shared resource.
const SHARED_SUFFIX: &str = ".shared";

pub(super) fn device_sets(node: &Node) -> Vec<DeviceSet> {
    let is_gpu = |resource: &str| stem(resource) == GPU_RESOURCE || resource.starts_with(MIG_PREFIX);
    let offered = node.allocatable.iter().filter(|(resource, count)| is_gpu(resource) && **count >= 1.0);
    let mut device_sets: Vec<DeviceSet> =
        offered.map(|(resource, count)| read_resource(node, resource, *count as u32)).collect();
    // Labels are there before the plugin has started, and stay when it fails.
    if device_sets.is_empty() {
        device_sets.extend(Some(read_resource(node, GPU_RESOURCE, 0)).filter(|devices| devices.kind.product.is_some()));
    }
    device_sets
}

fn stem(resource: &str) -> &str {
    resource.strip_suffix(SHARED_SUFFIX).unwrap_or(resource)
}

fn read_resource(node: &Node, resource: &str, allocatable: u32) -> DeviceSet {
    let key = |suffix: &str| format!("{}.{suffix}", stem(resource));
    let slice = || {
        let profile = stem(resource).strip_prefix(MIG_PREFIX)?;
        Some(format!("{}-MIG-{profile}", node.label(PRODUCT).unwrap_or("NVIDIA")))
    };
    let product = node.label(&key("product")).map(str::to_owned).or_else(slice);
    let installed = node.number(&key("count")).or_else(|| cloud::installed(node).filter(|_| product.is_none()));
    let replicas = node.number(&key("replicas")).unwrap_or(1);

    // Each version of the plugin shows sharing in only some of these ways.
    let strategy = node.label(&key("sharing-strategy"));
    let is_time_sliced = strategy == Some("time-slicing")
        || replicas > 1
        || resource.ends_with(SHARED_SUFFIX)
        || installed.is_some_and(|installed| installed < allocatable)
        || product.as_ref().is_some_and(|product| product.ends_with("-SHARED"));
    let sharing = match product.as_deref() {
        _ if strategy == Some("mps") => Sharing::Mps(replicas.max(1)),
        _ if is_time_sliced => Sharing::TimeSlicing,
        Some(product) if is_mig_slice(product) => Sharing::Mig,
        _ => Sharing::Exclusive,
    };

    let labelled = |key: String| (key.clone(), node.label(&key).map(str::to_owned));
    let mut kind = GpuKind {
        memory: node.number(&key("memory")).and_then(|mib| visible(mib.into())),
        compute: node.number(COMPUTE_MAJOR).map(|major| compute(major, node.number(COMPUTE_MINOR).unwrap_or(0))),
        sharing,
        request: GpuRequest { name: resource.to_owned(), device_selector: None },
        labels: Vec::new(),
        product,
    };
    if kind.product.is_some() {
        kind.labels = ["product", "memory", "sharing-strategy", "replicas"].map(key).map(labelled).into();
    }
    cloud::complete(&mut kind, node);
    let installed = installed.unwrap_or_else(|| allocatable.div_ceil(replicas.max(cloud::clients(node))));
    DeviceSet { kind, installed, allocatable, allocation_key: node.name.clone(), units: vec![resource.to_owned()] }
}
