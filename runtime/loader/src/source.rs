//! Where a model's files come from: a folder or the hub. Each implements [`Source`], and [`open`] picks one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use futures::FutureExt;
use futures::future::BoxFuture;
use shardwright_download::Observer;
use shardwright_hub::{Cache, Hub, Snapshot};

pub const ADAPTER_CONFIG: &str = "adapter_config.json";

/// How to read a model from the hub. What is unset comes from the environment.
#[derive(Clone, Default)]
pub struct HubOptions {
    /// Unset, `main`.
    pub revision: Option<String>,
    pub cache_folder: Option<PathBuf>,
    pub token: Option<String>,
    /// These take the place of the process's own, for the hub, S3 and OCI. An empty one counts as unset.
    pub variables: BTreeMap<String, String>,
    /// An adapter's source is not waited for through an outage, since the caller will try again.
    pub fails_fast: bool,
}

impl HubOptions {
    pub(crate) fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }

    pub(crate) fn hub(&self) -> Result<Hub> {
        let hub = Hub::from_env_with(&self.variables)?;
        let hub = if self.fails_fast { hub.with_quick_retries() } else { hub };
        let has_own_token = self.token.is_some() && !self.variables.contains_key("HF_TOKEN");
        Ok(if has_own_token { hub.with_token(self.token.clone()) } else { hub })
    }

    fn cache(&self) -> Cache {
        self.cache_folder.as_ref().map_or_else(Cache::from_env, Cache::at)
    }
}

pub trait Source: Send + Sync {
    /// Downloads the file if need be, and returns its local path. `None` if there is no such file. It is called
    /// for all files of weights at once, in one task.
    fn fetch<'a>(&'a self, file: &'a str, observer: &'a dyn Observer) -> BoxFuture<'a, Result<Option<PathBuf>>>;

    /// Whether the file exists. It is not downloaded.
    fn has<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<bool>>;

    /// Whether the file is on this machine already.
    fn holds(&self, file: &str) -> bool;

    /// The commit that the files are pinned to, if the source has versions.
    fn commit(&self) -> Option<&str>;

    /// Whether it has only what was downloaded earlier.
    fn is_offline(&self) -> bool {
        false
    }

    /// Whether it has failed to answer, and what was downloaded earlier was used in its place.
    fn has_failed(&self) -> bool {
        false
    }
}

pub async fn open(model: &str, options: &HubOptions) -> Result<Box<dyn Source>> {
    Ok(match as_folder(model, options)? {
        Some(folder) => Box::new(Folder(folder)),
        None => Box::new(options.hub()?.snapshot(&options.cache(), model, options.revision()).await?),
    })
}

pub async fn open_adapter(model: &str, options: &HubOptions) -> Result<Box<dyn Source>> {
    Ok(match as_folder(model, options)? {
        Some(folder) => Box::new(Folder(folder)),
        None => Box::new(options.hub()?.adapter_snapshot(&options.cache(), model, options.revision()).await?),
    })
}

struct Folder(PathBuf);

impl Folder {
    /// A broken symlink counts as found, so that reading it gives the real error.
    fn find(&self, file: &str) -> Option<PathBuf> {
        Some(self.0.join(file)).filter(|path| path.symlink_metadata().is_ok())
    }
}

impl Source for Folder {
    fn fetch<'a>(&'a self, file: &'a str, _: &'a dyn Observer) -> BoxFuture<'a, Result<Option<PathBuf>>> {
        async { Ok(self.find(file)) }.boxed()
    }

    fn has<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<bool>> {
        async { Ok(self.find(file).is_some()) }.boxed()
    }

    fn holds(&self, file: &str) -> bool {
        self.find(file).is_some()
    }

    fn commit(&self) -> Option<&str> {
        None
    }
}

impl Source for Snapshot {
    fn fetch<'a>(&'a self, file: &'a str, observer: &'a dyn Observer) -> BoxFuture<'a, Result<Option<PathBuf>>> {
        async { Ok(self.fetch_observed(file, observer).await?) }.boxed()
    }

    fn has<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<bool>> {
        async { Ok(Snapshot::has(self, file).await?) }.boxed()
    }

    fn holds(&self, file: &str) -> bool {
        self.folder().join(file).exists()
    }

    fn commit(&self) -> Option<&str> {
        Some(Snapshot::commit(self))
    }

    fn is_offline(&self) -> bool {
        Snapshot::is_offline(self)
    }

    fn has_failed(&self) -> bool {
        self.hub_failed()
    }
}

/// None if `model` is a folder, or if the hub is offline.
pub fn hub_to_ask(model: &str, options: &HubOptions) -> Result<Option<Hub>> {
    let hub = as_folder(model, options)?.is_none().then(|| options.hub()).transpose()?;
    Ok(hub.filter(|hub| !hub.is_offline()))
}

fn as_folder(model: &str, options: &HubOptions) -> Result<Option<PathBuf>> {
    let path = Path::new(model);
    if path.is_dir() {
        ensure!(options.revision.is_none(), "--revision is for a hub id, and {model} is a folder");
        return Ok(Some(path.to_owned()));
    }
    if path.exists() {
        bail!("{model} is a file; give the folder that holds the config and the weights");
    }
    ensure!(!model.starts_with(['/', '.', '~']), "there is no folder {model}");
    Ok(None)
}
