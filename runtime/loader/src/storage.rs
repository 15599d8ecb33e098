//! `s3://` and `oci://` models, read with this process's own credentials.

use std::path::PathBuf;

use anyhow::{Context, Result};
use futures::FutureExt;
use futures::future::BoxFuture;
use shardwright_download::Observer;
use shardwright_storage::{Access, Options, Snapshot};

use crate::source::{HubOptions, Source};

/// `observer` is told of compressed layers, which are unpacked at once.
pub async fn open(uri: &str, options: &HubOptions, observer: &dyn Observer) -> Result<Box<dyn Source>> {
    let (cache, access) = (cache(options)?, access(options));
    let options = Options { commit: options.revision.as_deref(), cache: Some(&cache), observer: Some(observer) };
    Ok(Box::new(Snapshot::open(uri, &access, &options).await?))
}

pub async fn open_adapter(uri: &str, options: &HubOptions) -> Result<Box<dyn Source>> {
    let cache = cache(options)?;
    let own = Options { commit: options.revision.as_deref(), cache: Some(&cache), observer: None };
    Ok(Box::new(Snapshot::open_adapter(uri, &access(options), &own, options.fails_fast).await?))
}

/// For reading its settings. It writes nothing.
pub async fn without_cache(uri: &str, options: &HubOptions) -> Result<Snapshot> {
    let own = Options { commit: options.revision.as_deref(), ..Default::default() };
    Ok(Snapshot::open(uri, &access(options), &own).await?)
}

pub async fn adapter_without_cache(uri: &str, options: &HubOptions) -> Result<Snapshot> {
    let own = Options { commit: options.revision.as_deref(), ..Default::default() };
    Ok(Snapshot::open_adapter(uri, &access(options), &own, true).await?)
}

fn access(options: &HubOptions) -> Access {
    Access::from_env().with(options.variables.clone())
}

fn cache(options: &HubOptions) -> Result<PathBuf> {
    let cache = options.cache_folder.clone().or_else(default_cache);
    cache.context("there is no folder for downloads: give --download-dir, or set HOME")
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
