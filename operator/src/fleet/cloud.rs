//! What the clouds' own labels say of a node's GPUs. Their autoscalers know these before the node exists.

use k8s_openapi::api::core::v1::NodeSelectorRequirement;
use shardwright_planner::Gpu;

use super::device_set::visible;
use super::{GpuKind, Node, Platform, Platforms, Sharing, instance_types, is_mig_slice, requirement};

const AWS_DOMAINS: [(Platform, &str); 2] =
    [(Platform::KarpenterOnAws, "karpenter.k8s.aws"), (Platform::EksAutoMode, "eks.amazonaws.com")];
pub const GKE_DOMAIN: &str = "cloud.google.com/";
pub const GKE_ACCELERATOR: &str = "cloud.google.com/gke-accelerator";
const GKE_PARTITION: &str = "cloud.google.com/gke-gpu-partition-size";
const GKE_SHARING: &str = "cloud.google.com/gke-gpu-sharing-strategy";
const GKE_CLIENTS: &str = "cloud.google.com/gke-max-shared-clients-per-gpu";

/// AWS calls both the 40 GB and the 80 GB model `a100`. This size, in MiB, tells them apart.
const BETWEEN_A100S: u32 = 60_000;

/// The planner's short name, AWS's name and GKE's names.
const NAMES: [(&str, Option<&str>, &[&str]); 13] = [
    ("A10G", Some("a10g"), &[]),
    ("L4", Some("l4"), &["nvidia-l4"]),
    ("L40S", Some("l40s"), &[]),
    ("A100-40GB", Some("a100"), &["nvidia-tesla-a100"]),
    ("A100-80GB", Some("a100"), &["nvidia-a100-80gb"]),
    ("H100", Some("h100"), &["nvidia-h100-80gb", "nvidia-h100-mega-80gb"]),
    ("H200", Some("h200"), &["nvidia-h200-141gb"]),
    ("B200", Some("b200"), &["nvidia-b200"]),
    ("B300", Some("b300"), &[]),
    ("GB200", None, &["nvidia-gb200"]),
    ("GB300", None, &["nvidia-gb300"]),
    ("RTX-PRO-4500", Some("rtx-pro-4500"), &[]),
    ("RTX-PRO-6000", Some("rtx-pro-server-6000"), &["nvidia-rtx-pro-6000"]),
];

type Requirements = Vec<NodeSelectorRequirement>;

fn aws_key(domain: &str, fact: &str) -> String {
    format!("{domain}/instance-gpu-{fact}")
}

fn aws_domain(node: &Node) -> Option<&'static str> {
    AWS_DOMAINS.map(|(_, domain)| domain).into_iter().find(|domain| node.label(&aws_key(domain, "name")).is_some())
}

pub(super) fn installed(node: &Node) -> Option<u32> {
    match aws_domain(node) {
        Some(domain) => node.number(&aws_key(domain, "count")),
        None if node.label(GKE_ACCELERATOR).is_some() => None,
        None => Some(instance_types::of(node)?.count),
    }
}

/// How many pods GKE lets share one GPU.
pub(super) fn clients(node: &Node) -> u32 {
    node.number(GKE_CLIENTS).unwrap_or(1).max(1)
}

/// Fills in from the cloud's labels whatever GPU feature discovery has not labelled.
pub(super) fn complete(kind: &mut GpuKind, node: &Node) {
    let aws = |fact| node.label(&aws_key(aws_domain(node)?, fact));
    let by_instance_type = || Some(instance_types::of(node)?.gpu);
    let Some(name) = aws("name").or(node.label(GKE_ACCELERATOR)).or_else(by_instance_type) else { return };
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
        Some("mps") => kind.sharing = Sharing::Mps(clients(node)),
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

/// What selects a node with `product` on each of `platforms`. Where the nodes show no platform, all that name their
/// GPUs are tried.
pub fn selectors(product: &str, per_node: Option<u32>, platforms: &Platforms) -> Vec<Requirements> {
    let short_name = Gpu::short_name(product);
    // For a type that is not in the table, the names are derived from each cloud's usual pattern.
    let habitual = product.to_lowercase().trim_start_matches("nvidia-").to_owned();
    let on_gke = format!("nvidia-{habitual}");
    let (aws_name, mut gke_names) = match NAMES.iter().find(|(name, ..)| Some(*name) == short_name) {
        Some((_, aws_name, gke_names)) => (*aws_name, gke_names.to_vec()),
        None if short_name.is_some() => (None, Vec::new()),
        None => (Some(habitual.as_str()), vec![on_gke.as_str()]),
    };
    let on_aws = |domain| {
        let mut selector = vec![requirement::new(&aws_key(domain, "name"), "In", &[aws_name?])];
        if aws_name == Some("a100") {
            let operator = if short_name == Some("A100-80GB") { "Gt" } else { "Lt" };
            selector.push(requirement::new(&aws_key(domain, "memory"), operator, &[&BETWEEN_A100S.to_string()]));
        }
        selector.extend(per_node.map(|count| requirement::equal(&aws_key(domain, "count"), Some(&count.to_string()))));
        Some(selector)
    };
    let mut selectors: Vec<Requirements> = aws_domains(platforms).filter_map(on_aws).collect();

    // Autopilot makes a node only for a single name.
    if platforms.contains(&Platform::GkeAutopilot) {
        gke_names.truncate(1);
    }
    if may_be(Platform::Gke, platforms) && !gke_names.is_empty() {
        let whole = [GKE_PARTITION, GKE_SHARING].map(|key| requirement::equal(key, None));
        selectors.push([requirement::new(GKE_ACCELERATOR, "In", &gke_names)].into_iter().chain(whole).collect());
    }

    let sold = instance_types::all().iter().filter(|each| {
        let is_here = platforms.contains(&each.cloud) && !platforms.contains(&Platform::Gke);
        is_here && Some(each.gpu) == short_name && per_node.is_none_or(|count| count == each.count)
    });
    let names: Vec<&str> = sold.map(|each| each.name).collect();
    if !names.is_empty() {
        selectors.push(vec![requirement::new(instance_types::LABEL, "In", &names)]);
    } else if selectors.is_empty() && platforms.contains(&Platform::Aws) {
        // No instance type is known for it, and Karpenter may be there with no node yet.
        selectors.extend(on_aws(AWS_DOMAINS[0].1));
    }
    selectors
}

/// Selects the nodes whose GPUs none of `platforms` has named.
pub fn unnamed(platforms: &Platforms) -> Requirements {
    let on_gke = may_be(Platform::Gke, platforms).then(|| GKE_ACCELERATOR.to_owned());
    let keys = aws_domains(platforms).map(|domain| aws_key(domain, "name")).chain(on_gke);
    keys.map(|key| requirement::equal(&key, None)).collect()
}

fn aws_domains(platforms: &Platforms) -> impl Iterator<Item = &'static str> {
    AWS_DOMAINS.into_iter().filter(|(platform, _)| may_be(*platform, platforms)).map(|(_, domain)| domain)
}

fn may_be(platform: Platform, platforms: &Platforms) -> bool {
    platforms.is_empty() || platforms.contains(&platform)
}
