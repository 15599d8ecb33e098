//! Finds a model's config, tokenizer and weight files, in a folder or on the hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use shardwright_download::Observer;
use shardwright_hub::PinnedConfig;
use shardwright_hub::sentence_transformers::with_pooler_config;
use shardwright_planner::{Plan, modelopt};
use shardwright_storage::is_uri;

use crate::source::{self, ADAPTER_CONFIG, HubOptions, Source};
use crate::{names, storage, text_file};

/// What the progress of an OCI model's compressed layers is reported as, in place of a file's name.
pub const COMPRESSED_LAYERS: &str = "compressed layers";

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
/// The weights' one file and the index of their several files, in each format. The first that a model has is read.
const WEIGHTS: [(&str, &str); 2] =
    [("model.safetensors", "model.safetensors.index.json"), ("pytorch_model.bin", "pytorch_model.bin.index.json")];
const META_WEIGHTS: &str = "consolidated.00.pth";
/// Far above any real file, and low enough that a wrong one cannot use up the memory.
const MAX_TEXT_BYTES: u64 = 32 << 20;
/// The tokenizer grows with the vocabulary, and the index with the number of tensors.
const MAX_LISTING_BYTES: u64 = 256 << 20;

/// A progress callback. It gets the file's name, the bytes so far, and the total if that is known.
type OnDownload = Box<dyn Fn(&str, u64, Option<u64>) + Send + Sync>;

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: BTreeMap<String, String>,
}

pub struct ModelFiles {
    name: String,
    source: Box<dyn Source>,
    /// A commit was asked for, and not a branch.
    is_pinned: bool,
    on_download: OnDownload,
}

impl ModelFiles {
    /// `model` is a hub id, a folder, or an s3:// or oci:// URI.
    pub async fn open(model: &str, options: &HubOptions, on_download: OnDownload) -> Result<Self> {
        let source = match is_uri(model) {
            true => storage::open(model, options, &|done, total| on_download(COMPRESSED_LAYERS, done, total)).await?,
            false => source::open(model, options).await?,
        };
        let is_pinned = source.commit() == Some(options.revision());
        Ok(Self { name: model.to_owned(), source, is_pinned, on_download })
    }

    /// Reads config.json without writing to the download cache. If `may_pool`, it gets its `pooler_config`. `model` may
    /// also be the path of a config.json.
    pub async fn config_only(model: &str, options: &HubOptions, may_pool: bool) -> Result<String> {
        if is_uri(model) {
            let snapshot = storage::without_cache(model, options).await?;
            let read = async |file: String| Ok(snapshot.text(&file).await?);
            return whole_config(model, read(CONFIG.to_owned()).await?.unwrap_or_default(), may_pool, read).await;
        }
        let path = Path::new(model);
        let folder = (path.ends_with(CONFIG) && path.is_file()).then(|| format!("{}.", model.trim_end_matches(CONFIG)));
        let model = folder.as_deref().unwrap_or(model);
        let Some(hub) = &source::hub_to_ask(model, options)? else {
            let files = Self::open(model, options, Box::new(|_, _, _| ())).await?;
            return if may_pool { files.config_with_pooler().await } else { files.config().await };
        };
        let PinnedConfig { commit, json } = hub.config(model, options.revision()).await?;
        whole_config(model, json, may_pool, async |file| Ok(hub.text(model, &commit, &file).await?)).await
    }

    pub fn commit(&self) -> Option<&str> {
        self.source.commit()
    }

    /// config.json, with ModelOpt's settings if those are in a file of their own.
    pub async fn config(&self) -> Result<String> {
        let Some(config) = self.text(CONFIG).await? else { return Err(self.explain_missing(CONFIG).await) };
        if !modelopt::may_apply(&config) || !self.has_modelopt_file().await? {
            return Ok(config);
        }
        Ok(modelopt::merge(&config, self.text(modelopt::FILE).await?.as_deref())?)
    }

    async fn has_modelopt_file(&self) -> Result<bool> {
        // Earlier releases never asked for the file, and their caches must start with no request, unless it is needed.
        if self.is_pinned_and_cached_without(modelopt::FILE) {
            let [(_, index), _] = WEIGHTS;
            let index = if self.holds(index) { self.text(index).await? } else { None };
            if !index.is_some_and(|index| index.contains(".weight_scale")) {
                return Ok(false);
            }
        }
        self.is_known_to_have(modelopt::FILE).await
    }

    /// A commit whose weights are cached starts with no request to the hub. The rare files are fetched before the
    /// weights, so they are in the cache if they exist.
    pub fn is_pinned_and_cached_without(&self, file: &str) -> bool {
        self.is_pinned && self.holds_weights() && !self.holds(file)
    }

    /// config.json, with what sentence-transformers' files say about pooling.
    pub async fn config_with_pooler(&self) -> Result<String> {
        with_pooler_config(self.config().await?, async |file| self.text(&file).await).await
    }

    /// The text of a file, without a byte-order mark. A `.json` file is also checked to be JSON.
    pub async fn text(&self, file: &str) -> Result<Option<String>> {
        let Some(path) = self.fetch(file).await? else { return Ok(None) };
        let is_listing = file == TOKENIZER || WEIGHTS.iter().any(|(_, index)| file == *index);
        let limit = if is_listing { MAX_LISTING_BYTES } else { MAX_TEXT_BYTES };
        text_file::read(&path, limit).map(Some)
    }

    /// Like [`Self::text`], for a file that the model must have.
    pub async fn require_text(&self, file: &str) -> Result<String> {
        self.text(file).await?.with_context(|| self.lack_of(file))
    }

