//! Inputs for the unit tests.

use std::sync::LazyLock;

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Node as KubeNode, Pod};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use shardwright_crds::{InferenceModelSpec, InspectedSource, Plan};

use crate::build::{Builder, GroupBuilder};
use crate::fleet::{Allocation, Fleet, Node};
use crate::groups::{GroupSet, SetState};
use crate::planning::PlanInput;
use crate::pods::ModelPod;
use crate::reason::Cause;
use crate::rollout::Strategy;
use crate::settings::Settings;

pub const LLAMA_70B: &str = include_str!("../../planner/tests/configs/llama-2-70b.json");
pub const LLAMA_8B: &str = include_str!("../../planner/tests/configs/llama-3.1-8b.json");

static AMD64: LazyLock<[String; 1]> = LazyLock::new(|| ["amd64".to_owned()]);

pub fn seeded() -> Config {
    Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

/// A spec with these fields, and a model unless they name one.
pub fn spec(mut fields: Value) -> InferenceModelSpec {
    if fields["model"].is_null() {
        fields["model"] = json!({"huggingFace": {"repo": "meta/llama"}});
    }
    serde_json::from_value(fields).unwrap()
}

/// A new resource named `llama` in the namespace `ml`.
pub fn plan_input(spec: &InferenceModelSpec) -> PlanInput<'_> {
    PlanInput {
        key: "ml/llama",
        spec,
        source: crate::source::of(&spec.model).unwrap(),
        replan: None,
        claim: None,
        draft_claim: None,
        draft_source: None,
        current_plan: None,
        ready_revisions: &[],
        measurements: &[],
        default_image: "runtime:1",
        architectures: &*AMD64,
        legacy_image: None,
    }
}

pub fn node(manifest: &Value) -> Node {
    serde_json::from_value::<KubeNode>(manifest.clone()).unwrap().into()
}

/// The manifest of a node with these labels.
pub fn bare_node(name: &str, gpus: u32, labels: Value) -> Value {
    let allocatable = json!({"nvidia.com/gpu": gpus.to_string(), "memory": "64Gi"});
    json!({"metadata": {"name": name, "labels": labels}, "status": {"allocatable": allocatable}})
}

pub fn gpu_node(count: u32, product: &str, mib: u64) -> Value {
    let node = bare_node(&format!("{count}x{product}"), count, json!({}));
    labelled(node, &[("product", product), ("count", &count.to_string()), ("memory", &mib.to_string())])
}

pub fn a10g(count: u32) -> Value {
    gpu_node(count, "NVIDIA-A10G", 23028)
}

/// Sets labels under `nvidia.com/gpu.`.
pub fn labelled(mut node: Value, labels: &[(&str, &str)]) -> Value {
    for (key, value) in labels {
        node["metadata"]["labels"][format!("nvidia.com/gpu.{key}")] = (*value).into();
    }
    node
}

pub fn named(name: &str, mut node: Value) -> Value {
    node["metadata"]["name"] = name.into();
    node
}

pub fn fleet(nodes: &[Value]) -> Fleet {
    let mut fleet = Fleet::default();
    for node in nodes.iter().map(node) {
        fleet.set_node(&node.name.clone(), Some(node));
    }
    fleet
}

/// A pod of `model`, on `node` unless that is empty.
pub fn pod(name: &str, model: &str, node: &str, gpus: u32) -> Pod {
    let container = json!({"name": "runtime", "resources": {"limits": {"nvidia.com/gpu": gpus.to_string()}}});
    let scheduled = json!({"type": "PodScheduled", "status": "False", "message": "no room"});
    serde_json::from_value(json!({
        "metadata": {"name": name, "namespace": "ml", "labels": {"shardwright.dev/model": model}},
        "spec": {"nodeName": Some(node).filter(|node| !node.is_empty()), "containers": [container]},
        "status": {"conditions": Vec::from_iter(node.is_empty().then_some(scheduled))},
    }))
    .unwrap()
}

