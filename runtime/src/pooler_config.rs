//! Decides whether a model's config.json needs what sentence-transformers' files say about pooling.

use anyhow::Result;
use shardwright_loader::ModelFiles;
use shardwright_planner::{ModelConfig, Task};

use crate::cli::{ModelArgs, Sizing};

const MODULES: &str = "modules.json";

pub async fn config_to_serve(files: &ModelFiles, loading: &ModelArgs, sizing: &Sizing) -> Result<String> {
    let config = files.config().await?;
    let generates = ModelConfig::parse(&config).is_ok_and(|own| sizing.task_of(&own) == Task::Generate);
    // Such a model may be in the cache of an earlier release, which never asked for modules.json.
    if generates
        && (sizing.task.is_some()
            || is_pinned_and_cached_without_modules(files, loading)
            || !files.is_known_to_have(MODULES).await?)
    {
        return Ok(config);
    }
    files.config_with_pooler().await
}

/// A commit whose weights are cached starts with no request to the hub. modules.json is fetched before the weights, so
/// it is in the cache if it exists.
fn is_pinned_and_cached_without_modules(files: &ModelFiles, loading: &ModelArgs) -> bool {
    let is_pinned = files.commit().is_some_and(|commit| loading.revision.as_deref() == Some(commit));
    is_pinned && files.holds_weights() && !files.holds(MODULES)
}
