//! What an operator's pod shows of its settings. `explain` reads it, since it runs elsewhere and without them.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

const ARCHITECTURES_FLAG: &str = "--image-architectures=";
const IMAGE_VARIABLE: &str = "SHARDWRIGHT_RUNTIME_IMAGE";

#[derive(Debug, PartialEq)]
pub struct OperatorPod {
    pub(super) node: String,
    pub(super) image_architectures: Option<Vec<String>>,
    pub(super) runtime_image: Option<String>,
}

impl OperatorPod {
    pub fn of(pod: &Pod) -> Option<Self> {
        let is_operator = pod.labels().get("app.kubernetes.io/name").is_some_and(|name| name == "shardwright-operator");
        let spec = pod.spec.as_ref().filter(|_| is_operator && pod.metadata.deletion_timestamp.is_none())?;
        let mut arguments = spec.containers.iter().flat_map(|container| container.args.iter().flatten());
        let mut variables = spec.containers.iter().flat_map(|container| container.env.iter().flatten());
        let architectures = arguments.find_map(|argument| argument.strip_prefix(ARCHITECTURES_FLAG));
        Some(Self {
            node: spec.node_name.clone()?,
            image_architectures: architectures.map(|list| list.split(',').map(Into::into).collect()),
            runtime_image: variables.find(|each| each.name == IMAGE_VARIABLE).and_then(|each| each.value.clone()),
        })
    }
}
