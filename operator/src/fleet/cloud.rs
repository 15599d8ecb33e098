//! The GPU labels of Karpenter, EKS Auto Mode and GKE. Their autoscalers know these before a node exists.

use k8s_openapi::api::core::v1::NodeSelectorRequirement;
use shardwright_planner::Gpu;

use super::device_set::visible;
use super::{GpuKind, Node, Sharing, is_mig_slice, requirement};

const AWS_DOMAINS: [&str; 2] = ["karpenter.k8s.aws", "eks.amazonaws.com"];
const GKE_ACCELERATOR: &str = "cloud.google.com/gke-accelerator";
const GKE_PARTITION: &str = "cloud.google.com/gke-gpu-partition-size";
const GKE_SHARING: &str = "cloud.google.com/gke-gpu-sharing-strategy";
const GKE_CLIENTS: &str = "cloud.google.com/gke-max-shared-clients-per-gpu";

/// AWS calls both the 40 GB and the 80 GB model `a100`. This size, in MiB, tells them apart.
const BETWEEN_A100S: u32 = 60_000;

/// The planner's short name, AWS's name and GKE's names.
const NAMES: [(&str, &str, &[&str]); 7] = [
    ("A10G", "a10g", &[]),
    ("L4", "l4", &["nvidia-l4"]),
    ("L40S", "l40s", &[]),
    ("A100-40GB", "a100", &["nvidia-tesla-a100"]),
    ("A100-80GB", "a100", &["nvidia-a100-80gb"]),
    ("H100", "h100", &["nvidia-h100-80gb", "nvidia-h100-mega-80gb"]),
    ("H200", "h200", &["nvidia-h200-141gb"]),
];

type Requirements = Vec<NodeSelectorRequirement>;

fn aws_key(domain: &str, fact: &str) -> String {
    format!("{domain}/instance-gpu-{fact}")
}

fn aws_domain(node: &Node) -> Option<&'static str> {
    AWS_DOMAINS.into_iter().find(|domain| node.label(&aws_key(domain, "name")).is_some())
}

pub(super) fn installed(node: &Node) -> Option<u32> {
    node.number(&aws_key(aws_domain(node)?, "count"))
}

/// Fills in from the cloud's labels whatever GPU feature discovery has not labelled.
pub(super) fn complete(kind: &mut GpuKind, node: &Node) {
    let aws = |fact| node.label(&aws_key(aws_domain(node)?, fact));
    let Some(name) = aws("name").or(node.label(GKE_ACCELERATOR)) else { return };
    if kind.product.is_none() {
        let mib = aws("memory").and_then(|mib| mib.parse::<u32>().ok());
        let is_large_a100 = name == "a100" && mib.is_some_and(|mib| mib > BETWEEN_A100S);
        let known = Gpu::short_name(if is_large_a100 { "A100-80GB" } else { name }).and_then(Gpu::known);
        // AWS overstates the memory of some GPUs.
        let stated = mib.and_then(|mib| visible(mib.into()));
        kind.memory = stated.map(|stated| known.as_ref().map_or(stated, |known| known.memory.min(stated)));
        kind.product = Some(known.map_or_else(|| name.to_owned(), |known| known.product));
    }
    if let (Some(profile), Some(product)) = (node.label(GKE_PARTITION), &mut kind.product)
        && !is_mig_slice(product)
    {
        *product = format!("{product}-MIG-{profile}");
        kind.memory = slice_mib(profile).and_then(visible);
        kind.sharing = Sharing::Mig;
    }
    match node.label(GKE_SHARING) {
        Some("mps") => kind.sharing = Sharing::Mps(node.number(GKE_CLIENTS).unwrap_or(1).max(1)),
        Some(_) => kind.sharing = Sharing::TimeSlicing,
        None => {}
    }
}

/// A `1g.5gb` slice has a little over 5 × 10⁹ bytes.
fn slice_mib(profile: &str) -> Option<u64> {
    let gigabytes: u32 = profile.split_once('.')?.1.split_once("gb")?.0.parse().ok()?;
    Some((u64::from(gigabytes) * 1_000_000_000) >> 20)
}

/// Selects nodes like this one, if its cloud has labelled it.
pub fn selector_for(node: &Node, with_count: bool) -> Option<Requirements> {
    let keys: Vec<String> = match aws_domain(node) {
        Some(domain) => {
            let facts = ["name", "memory"].into_iter().chain(with_count.then_some("count"));
            facts.map(|fact| aws_key(domain, fact)).filter(|key| node.label(key).is_some()).collect()
        }
        None => node
            .label(GKE_ACCELERATOR)
            .map(|_| [GKE_ACCELERATOR, GKE_PARTITION, GKE_SHARING, GKE_CLIENTS].map(str::to_owned).into())?,
    };
    Some(keys.iter().map(|key| requirement::equal(key, node.label(key))).collect())
}

/// Whether `gpu_type` is one of the short names in [`NAMES`], ignoring case.
pub fn sells(gpu_type: &str) -> bool {
    NAMES.iter().any(|(name, ..)| name.eq_ignore_ascii_case(gpu_type))
}

/// For each cloud that may have `gpu_type`, what selects it there.
pub fn selectors(gpu_type: &str, per_node: Option<u32>) -> Vec<Requirements> {
    let short_name = Gpu::short_name(gpu_type);
    // For a type that is not in the table, the names are derived from each cloud's usual pattern.
    let habitual = gpu_type.to_lowercase().trim_start_matches("nvidia-").to_owned();
    let on_gke = format!("nvidia-{habitual}");
    let (aws_name, gke_names) = match NAMES.iter().find(|(name, ..)| Some(*name) == short_name) {
        Some((_, aws_name, gke_names)) => (*aws_name, gke_names.to_vec()),
        None if short_name.is_some() => return Vec::new(),
        None => (habitual.as_str(), vec![on_gke.as_str()]),
    };
    let on_aws = |domain| {
        let mut selector = vec![requirement::new(&aws_key(domain, "name"), "In", &[aws_name])];
        if aws_name == "a100" {
            let operator = if short_name == Some("A100-80GB") { "Gt" } else { "Lt" };
            selector.push(requirement::new(&aws_key(domain, "memory"), operator, &[&BETWEEN_A100S.to_string()]));
        }
        selector.extend(per_node.map(|count| requirement::equal(&aws_key(domain, "count"), Some(&count.to_string()))));
        selector
    };
    let mut selectors: Vec<Requirements> = AWS_DOMAINS.map(on_aws).into();
    if !gke_names.is_empty() {
        let whole = [GKE_PARTITION, GKE_SHARING].map(|key| requirement::equal(key, None));
        selectors.push([requirement::new(GKE_ACCELERATOR, "In", &gke_names)].into_iter().chain(whole).collect());
    }
    selectors
}

/// Selects the nodes whose GPUs no cloud has named.
pub fn unnamed() -> Requirements {
    let keys = AWS_DOMAINS.map(|domain| aws_key(domain, "name")).into_iter().chain([GKE_ACCELERATOR.to_owned()]);
    keys.map(|key| requirement::equal(&key, None)).collect()
}
