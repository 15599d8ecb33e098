//! Brings LoRA adapters to the API. Those of the command line must all load, or the server does not start. Those of
//! `--lora-modules-file` come and go while it runs, and a bad one harms nothing.

mod entry;
mod follower;
mod list_file;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use shardwright_api::{Adapters, ListedAdapter};
use shardwright_loader::LoraBase;
use shardwright_planner::{LoraConfig, MAX_LORA_RANK, Plan};
use shardwright_protocol::{AdapterEntry, AdapterState, MAX_ADAPTERS};
use tokio::sync::oneshot;

use self::entry::{FETCHES, NO_ROOM, report, source};
use self::follower::Follower;
use crate::cli::{ModelArgs, ServeArgs};
use crate::lora_args::LoraArgs;

/// How long a model that is ready waits for the first attempt at each adapter of the file.
const FIRST_ATTEMPTS: Duration = Duration::from_secs(30);

/// The room that the flags ask for. It reads the config of each adapter that they name, and refuses what that shows.
pub async fn room(lora: &LoraArgs, loading: &ModelArgs, uses_cache: bool) -> Result<Option<LoraConfig>> {
    let entries = Vec::from_iter(lora.modules());
    ensure!(entries.len() <= MAX_ADAPTERS, "there can be at most {MAX_ADAPTERS} adapters");
    for (index, AdapterEntry { name, .. }) in entries.iter().enumerate() {
        ensure!(entries[..index].iter().all(|other| other.name != *name), "two adapters have the name {name}");
    }
    let ranks = for_each(entries, async |entry| {
        let source = source(entry, loading.hub_options());
        let rank = if uses_cache { source.config().await } else { source.config_without_cache().await }?.max_rank();
        ensure!(rank <= MAX_LORA_RANK, "its rank is {rank}, and the highest that is supported is {MAX_LORA_RANK}");
        Ok(rank)
    });
    Ok(lora.config(ranks.await?.into_iter().max()))
}

/// Loads the command line's adapters, and starts to follow the file. The future that it returns waits, for a while, until
/// each adapter of the file has been tried once.
pub async fn start(
    arguments: &Arc<ServeArgs>,
    plan: &Plan,
    adapters: Arc<Adapters>,
) -> Result<impl Future<Output = ()> + use<>> {
    let (base, mut taken) =
        (LoraBase::new(&arguments.model, plan).map(Arc::new), arguments.api_config().reserved_names());
    let fixed = for_each(arguments.lora.modules().collect(), async |entry| {
        ensure!(!taken.contains(&entry.name), "that name means the base model");
        let (weights, commit) =
            source(entry, arguments.loading.hub_options()).load(base.as_ref().context(NO_ROOM)?).await?;
        tracing::info!("the adapter {} is ready", entry.name);
        Ok(ListedAdapter { report: report(entry, AdapterState::Ready, commit, None), weights: Some(weights.into()) })
    });
    let fixed = fixed.await?;
    adapters.replace(fixed.iter().cloned());
    let (tried, all_tried) = oneshot::channel::<()>();
    if let Some(file) = arguments.lora.lora_modules_file.clone() {
        taken.extend(fixed.iter().map(|adapter| adapter.report.name.clone()));
        let follower = Follower::new(base, arguments.loading.hub_options(), taken);
        let publish = move |listed: Vec<_>| adapters.replace(fixed.iter().cloned().chain(listed));
        tokio::spawn(follower.follow(file, publish, tried));
    }
    Ok(async {
        if tokio::time::timeout(FIRST_ATTEMPTS, all_tried).await.is_err() {
            tracing::warn!("some adapters are still loading, and the server does not wait for them");
        }
    })
}

/// Stops at the first error, and names its adapter.
async fn for_each<T>(entries: Vec<&AdapterEntry>, run: impl AsyncFn(&AdapterEntry) -> Result<T>) -> Result<Vec<T>> {
    let named = async |entry: &AdapterEntry| {
        run(entry).await.with_context(|| format!("cannot serve the adapter {}", entry.name))
    };
    stream::iter(entries).map(named).buffered(FETCHES).try_collect().await
}
