//! The processors that an image has no build for.

use shardwright_crds::InferenceModelSpec;
use shardwright_planner::Gpu;

pub const LABEL: &str = "kubernetes.io/arch";

/// The values that nodes have for [`LABEL`].
const ALL: [&str; 6] = ["amd64", "arm", "arm64", "ppc64le", "riscv64", "s390x"];
const OWN: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// Those that are not `listed`. If none is, the images are taken to be built for what this program is.
pub fn other_than(listed: &[String]) -> Vec<&'static str> {
    let is_listed = |name: &str| if listed.is_empty() { name == OWN } else { listed.iter().any(|each| each == name) };
    ALL.into_iter().filter(|name| !is_listed(name)).collect()
}

/// Those that a model's pods must keep off. A user who names both an image and a processor knows best.
pub fn unsupported(spec: &InferenceModelSpec, listed: &[String]) -> Vec<&'static str> {
    let affinity = spec.pod.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|nodes| nodes.required_during_scheduling_ignored_during_execution.as_ref());
    let terms = required.into_iter().flat_map(|required| &required.node_selector_terms);
    let mut requirements = terms.flat_map(|term| term.match_expressions.iter().flatten());
    let names_one = spec.pod.node_selector.contains_key(LABEL) || requirements.any(|each| each.key == LABEL);
    if names_one && spec.runtime_image.is_some() { Vec::new() } else { other_than(listed) }
}

/// The processor that a GPU is always built together with.
pub fn of_gpu(product: &str) -> Option<&'static str> {
    matches!(Gpu::short_name(product)?, "GH200" | "GB200" | "GB300").then_some("arm64")
}

/// Completes "nodes that …".
pub fn exclusion(architecture: &str) -> String {
    format!(
        "are {architecture}, which the runtime image is not built for (if it is, set imageArchitectures in the chart)"
    )
}
