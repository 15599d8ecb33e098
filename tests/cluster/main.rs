mod adapters;
mod apply;
mod changes;
mod chart;
mod collectives;
mod company_storage;
mod examples;
mod fleets;
mod gateway;
mod groups;
mod leadership;
mod measurements;
mod monitoring;
mod placement;
mod planning;
mod released;
mod rest;
mod rollbacks;
mod rollouts;
mod scaling;
mod schema;
mod security;
mod serving;
mod sources;
mod speculation;
mod storage;
mod teams;

use std::path::PathBuf;

use serde_json::{Value, json};
use shardwright_cluster::{Model, TestEnv};
use shardwright_tests::checkpoint::TinyModel;

/// A folder with a small model that really runs, and the image that runs it.
fn tiny_model(testenv: &TestEnv) -> PathBuf {
    testenv.cluster.pack_runtime();
    let folder = testenv.cluster.scratch_folder();
    TinyModel::default().with("max_position_embeddings", 1024).write(&folder);
    folder
}

/// The node that has a kubelet has so many A10Gs, and the hub a small model in the repository that is returned.
fn serving_scene(namespace: &'static str, gpus: u32) -> (TestEnv, String) {
    let (testenv, repo) = (TestEnv::new(namespace), format!("{namespace}/tiny"));
    if gpus > 0 {
        testenv.add_a10g_node("node-0", gpus);
    }
    testenv.cluster.hub.publish(&repo, tiny_model(&testenv)).unwrap();
    (testenv, repo)
}

/// The fields for a pod that sees two simulated GPUs, with this fault.
fn simulated(fault: &str) -> Value {
    json!({
        "maxContextTokens": 64,
        // The node may have fewer cores than the pods have ranks.
        "resources": {"requests": {"cpu": "100m"}},
        "batch": {"maxTokens": 16, "maxSequences": 4},
        "env": [{"name": "GPUSIM_DEVICES", "value": "2xA10G"}, {"name": "GPUSIM_FAULT", "value": fault}],
    })
}

fn with(mut fields: Value, more: Value) -> Value {
    fields.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    fields
}

fn continuation(model: &Model, served_name: &str) -> Value {
    let request = json!({"model": served_name, "prompt": "Once upon a time", "max_tokens": 4, "temperature": 0});
    let mut answer = model.post("/v1/completions", request);
    assert_eq!(answer["usage"]["completion_tokens"], 4, "{answer}");
    answer["choices"][0]["text"].take()
}
