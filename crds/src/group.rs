//! What concerns only a replica that spans several nodes.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::pod::resource_list;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupSettings {
    /// A node label, such as topology.kubernetes.io/zone, whose value all nodes of one group must share.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(
        length(max = 317),
        pattern(r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$")
    )]
    pub topology_key: Option<String>,

    /// Network devices and huge pages for each member, as request and as limit: vpc.amazonaws.com/efa, rdma/ib or
    /// hugepages-2Mi, for example. Only nodes that have them are planned for.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "network_resources")]
    pub resources: BTreeMap<String, Quantity>,
}

fn network_resources(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
    let mut schema = resource_list(generator);
    schema.insert("maxProperties".to_owned(), 16.into());
    let rule = json!({
        "rule": "self.all(name, name != 'nvidia.com/gpu' && (name.contains('/') || name.startsWith('hugepages-')))",
        "message": "only network devices and huge pages go here; the rest comes from the plan and from resources",
    });
    schema.insert("x-kubernetes-validations".to_owned(), json!([rule]));
    schema
}

/// For groups, what a Deployment's spec is for pods.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DesiredGroups {
    /// How many groups there should be.
    pub replicas: i32,

    /// The pod template that the StatefulSets are made from, as JSON.
    pub pod_template: String,
}
