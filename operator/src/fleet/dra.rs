//! GPUs that NVIDIA's DRA driver offers in ResourceSlices, for pods to claim.

use std::collections::BTreeMap;

use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use serde_json::Value;
use shardwright_crds::GpuRequest;

use super::device_set::{compute, visible};
use super::{DeviceSet, GpuKind, Sharing};
use crate::quantity;

pub const DRIVER: &str = "gpu.nvidia.com";
const MIG_CLASS: &str = "mig.nvidia.com";

#[derive(Debug, PartialEq)]
pub struct Slice {
    pool: String,
    generation: i64,
    devices: Vec<(String, GpuKind)>,
}

/// The Kubernetes types that the operator is built with are older than this API.
pub fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("resource.k8s.io", "v1", kind))
}

/// The name of the slice's node, and its GPUs.
pub fn read_slice(slice: &DynamicObject) -> Option<(String, Slice)> {
    let spec = Some(&slice.data["spec"]).filter(|spec| spec["driver"] == DRIVER)?;
    let named = |device: &Value| Some((device["name"].as_str()?.to_owned(), kind(device)?));
    let slice = Slice {
        pool: spec["pool"]["name"].as_str()?.to_owned(),
        generation: spec["pool"]["generation"].as_i64().unwrap_or(0),
        devices: spec["devices"].as_array()?.iter().filter(|device| !is_tainted(device)).filter_map(named).collect(),
    };
    Some((spec["nodeName"].as_str()?.to_owned(), slice))
}

/// `slices` are those of one node. A driver replaces a pool slice by slice, and only the newest generation counts.
pub(super) fn device_sets(slices: Vec<&Slice>) -> Vec<DeviceSet> {
    let is_outdated =
        |slice: &Slice| slices.iter().any(|other| other.pool == slice.pool && other.generation > slice.generation);
    let mut by_kind = BTreeMap::<_, Vec<String>>::new();
    for slice in slices.iter().filter(|slice| !is_outdated(slice)) {
        for (name, kind) in &slice.devices {
            by_kind.entry((kind, &slice.pool)).or_default().push(name.clone());
        }
    }
    let devices = |((kind, pool), units): ((&GpuKind, &String), Vec<String>)| {
        let count = units.len() as u32;
        DeviceSet {
            kind: kind.clone(),
            installed: count,
            allocatable: count,
            allocation_key: allocation_key(pool),
            units,
        }
    };
    by_kind.into_iter().map(devices).collect()
}

/// Prefixed, because a pool often has its node's name, which is the device plugin's key.
pub(super) fn allocation_key(pool: &str) -> String {
    format!("{DRIVER}/{pool}")
}

fn is_tainted(device: &Value) -> bool {
    device["taints"].as_array().into_iter().flatten().any(|taint| taint["effect"] != "None")
}

fn kind(device: &Value) -> Option<GpuKind> {
    // A name may be given with or without the driver's domain.
    let entry =
        |list: &str, name: &str| device[list].get(name).or_else(|| device[list].get(format!("{DRIVER}/{name}")));
    let attribute = |name: &str, type_: &str| entry("attributes", name)?[type_].as_str();
    let product_name = attribute("productName", "string")?;
    let memory = entry("capacity", "memory")?["value"].as_str()?;

    let mut product = product_name.split_whitespace().collect::<Vec<_>>().join("-");
    let (class, sharing) = match attribute("type", "string") {
        Some("mig") => {
            product = format!("{product}-MIG-{}", attribute("profile", "string").unwrap_or(memory));
            (MIG_CLASS, Sharing::Mig)
        }
        Some("gpu") | None => (DRIVER, Sharing::Exclusive),
        Some(_) => return None,
    };
    let mut selector = format!(
        "device.attributes['{DRIVER}'].productName == {} && device.capacity['{DRIVER}'].memory.compareTo(quantity({})) == 0",
        Value::from(product_name),
        Value::from(memory)
    );
    if let Some(profile) = attribute("profile", "string") {
        selector += &format!(" && device.attributes['{DRIVER}'].profile == {}", Value::from(profile));
    }
    let version = |text: &str| {
        let mut parts = text.split('.').map(str::parse);
        Some(compute(parts.next()?.ok()?, parts.next()?.ok()?))
    };
    Some(GpuKind {
        product: Some(product),
        memory: visible(quantity::parse(memory)? as u64 >> 20),
        compute: attribute("cudaComputeCapability", "version").and_then(version),
        sharing,
        request: GpuRequest { name: class.to_owned(), device_selector: Some(selector) },
        labels: Vec::new(),
    })
}
