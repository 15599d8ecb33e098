//! The CustomResourceDefinition, as it is installed.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON, JSONSchemaProps, JSONSchemaPropsOrArray,
};
use kube::{CustomResourceExt, ResourceExt};
use serde_json::json;

use crate::InferenceModel;

/// Fields with a built-in Kubernetes type. Their nested descriptions would make up nine tenths of the CRD.
const BUILT_IN: [&str; 9] = [
    "affinity",
    "conditions",
    "env",
    "imagePullSecrets",
    "nodeSelectorTerms",
    "podSecurityContext",
    "securityContext",
    "tolerations",
    "topologySpreadConstraints",
];

pub fn definition() -> CustomResourceDefinition {
    let mut definition = InferenceModel::crd();
    // Deleting the definition deletes every model, which `helm uninstall` must not do.
    definition.annotations_mut().insert("helm.sh/resource-policy".to_owned(), "keep".to_owned());
    for version in &mut definition.spec.versions {
        if let Some(schema) = version.schema.as_mut().and_then(|schema| schema.open_api_v3_schema.as_mut()) {
            tidy(schema, false);
            // kstatus takes a resource without a status for ready, so Flux and Helm would not wait for a new one.
            if let Some(status) = schema.properties.as_mut().and_then(|properties| properties.get_mut("status")) {
                status.default = Some(JSON(json!({"observedGeneration": -1})));
            }
        }
    }
    definition
}

/// Drops the descriptions under those fields, and turns `uint32` into `int32`, since Kubernetes warns about the former.
fn tidy(schema: &mut JSONSchemaProps, is_built_in: bool) {
    if let Some(format) = &mut schema.format
        && format.starts_with("uint")
    {
        format.remove(0);
    }
    let items = match &mut schema.items {
        Some(JSONSchemaPropsOrArray::Schema(items)) => Some(("", &mut **items)),
        _ => None,
    };
    let properties = schema.properties.iter_mut().flatten().map(|(name, property)| (name.as_str(), property));
    for (name, child) in properties.chain(items) {
        if is_built_in {
            child.description = None;
        }
        tidy(child, is_built_in || BUILT_IN.contains(&name));
    }
}
