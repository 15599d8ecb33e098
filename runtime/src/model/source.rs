//! A folder or a hub repo, behind one way to ask for a file.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use shardwright_hub::{Cache, Hub, Progress, Snapshot};

use crate::status::Status;

const DEFAULT_REVISION: &str = "main";
const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const PICKLES: [&str; 3] = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.00.pth"];

pub struct Source {
    name: String,
    place: Place,
    status: Arc<Status>,
}

enum Place {
    Folder(PathBuf),
    Hub(Box<Snapshot>),
}

impl Source {
    pub async fn open(model: &str, revision: Option<&str>, status: Arc<Status>) -> Result<Self> {
        let place = match as_folder(model, revision)? {
            Some(folder) => Place::Folder(folder),
            None => {
                let (hub, revision) = (Hub::from_env()?, revision.unwrap_or(DEFAULT_REVISION));
                Place::Hub(Box::new(hub.snapshot(&Cache::from_env(), model, revision).await?))
            }
        };
        Ok(Self { name: model.to_owned(), place, status })
    }

    /// Reads config.json, and stores nothing.
    pub async fn config_only(model: &str, revision: Option<&str>) -> Result<String> {
        match as_folder(model, revision)? {
            Some(_) => Self::open(model, revision, Arc::default()).await?.config().await,
            None => Ok(Hub::from_env()?.config(model, revision.unwrap_or(DEFAULT_REVISION)).await?.json),
        }
    }

    pub fn commit(&self) -> Option<&str> {
        match &self.place {
            Place::Folder(_) => None,
            Place::Hub(snapshot) => Some(snapshot.commit()),
        }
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

    /// The names of the safetensors files. None is downloaded yet.
    pub async fn weight_names(&self) -> Result<BTreeSet<String>> {
        if self.has(SINGLE_FILE).await? {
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
        match &self.place {
            // A link that leads nowhere is kept, so that reading it says what is wrong.
            Place::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.symlink_metadata().is_ok())),
            Place::Hub(snapshot) => {
                Ok(snapshot.fetch(file, &|Progress { done, total }| self.status.advance(file, done, total)).await?)
            }
        }
    }

    async fn has(&self, file: &str) -> Result<bool> {
        match &self.place {
            Place::Folder(_) => Ok(self.fetch(file).await?.is_some()),
            Place::Hub(snapshot) => Ok(snapshot.has(file).await?),
        }
    }

    /// Says what the source holds instead of `wanted`, where that is a known mistake.
    async fn explain_missing(&self, wanted: &str) -> anyhow::Error {
        let lack = format!("{} has no {wanted}", self.name);
        if self.has("adapter_config.json").await.unwrap_or(false) {
            return anyhow::anyhow!(
                "{lack}: it holds only an adapter. Merge that into its base model, and serve the result"
            );
        }
        for pickle in PICKLES {
            if self.has(pickle).await.unwrap_or(false) {
                return anyhow::anyhow!(
                    "{lack}: it holds pickled weights ({pickle}), which can run code and are never loaded. \
                     Convert them to safetensors"
                );
            }
        }
        anyhow::anyhow!(lack)
    }
}

fn as_folder(model: &str, revision: Option<&str>) -> Result<Option<PathBuf>> {
    let path = Path::new(model);
    if path.is_dir() {
        ensure!(revision.is_none(), "--revision is for a hub id, and {model} is a folder");
        return Ok(Some(path.to_owned()));
    }
    if path.exists() {
        bail!("{model} is a file; give the folder that holds config.json and the safetensors files");
    }
    ensure!(!model.starts_with(['/', '.', '~']), "there is no folder {model}");
    Ok(None)
}
