//! The flags for LoRA adapters. They are vLLM's and TGI's, but for `--lora-modules-file`.

use std::path::PathBuf;

use clap::Args;
use serde::Deserialize;
use shardwright_planner::{DEFAULT_MAX_KNOWN_LORAS, LoraConfig};
use shardwright_protocol::AdapterEntry;

#[derive(Args)]
#[command(next_help_heading = "LoRA adapters")]
pub struct LoraArgs {
    /// An adapter that PEFT saved, and the name to serve it by. MODEL is a hub id, a folder, or an s3:// or oci:// URI.
    /// There can be several
    #[arg(long, value_name = "NAME=MODEL", value_parser = vllm_module)]
    lora_modules: Vec<AdapterEntry>,
    /// TGI's form of --lora-modules.
    #[arg(long, hide = true, value_delimiter = ',', value_parser = tgi_adapter)]
    lora_adapters: Vec<AdapterEntry>,
    /// A JSON list of further adapters. The server follows its changes
    #[arg(long, value_name = "FILE")]
    pub lora_modules_file: Option<PathBuf>,
    /// Keep room for adapters, as --lora-modules-file does
    #[arg(long)]
    enable_lora: bool,
    /// The adapters that one batch can have; any more take turns [default: 4; with only --lora-modules, their number up
    /// to 8]
    #[arg(long, value_name = "N")]
    max_loras: Option<u32>,
    /// The highest rank of an adapter [default: 64; with only --lora-modules, the highest of theirs]
    #[arg(long, value_name = "N")]
    max_lora_rank: Option<u32>,
}

impl LoraArgs {
    /// Those of the command line.
    pub fn modules(&self) -> impl Iterator<Item = &AdapterEntry> {
        self.lora_modules.iter().chain(&self.lora_adapters)
    }

    /// The room to plan for. `highest_rank` is that of [`Self::modules`].
    pub fn config(&self, highest_rank: Option<u32>) -> Option<LoraConfig> {
        let (is_open, usual) = (self.enable_lora || self.lora_modules_file.is_some(), LoraConfig::default());
        let (slots, rank) = match highest_rank {
            Some(rank) if !is_open => (DEFAULT_MAX_KNOWN_LORAS.min(self.modules().count() as u32), rank),
            None if !is_open && self.max_loras.or(self.max_lora_rank).is_none() => return None,
            _ => (usual.max_loras, usual.max_lora_rank.max(highest_rank.unwrap_or(0))),
        };
        Some(LoraConfig::new(self.max_loras.unwrap_or(slots), self.max_lora_rank.unwrap_or(rank)))
    }
}

/// `NAME=MODEL`, or vLLM's JSON.
fn vllm_module(text: &str) -> Result<AdapterEntry, String> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Module {
        name: String,
        path: String,
        /// vLLM only reports it, as the adapter's `parent`.
        #[serde(rename = "base_model_name")]
        _parent: Option<String>,
    }
    if text.trim_start().starts_with('{') {
        let Module { name, path, .. } = serde_json::from_str(text).map_err(|error| error.to_string())?;
        return entry(&name, &path, None);
    }
    let (name, model) = text.split_once('=').ok_or("it must be NAME=MODEL")?;
    entry(name, model, None)
}

/// `NAME[=MODEL][@REVISION]`. Without a model, the name is an id on the hub.
fn tgi_adapter(text: &str) -> Result<AdapterEntry, String> {
    // An OCI reference may end in `@` and a digest.
    let (named, revision) = text.trim().rsplit_once('@').filter(|_| !text.contains("://")).unzip();
    let named = named.unwrap_or(text.trim());
    let (name, model) = named.split_once('=').unwrap_or((named, named));
    entry(name, model, revision)
}

fn entry(name: &str, model: &str, revision: Option<&str>) -> Result<AdapterEntry, String> {
    if name.is_empty() || model.is_empty() {
        return Err("an adapter needs a name and a model".to_owned());
    }
    Ok(AdapterEntry {
        name: name.into(),
        model: model.into(),
        revision: revision.map(Into::into),
        ..Default::default()
    })
}
