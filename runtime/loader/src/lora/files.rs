//! Fetches an adapter from any source, and tells a fault of the source from one of the adapter.

use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use shardwright_planner::{Bytes, ModelConfig};
use shardwright_storage::{ErrorKind, is_uri};
use tokio::sync::{Notify, Semaphore};

use super::adapter::{LoraAdapter, TemporaryFileError};
use super::base::LoraBase;
use super::config::PeftConfig;
use crate::source::{self, ADAPTER_CONFIG, HubOptions, Source};
use crate::stored_tensor::RemainingTensors;
use crate::weight_file::WeightFile;
use crate::{storage, text_file};

/// The first that an adapter has is read.
const WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
const MAX_CONFIG_BYTES: u64 = 1 << 20;
/// For 20,000 tensors. It is parsed while the model serves, in the memory that the plan has for that.
const MAX_HEADER_BYTES: u64 = 4 << 20;
/// The config of an adapter's base is only a further check, so it is not waited for long.
const BASE_CONFIG_TIMEOUT: Duration = Duration::from_secs(5);

/// One at a time, which bounds their memory and leaves the other cores to the model.
static CONVERSIONS: Semaphore = Semaphore::const_new(1);

#[derive(Debug, thiserror::Error)]
pub enum AdapterError {
    /// Its files could not be had. A later try may succeed.
    #[error("{0:#}")]
    Unavailable(anyhow::Error),
    /// It is for another base, is damaged, or needs what we lack.
    #[error("{0:#}")]
    Refused(anyhow::Error),
}

/// Where an adapter is.
pub struct AdapterSource {
    /// A hub id, a folder, or an s3:// or oci:// URI.
    pub model: String,
    pub options: HubOptions,
}

impl AdapterSource {
    pub async fn config(&self) -> Result<PeftConfig, AdapterError> {
        Ok(self.open().await?.1)
    }

    /// For planning, which writes nothing to the download cache.
    pub async fn config_without_cache(&self) -> Result<PeftConfig, AdapterError> {
        let Self { model, options } = self;
        let text = if is_uri(model) {
            let snapshot = storage::adapter_without_cache(model, options).await.map_err(of_source)?;
            snapshot.text(ADAPTER_CONFIG).await.map_err(anyhow::Error::from)
        } else if let Some(hub) = source::hub_to_ask(model, options).map_err(of_source)? {
            hub.text(model, options.revision(), ADAPTER_CONFIG).await.map_err(anyhow::Error::from)
        } else {
            return self.config().await;
        };
        let text = text.and_then(|text| text.with_context(|| self.lack_of(ADAPTER_CONFIG))).map_err(of_source)?;
        parse(text_file::decode(ADAPTER_CONFIG, text.into()))
    }

