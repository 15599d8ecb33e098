//! `shardwright plan` and `serve` with models in a real S3 store and a real registry, both on loopback.

mod lora;
mod oci;
mod s3;

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use shardwright_tests::binary;
use shardwright_tests::checkpoint::{Dtype, RawTensor, TinyModel};
use shardwright_tests::server::{self, Launch, Server};
use tempfile::TempDir;

const HOST: &str = "127.0.0.1";
/// In the first shard, so that it takes several ranges.
const PADDING_BYTES: usize = 9 << 20;
const SHARD: &str = "model-0.safetensors";

type Variables = Vec<(&'static str, String)>;

fn model() -> TinyModel {
    TinyModel { files: 2, ..TinyModel::default() }
}

/// Its bytes do not compress.
fn large_model(seed: u64) -> TempDir {
    let (mut model, mut bytes) = (model(), vec![0; PADDING_BYTES]);
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    let padding = RawTensor { dtype: Dtype::F32, shape: vec![PADDING_BYTES / 4], bytes };
    model.raw.insert("model.layers.0.self_attn.rotary_emb.inv_freq".to_owned(), padding);
    model.in_folder()
}

/// The program sees only `variables`, and so none of the contributor's credentials.
fn serve(uri: &str, cache: &Path, flags: &str, variables: &Variables) -> Launch {
    let launch = server::serve(uri, &format!("--download-dir {} {flags}", cache.display()));
    let inherited = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let inherited = inherited
        .filter(|name| ["AWS_", "DOCKER_", "REGISTRY_", "SHARDWRIGHT_"].iter().any(|start| name.starts_with(start)));
    let launch = inherited.fold(launch, |launch, name| launch.without(&name)).env("HOME", cache).env("NO_PROXY", "*");
    variables.iter().fold(launch, |launch, (name, value)| launch.env(name, value))
}

fn refusal(uri: &str, flags: &str, variables: &Variables) -> String {
    serve(uri, TempDir::new().unwrap().path(), flags, variables).refusal()
}

/// The report, or the error.
fn plan(model: &str, variables: &Variables) -> Result<Value, String> {
    let mut command = Command::new(binary("shardwright"));
    command.args(["plan", model, "--gpu-type", "A10G", "--gpus-per-node", "1", "--output", "json"]);
    let output = command.env_clear().envs(variables.clone()).output().unwrap();
    match output.status.code() {
        Some(0) => Ok(serde_json::from_slice(&output.stdout).unwrap()),
        Some(2) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}

fn answer(server: &Server) -> Value {
    let request = json!({"prompt": "Once upon a time", "max_tokens": 6, "temperature": 0, "logprobs": 1});
    server.complete(request)
}

/// Checks that `uri` is planned and answers just as `folder` does, and returns its commit.
#[track_caller]
fn assert_same(uri: &str, folder: &Path, variables: &Variables) -> String {
    assert_eq!(plan(uri, variables).unwrap(), plan(folder.to_str().unwrap(), variables).unwrap(), "{uri}");
    let cache = TempDir::new().unwrap();
    let server = serve(uri, cache.path(), "", variables).ready();
    assert_eq!(answer(&server), answer(&server::serve(folder, "").ready()), "{uri}");
    server.get("/info").1["commit"].as_str().unwrap().to_owned()
}
