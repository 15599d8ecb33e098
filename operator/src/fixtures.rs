//! Inputs for the unit tests.

use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, json};
use shardwright_crds::{InferenceModelSpec, Plan};
use shardwright_planner::ModelConfig;

use crate::build::{Blueprint, Replacement, Settings};
use crate::nodes::{Node, Nodes};
use crate::planning::{self, Source, Unplanned};

pub const LLAMA_70B: &str = include_str!("../../planner/tests/configs/llama-2-70b.json");
pub const LLAMA_8B: &str = include_str!("../../planner/tests/configs/llama-3.1-8b.json");

/// A spec with these fields, and a model unless they name one.
pub fn spec(mut fields: Value) -> InferenceModelSpec {
    if fields["model"].is_null() {
        fields["model"] = json!({"huggingFace": {"repo": "meta/llama"}});
    }
    serde_json::from_value(fields).unwrap()
}

pub fn node(manifest: Value) -> Node {
    serde_json::from_value::<core::Node>(manifest).unwrap().into()
}

pub fn gpu_node(count: u32, product: &str, mib: u64) -> Node {
    let allocatable = json!({"nvidia.com/gpu": count.to_string()});
    let node =
        node(json!({"metadata": {"name": format!("{count}x{product}")}, "status": {"allocatable": allocatable}}));
    labelled(node, &[("product", product), ("count", &count.to_string()), ("memory", &mib.to_string())])
}

pub fn a10g(count: u32) -> Node {
    gpu_node(count, "NVIDIA-A10G", 23028)
}

/// Sets labels under `nvidia.com/gpu.`.
pub fn labelled(mut node: Node, labels: &[(&str, &str)]) -> Node {
    node.labels.extend(labels.iter().map(|(key, value)| (format!("nvidia.com/gpu.{key}"), value.to_string())));
    node
}

pub fn fleet(nodes: &[Node]) -> Nodes {
    nodes.iter().map(|node| (node.name.clone(), node.clone())).collect()
}

pub fn source(config: &str) -> Source {
    Source { commit: "c0ffee".to_owned(), config: ModelConfig::parse(config).unwrap() }
}

pub fn plan(config: &str, spec: &InferenceModelSpec, nodes: &[Node]) -> Result<Plan, Unplanned> {
    planning::plan(spec, &source(config), &fleet(nodes), None)
}

/// The Deployment of a resource named `llama`.
pub fn deployment(spec: &InferenceModelSpec, plan: &Plan) -> Value {
    let model = serde_json::from_value(json!({"name": "llama", "namespace": "ml", "uid": "u1"})).unwrap();
    let settings = Settings { runtime_image: "runtime:1".to_owned(), hub_endpoint: "http://mirror".to_owned() };
    json!(Blueprint { model: &model, spec, plan, settings: &settings }.deployment(Replacement::StopOldFirst))
}
