use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Once;

use anyhow::Context;
use clap::Parser;
use shardwright_hub::{Cache, Hub, Progress, Snapshot};

const SETTINGS_AND_TOKENIZER: [&str; 12] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
];
const INDEX: &str = "model.safetensors.index.json";

/// Downloads what serving a model needs into the Hugging Face cache, and prints the folder that holds it.
#[derive(Parser)]
struct Arguments {
    repo: String,

    #[arg(long, default_value = "main")]
    revision: String,
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let outcome = run(Arguments::parse()).await.inspect_err(|error| eprintln!("fetch-model: {error:#}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn run(Arguments { repo, revision }: Arguments) -> anyhow::Result<()> {
    let snapshot = Hub::from_env()?.snapshot(&Cache::from_env(), &repo, &revision).await?;
    for file in SETTINGS_AND_TOKENIZER {
        fetch(&snapshot, file).await?;
    }
    for file in weight_files(&snapshot).await? {
        fetch(&snapshot, &file).await?.with_context(|| format!("{repo} has no {file}"))?;
    }
    println!("{}", snapshot.folder().display());
    Ok(())
}

async fn weight_files(snapshot: &Snapshot) -> anyhow::Result<BTreeSet<String>> {
    let Some(index) = fetch(snapshot, INDEX).await? else { return Ok(["model.safetensors".to_owned()].into()) };
    let index: serde_json::Value =
        serde_json::from_slice(&std::fs::read(index)?).with_context(|| format!("{INDEX} is not JSON"))?;
    let files = index["weight_map"].as_object().with_context(|| format!("{INDEX} has no weight_map"))?;
    Ok(files.values().filter_map(|file| file.as_str().map(str::to_owned)).collect())
}

async fn fetch(snapshot: &Snapshot, file: &str) -> anyhow::Result<Option<PathBuf>> {
    let announcement = Once::new();
    let announce = |_: Progress| announcement.call_once(|| eprintln!("fetching {file}"));
    Ok(snapshot.fetch(file, &announce).await?)
}
