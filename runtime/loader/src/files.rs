//! Finds a model's config, tokenizer and weight files, in a folder or on the hub.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use shardwright_hub::{Hub, Progress};

use crate::source::{self, DEFAULT_REVISION, Source};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const PICKLES: [&str; 3] = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.00.pth"];

/// A progress callback. It gets the file's name, the bytes so far, and the total if that is known.
type OnDownload = Box<dyn Fn(&str, u64, Option<u64>) + Send + Sync>;

pub struct ModelFiles {
    name: String,
    source: Box<dyn Source>,
    on_download: OnDownload,
}

impl ModelFiles {
    /// `model` is a hub id or a folder.
    pub async fn open(model: &str, revision: Option<&str>, on_download: OnDownload) -> Result<Self> {
        Ok(Self { name: model.to_owned(), source: source::open(model, revision).await?, on_download })
    }

    /// Reads config.json without writing to the download cache.
    pub async fn config_only(model: &str, revision: Option<&str>) -> Result<String> {
        match source::as_folder(model, revision)? {
            Some(_) => Self::open(model, revision, Box::new(|_, _, _| ())).await?.config().await,
            None => Ok(Hub::from_env()?.config(model, revision.unwrap_or(DEFAULT_REVISION)).await?.json),
        }
    }

    pub fn commit(&self) -> Option<&str> {
        self.source.commit()
    }

    pub async fn config(&self) -> Result<String> {
        match self.text("config.json").await? {
            Some(config) => Ok(config),
            None => Err(self.explain_missing("config.json").await),
        }
    }

    pub async fn text(&self, file: &str) -> Result<Option<String>> {
        let Some(path) = self.fetch(file).await? else { return Ok(None) };
        let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
    }

    /// Null if there is no such file.
    pub async fn json(&self, file: &str) -> Result<Value> {
        let Some(text) = self.text(file).await? else { return Ok(Value::Null) };
        serde_json::from_str(&text).with_context(|| format!("{file} is not valid JSON"))
    }

    /// Lists the safetensors files without downloading them.
    pub async fn weight_names(&self) -> Result<BTreeSet<String>> {
        if self.source.has(SINGLE_FILE).await? {
            return Ok([SINGLE_FILE.to_owned()].into());
        }
        let index = self.json(INDEX).await?;
        if index.is_null() {
            return Err(self.explain_missing(&format!("{SINGLE_FILE} or {INDEX}")).await);
        }
        let files = index["weight_map"].as_object().with_context(|| format!("{INDEX} has no `weight_map`"))?;
        let within_model = |name: &&str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        let name = |file: &Value| {
            let name = file.as_str().filter(within_model).map(str::to_owned);
            name.with_context(|| format!("{INDEX} lists {file}, which is not a file of the model"))
        };
        files.values().map(name).collect()
    }

    pub async fn require(&self, file: &str) -> Result<PathBuf> {
        self.fetch(file).await?.with_context(|| format!("{} has no {file}", self.name))
    }

    async fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        self.source.fetch(file, &|Progress { done, total }| (self.on_download)(file, done, total)).await
    }

    /// The error for a missing file. It recognises two common mistakes: an adapter, and pickled weights.
    async fn explain_missing(&self, wanted: &str) -> anyhow::Error {
        let lack = format!("{} has no {wanted}", self.name);
        if self.source.has("adapter_config.json").await.unwrap_or(false) {
            return anyhow::anyhow!(
                "{lack}: it holds only an adapter. Merge that into its base model, and serve the result"
            );
        }
        for pickle in PICKLES {
            if self.source.has(pickle).await.unwrap_or(false) {
                return anyhow::anyhow!(
                    "{lack}: it holds pickled weights ({pickle}), which can run code and are never loaded. \
                     Convert them to safetensors"
                );
            }
        }
        anyhow::anyhow!(lack)
    }
}
