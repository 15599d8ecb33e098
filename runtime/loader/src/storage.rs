//! `s3://` and `oci://` models, read with this process's own credentials.

use std::path::PathBuf;

use anyhow::{Context, Result};
use futures::FutureExt;
use futures::future::BoxFuture;
use shardwright_download::Observer;
use shardwright_hub::sentence_transformers::with_pooler_config;
use shardwright_planner::modelopt;
use shardwright_storage::{Access, Options, Snapshot};

use crate::source::{HubOptions, Source};
use crate::text_file;

const CONFIG: &str = "config.json";

/// `observer` is told of compressed layers, which are unpacked at once.
pub async fn open(uri: &str, options: &HubOptions, observer: &dyn Observer) -> Result<Box<dyn Source>> {
    let cache = options.cache_folder.clone().or_else(default_cache);
    let cache = cache.context("there is no folder for downloads: give --download-dir, or set HOME")?;
    let options = Options { commit: options.revision.as_deref(), cache: Some(&cache), observer: Some(observer) };
    Ok(Box::new(Snapshot::open(uri, &Access::from_env(), &options).await?))
}

/// Reads config.json, and writes nothing. If `may_pool`, it gets its `pooler_config`.
pub async fn config_only(uri: &str, options: &HubOptions, may_pool: bool) -> Result<String> {
    let options = Options { commit: options.revision.as_deref(), ..Default::default() };
    let snapshot = Snapshot::open(uri, &Access::from_env(), &options).await?;
    let read = async |file: String| anyhow::Ok(snapshot.text(&file).await?);
    let json = read(CONFIG.to_owned()).await?.unwrap_or_default();
    let config = text_file::decode(CONFIG, json.into()).with_context(|| format!("cannot use {CONFIG} of {uri}"))?;
    let settings = if modelopt::may_apply(&config) { read(modelopt::FILE.to_owned()).await? } else { None };
    let config = modelopt::merge(&config, settings.as_deref())?;
    if may_pool { with_pooler_config(config, read).await } else { Ok(config) }
}

/// Not the hub's cache, whose tools expect only repositories there.
fn default_cache() -> Option<PathBuf> {
    let folder = |name| std::env::var_os(name).filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")))?.join("shardwright/models"))
}

impl Source for Snapshot {
    fn fetch<'a>(&'a self, file: &'a str, observer: &'a dyn Observer) -> BoxFuture<'a, Result<Option<PathBuf>>> {
        async { Ok(Snapshot::fetch(self, file, observer).await?) }.boxed()
    }

    fn has<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<bool>> {
        async { Ok(Snapshot::has(self, file)) }.boxed()
    }

    fn holds(&self, file: &str) -> bool {
        Snapshot::holds(self, file)
    }

    fn commit(&self) -> Option<&str> {
        Some(Snapshot::commit(self))
    }
}
