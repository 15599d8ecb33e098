//! Decides whether a model's config.json needs what sentence-transformers' files say about pooling.

use anyhow::Result;
use shardwright_loader::ModelFiles;
use shardwright_planner::{ModelConfig, Task};

use crate::cli::Sizing;

const MODULES: &str = "modules.json";

pub async fn config_to_serve(files: &ModelFiles, sizing: &Sizing) -> Result<String> {
    let config = files.config().await?;
    let generates = ModelConfig::parse(&config).is_ok_and(|own| sizing.task_of(&own) == Task::Generate);
    // Such a model may be in the cache of an earlier release, which never asked for modules.json.
    if generates
        && (sizing.task.is_some()
            || files.is_pinned_and_cached_without(MODULES)
            || !files.is_known_to_have(MODULES).await?)
    {
        return Ok(config);
    }
    files.config_with_pooler().await
}
