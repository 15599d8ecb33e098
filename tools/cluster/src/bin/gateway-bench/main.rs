//! Measures the chart's gateway on the local cluster. docs/gateway.md and docs/scaling.md have the methods.

mod overhead;
mod prefixes;
mod wake;

use std::path::PathBuf;
use std::process::Command;

use clap::{Parser, ValueEnum};
use serde_json::{Value, json};
use shardwright_cluster::{Cluster, TestEnv};

const REPO: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const CHAT: &str = "/v1/chat/completions";

/// Needs root, and downloads SmolLM2-135M.
#[derive(Parser)]
struct Arguments {
    /// The folder with shardwright, shardwright-operator and fetch-model
    programs: PathBuf,

    #[arg(long, value_delimiter = ',', default_value = "overhead,prefixes,wake")]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Overhead,
    Prefixes,
    Wake,
}

fn main() -> Result<(), String> {
    let Arguments { programs, parts } = Arguments::parse();
    let programs = programs.canonicalize().map_err(|error| format!("{}: {error}", programs.display()))?;
    let fetched = Command::new(programs.join("fetch-model")).arg(REPO).output().map_err(|error| error.to_string())?;
    if !fetched.status.success() {
        return Err(String::from_utf8_lossy(&fetched.stderr).into_owned());
    }
    let cluster = Box::leak(Box::new(Cluster::with_programs(&programs)));
    cluster.hub.publish(REPO, String::from_utf8_lossy(&fetched.stdout).trim()).map_err(|error| error.to_string())?;
    let testenv = TestEnv::on(cluster, "bench");
    let gateway = testenv.enable_gateway("");
    for part in parts {
        match part {
            Part::Overhead => overhead::measure(&testenv),
            Part::Prefixes => prefixes::measure(&testenv),
            Part::Wake => wake::measure(&testenv, &gateway),
        }
        testenv.kubectl("delete imodel,pods --all");
    }
    Ok(())
}

/// A model on the CPU and on the gateway, with these other fields.
fn on_gateway(mut fields: Value) -> Value {
    (fields["device"], fields["gateway"]) = ("cpu".into(), json!({}));
    fields["resources"] = json!({"requests": {"cpu": "100m"}});
    fields
}