    /// A small file that is not text, and that the model must have.
    pub async fn require_bytes(&self, file: &str) -> Result<Vec<u8>> {
        text_file::read_bytes(&self.require(file).await?, MAX_TEXT_BYTES)
    }

    /// An object, or null if there is no such file.
    pub async fn json(&self, file: &str) -> Result<Value> {
        let Some(text) = self.text(file).await? else { return Ok(Value::Null) };
        let value: Value = serde_json::from_str(&text).with_context(|| format!("{file} is not valid JSON"))?;
        ensure!(value.is_object(), "{file} is not a JSON object");
        Ok(value)
    }

    /// Whether the file exists. It is not downloaded.
    pub async fn has(&self, file: &str) -> Result<bool> {
        self.source.has(file).await
    }

    /// Whether the file is on this machine already. The hub is not asked.
    pub fn holds(&self, file: &str) -> bool {
        self.source.holds(file)
    }

    /// Whether the weights, or their index, are on this machine. The rare files are fetched before them.
    pub fn holds_weights(&self) -> bool {
        WEIGHTS.iter().any(|(single_file, index)| self.holds(single_file) || self.holds(index))
    }

    /// For a rare file that earlier releases never asked for, so that their caches do not say whether it exists. Such a
    /// cache must still serve while the hub is down.
    pub async fn is_known_to_have(&self, file: &str) -> Result<bool> {
        if self.source.has_failed() && self.holds_weights() {
            return Ok(self.holds(file));
        }
        match self.source.has(file).await {
            Err(error) if matches!(error.downcast_ref(), Some(shardwright_hub::Error::Unreachable { .. })) => {
                tracing::warn!("going on as if {} had no {file}: {error}", self.name);
                Ok(false)
            }
            found => found,
        }
    }

    /// Lists the weights' files that hold what `plan` loads, without downloading them.
    pub async fn weight_names(&self, plan: &Plan) -> Result<BTreeSet<String>> {
        for (single_file, index) in WEIGHTS {
            if self.source.has(single_file).await? {
                return Ok([single_file.to_owned()].into());
            }
            if let Some(text) = self.text(index).await? {
                return names_in_index(index, &text, plan);
            }
        }
        let [(safetensors, _), (pickle, _)] = WEIGHTS;
        Err(self.explain_missing(&format!("{safetensors} or {pickle}, nor the index of either")).await)
    }

    pub async fn require(&self, file: &str) -> Result<PathBuf> {
        self.fetch(file).await?.with_context(|| self.lack_of(file))
    }

    pub(crate) async fn require_observed(&self, file: &str, observer: &dyn Observer) -> Result<PathBuf> {
        self.source.fetch(file, observer).await?.with_context(|| self.lack_of(file))
    }

    async fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        self.source.fetch(file, &|done, total| self.report(file, done, total)).await
    }

    pub(crate) fn report(&self, file: &str, done: u64, total: Option<u64>) {
        (self.on_download)(file, done, total);
    }

    /// The message for a file that the model must have, and does not.
    pub fn lack_of(&self, file: &str) -> String {
        let place = if self.source.is_offline() { " in the cache, and HF_HUB_OFFLINE allows no download" } else { "" };
        format!("{} has no {file}{place}", self.name)
    }

    /// The error for a missing file. It recognises two common mistakes: an adapter, and weights in Meta's layout.
    async fn explain_missing(&self, wanted: &str) -> anyhow::Error {
        let lack = self.lack_of(wanted);
        if self.source.has(ADAPTER_CONFIG).await.unwrap_or(false) {
            return anyhow::anyhow!(
                "{lack}: it holds only an adapter. Serve its base model, and give this in --lora-modules"
            );
        }
        if self.source.has(META_WEIGHTS).await.unwrap_or(false) {
            return anyhow::anyhow!("{lack}: it holds Meta's own layout ({META_WEIGHTS}). Convert it to transformers'");
        }
        anyhow::anyhow!(lack)
    }
}

fn names_in_index(file: &str, text: &str, plan: &Plan) -> Result<BTreeSet<String>> {
    let index: Index = serde_json::from_str(text).with_context(|| format!("{file} has no valid `weight_map`"))?;
    let names = BTreeSet::from_iter(index.weight_map.values().cloned());
    ensure!(!names.is_empty(), "{file} lists no files");
    for name in &names {
        let is_within = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_within && !name.is_empty(), "{file} lists {name:?}, which is not a file of the model");
    }
    Ok(if plan.nodes() == 1 { names } else { names::files_of_stage(index.weight_map, &plan.ranks()[0].weights) })
}

/// Reads a file that stands in for one of the model's, with the checks of [`ModelFiles::text`].
pub fn read_text_file(path: &Path) -> Result<String> {
    text_file::read(path, MAX_TEXT_BYTES)
}

/// Adds ModelOpt's and the pooler's files to `json`, a config.json. `read` gives the text of one, if the model has it.
async fn whole_config<F>(model: &str, json: String, may_pool: bool, read: impl Fn(String) -> F) -> Result<String>
where
    F: Future<Output = Result<Option<String>>>,
{
    let config = text_file::decode(CONFIG, json.into()).with_context(|| format!("cannot use {CONFIG} of {model}"))?;
    let settings = if modelopt::may_apply(&config) { read(modelopt::FILE.to_owned()).await? } else { None };
    let config = modelopt::merge(&config, settings.as_deref())?;
    if may_pool { with_pooler_config(config, read).await } else { Ok(config) }
}
