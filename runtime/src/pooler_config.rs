//! Adds what sentence-transformers' files say about pooling to a model's config.json.

use std::path::Path;

use anyhow::Result;
use shardwright_hub::sentence_transformers::with_pooler_config;
use shardwright_hub::{Cache, Hub};
use shardwright_loader::ModelFiles;
use shardwright_planner::{ModelConfig, Task};

use crate::cli::{ModelArgs, Sizing};

const MODULES: &str = "modules.json";

/// Writes nothing to the download cache.
pub async fn config_to_plan(model: &str, loading: &ModelArgs, sizing: &Sizing) -> Result<String> {
    let options = loading.hub_options();
    let config = ModelFiles::config_only(model, &options).await?;
    if sizing.task == Some(Task::Generate) {
        return Ok(config);
    }
    let hub = (!Path::new(model).is_dir()).then(Hub::from_env).transpose()?.filter(|hub| !hub.is_offline());
    let Some(hub) = hub else {
        let files = &ModelFiles::open(model, &options, Box::new(|_, _, _| ())).await?;
        return with_pooler_config(config, async |file| files.text(&file).await).await;
    };
    let hub = &if options.token.is_some() { hub.with_token(options.token) } else { hub };
    let revision = options.revision.as_deref().unwrap_or("main");
    with_pooler_config(config, async |file| Ok(hub.text(model, revision, &file).await?)).await
}

pub async fn config_to_serve(files: &ModelFiles, model: &str, loading: &ModelArgs, sizing: &Sizing) -> Result<String> {
    let config = files.config().await?;
    let generates = ModelConfig::parse(&config).is_ok_and(|own| sizing.task_of(&own) == Task::Generate);
    // Such a model may be in the cache of an earlier release, which never asked for modules.json.
    if generates
        && (sizing.task.is_some()
            || is_pinned_and_cached_without_modules(files, model, loading).await?
            || !files.is_known_to_have(MODULES).await?)
    {
        return Ok(config);
    }
    with_pooler_config(config, async |file| files.text(&file).await).await
}

/// A commit whose weights are cached starts with no request to the hub. modules.json is fetched before the weights, so
/// it is in the cache if it exists.
async fn is_pinned_and_cached_without_modules(files: &ModelFiles, model: &str, loading: &ModelArgs) -> Result<bool> {
    let Some(commit) = files.commit().filter(|commit| loading.revision.as_deref() == Some(commit)) else {
        return Ok(false);
    };
    let cache = loading.download_dir.as_ref().map_or_else(Cache::from_env, Cache::at);
    let snapshot = Hub::from_env()?.snapshot(&cache, model, commit).await?;
    let has = |file: &str| snapshot.folder().join(file).exists();
    Ok(!has(MODULES) && (has("model.safetensors") || has("model.safetensors.index.json")))
}