pub fn running(mut fleet: Fleet, pods: &[Pod]) -> Fleet {
    for pod in pods {
        fleet.set_allocation(pod.metadata.name.as_ref().unwrap(), Allocation::of_pod(pod));
    }
    fleet
}

pub fn source(config: &str) -> InspectedSource {
    InspectedSource {
        digest: String::new(),
        commit: Some("c0ffee".to_owned()),
        config: config.to_owned(),
        operator_digest: None,
    }
}

pub fn plan(config: &str, spec: &InferenceModelSpec, nodes: &[Value]) -> Result<Plan, Cause> {
    plan_input(spec).plan(&source(config), &fleet(nodes))
}

pub fn deployment(spec: &InferenceModelSpec, plan: &Plan) -> Deployment {
    deployment_by(&Settings { hub_endpoint: "http://mirror".to_owned(), ..Default::default() }, None, spec, plan)
}

pub fn deployment_by(
    settings: &Settings,
    live: Option<&Deployment>,
    spec: &InferenceModelSpec,
    plan: &Plan,
) -> Deployment {
    let model = &serde_json::from_value(json!({"name": "llama", "namespace": "ml", "uid": "u1"})).unwrap();
    let source = crate::source::of(&spec.model).unwrap();
    let builder = Builder { model, spec, source, plan, claim: None, settings, live };
    builder.deployment(
        &builder.revision(&Default::default()),
        spec.replicas,
        Strategy::NewFirst.rolling_update(None, None),
    )
}

/// The StatefulSet of a group of `plan`, which must span nodes.
pub fn stateful_set(name: &str, spec: &InferenceModelSpec, plan: &Plan, domain: Option<&str>) -> StatefulSet {
    let model = &serde_json::from_value(json!({"name": "llama", "namespace": "ml", "uid": "u1"})).unwrap();
    let template = deployment(spec, plan).spec.unwrap().template;
    GroupBuilder { model, name }.stateful_set((plan, &template), domain)
}

/// Nodes `n0`, `n1` and so on, with four A10Gs each. Llama-2-70B takes two of them.
pub fn small_nodes(count: usize) -> Vec<Value> {
    (0..count).map(|index| named(&format!("n{index}"), a10g(4))).collect()
}

/// A member of `group` with four GPUs, on `node` unless that is empty.
pub fn member(group: &str, rank: u32, node: &str) -> Value {
    let mut member = json!(pod(&format!("{group}-{rank}"), "llama", node, 4));
    member["metadata"]["labels"]["shardwright.dev/group"] = group.into();
    member["metadata"]["labels"]["apps.kubernetes.io/pod-index"] = rank.to_string().into();
    member
}

pub fn ready(mut pod: Value) -> Value {
    pod["status"]["conditions"] = json!([{"type": "Ready", "status": "True"}]);
    pod
}

pub fn model_pods(manifests: &[Value]) -> Vec<ModelPod> {
    manifests.iter().map(|pod| ModelPod::from(&serde_json::from_value::<Pod>(pod.clone()).unwrap())).collect()
}

/// A running group of two.
pub fn group_set(name: &str) -> GroupSet {
    GroupSet {
        name: name.to_owned(),
        uid: name.to_owned(),
        owner: None,
        created: None,
        size: 2,
        state: SetState::Running,
        pool: None,
        domain: None,
        pod_labels: Default::default(),
        template: Default::default(),
    }
}

/// The fields for a draft model from `source`.
pub fn drafting(source: Value) -> Value {
    json!({"speculation": {"method": "draft", "model": source}})
}

/// A small Llama as the draft model of `spec`, read at `commit` unless it is on a volume.
pub fn draft_source(spec: &InferenceModelSpec, commit: &str) -> InspectedSource {
    let mut config: Value = serde_json::from_str(LLAMA_8B).unwrap();
    config["num_hidden_layers"] = 2.into();
    let draft = crate::source::draft_of(spec).unwrap();
    let commit = draft.is_downloaded().then(|| commit.to_owned());
    InspectedSource { digest: draft.digest(None), commit, ..source(&config.to_string()) }
}