    /// Also returns the commit that was read, if the source has commits.
    pub async fn load(&self, base: &Arc<LoraBase>) -> Result<(LoraAdapter, Option<String>), AdapterError> {
        let (source, config) = self.open().await?;
        base.check_rank(config.max_rank()).map_err(AdapterError::Refused)?;
        if let Some(name) = config.base.as_ref().filter(|name| **name != base.name) {
            match self.config_of_base(name, base).await {
                Some(other) => base.check_is_like(name, &other).map_err(AdapterError::Refused)?,
                None => tracing::debug!("the config of {name} cannot be read"),
            }
            tracing::info!("{} was trained on {name}, which is taken to have the weights of {}", self.model, base.name);
        }
        let path = self.fetch(&*source, &WEIGHTS, base.max_file_bytes()).await?;
        let (base, permit, commit) = (base.clone(), CONVERSIONS.acquire().await, source.commit().map(str::to_owned));
        let converted = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            let file = WeightFile::open(&path).map(|file| file.with_header_limit(MAX_HEADER_BYTES));
            // A file in a folder may still be being copied.
            let of_file = if commit.is_none() { AdapterError::Unavailable } else { of_reading };
            let tensors = file.and_then(|file| RemainingTensors::list(vec![file])).map_err(of_file)?;
            let modules = base.modules(&config, tensors).map_err(AdapterError::Refused)?;
            Ok((LoraAdapter::convert(modules, base.dtype()).map_err(of_reading)?, commit))
        });
        converted.await.unwrap_or_else(|error| Err(AdapterError::Refused(error.into())))
    }

    async fn open(&self) -> Result<(Box<dyn Source>, PeftConfig), AdapterError> {
        let source = match is_uri(&self.model) {
            true => storage::open_adapter(&self.model, &self.options).await,
            false => source::open_adapter(&self.model, &self.options).await,
        };
        let source = source.map_err(of_source)?;
        let path = self.fetch(&*source, &[ADAPTER_CONFIG], u64::MAX).await?;
        // Its regular expressions may take a while to compile.
        let config = tokio::task::spawn_blocking(move || parse(text_file::read(&path, MAX_CONFIG_BYTES))).await;
        Ok((source, config.map_err(|error| AdapterError::Refused(error.into()))??))
    }

    /// The first of `files` that it has. A download of over `max_bytes` is given up, since it could fill the disk.
    async fn fetch(&self, source: &dyn Source, files: &[&str], max_bytes: u64) -> Result<PathBuf, AdapterError> {
        let is_too_large = Notify::new();
        let observer = |done: u64, total: Option<u64>| {
            if total.unwrap_or(done) > max_bytes {
                is_too_large.notify_one();
            }
        };
        for file in files {
            let fetched = tokio::select! {
                biased;
                () = is_too_large.notified() => {
                    let problem = anyhow!("its {file} is over {}, more than any adapter that fits the plan", Bytes(max_bytes));
                    return Err(AdapterError::Refused(problem));
                }
                fetched = source.fetch(file, &observer) => fetched.map_err(of_source)?,
            };
            if let Some(path) = fetched {
                return Ok(path);
            }
        }
        Err(AdapterError::Unavailable(anyhow!(self.lack_of(&files.join(" or ")))))
    }

    fn lack_of(&self, file: &str) -> String {
        format!("{} has no {file}, which PEFT saves for an adapter", self.model)
    }

    /// The hub is asked only if it is in use anyway, for the adapter or for the served model.
    async fn config_of_base(&self, name: &str, base: &LoraBase) -> Option<ModelConfig> {
        let is_on_hub = |model: &str| !is_uri(model) && !Path::new(model).exists();
        let json = if Path::new(name).is_dir() {
            text_file::read(&Path::new(name).join("config.json"), MAX_CONFIG_BYTES).ok()?
        } else if is_on_hub(&self.model) || is_on_hub(&base.name) {
            let hub = self.options.hub().ok()?;
            tokio::time::timeout(BASE_CONFIG_TIMEOUT, hub.config(name, "main")).await.ok()?.ok()?.json
        } else {
            return None;
        };
        ModelConfig::parse(&json).ok()
    }
}

fn parse(text: Result<String>) -> Result<PeftConfig, AdapterError> {
    PeftConfig::parse(&text.map_err(of_reading)?).context(ADAPTER_CONFIG).map_err(AdapterError::Refused)
}

/// What the operating system reports, such as a failure of a network file system, may pass.
fn of_reading(error: anyhow::Error) -> AdapterError {
    let is_of_system = |cause: &(dyn Error + 'static)| cause.downcast_ref().and_then(io::Error::raw_os_error).is_some();
    let may_pass = error.is::<TemporaryFileError>() || error.chain().any(is_of_system);
    if may_pass { AdapterError::Unavailable(error) } else { AdapterError::Refused(error) }
}

fn of_source(error: anyhow::Error) -> AdapterError {
    let is_final = matches!(error.downcast_ref(), Some(shardwright_hub::Error::InvalidId { .. }))
        || error.downcast_ref::<shardwright_storage::Error>().is_some_and(|error| error.kind == ErrorKind::Unsupported);
    if is_final { AdapterError::Refused(error) } else { AdapterError::Unavailable(error) }
}
