//! From a model's name to an engine that is ready.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use shardwright_api::{PoolingConfig, PoolingFiles, Service};
use shardwright_engine::{Engine, Failure, Metrics};
use shardwright_hub::sentence_transformers::transformer_config;
use shardwright_loader::{COMPRESSED_LAYERS, ModelFiles, WeightDownloads, WeightSource};
use shardwright_planner::{Plan, Task};
use shardwright_text::{TextConfig, TextProcessor};
use shardwright_worker::startup::{Collective, GpuMemorySample, Host, ReadyReplica, start_replica};
use shardwright_worker::{Phase, Status};

use crate::cli::ServeArgs;
use crate::{overrides, pooler_config};

/// All that can be refused cheaply is refused before the weights are downloaded.
pub async fn start(
    arguments: Arc<ServeArgs>,
    status: Arc<Status>,
    metrics: Arc<Metrics>,
) -> Result<(Service, Failure)> {
    let text_config = TextConfig {
        chat_template: overrides::chat_template(&arguments.loading)?,
        tool_format: arguments.tool_call_parser,
        reasoning_format: arguments.reasoning_parser,
    };
    let downloads = status.clone();
    let on_download = Box::new(move |file: &str, done, total: Option<u64>| {
        if let Some(total) = total.filter(|_| file == COMPRESSED_LAYERS) {
            downloads.advance_weights(done, total);
        }
        downloads.advance(file, done, total);
    });
    let files = ModelFiles::open(&arguments.model, &arguments.loading.hub_options(), on_download).await?;
    let config = pooler_config::config_to_serve(&files, &arguments.sizing).await?;
    let mut model = overrides::model_config(&config, &arguments.loading)?;
    model.task = arguments.sizing.task_of(&model);
    let (host, plan) = {
        let arguments = arguments.clone();
        off_the_runtime(move || Host::find_and_plan(&arguments.host_config(), &model, &arguments.sizing.request()))
            .await?
    };
    let weight_names = if arguments.random_weights { Default::default() } else { files.weight_names().await? };

    status.enter(Phase::Downloading);
    let text = TextProcessor::load(&files, plan.model().vocab as usize, &text_config).await?;
    let defaults = overrides::request_defaults(&files, &plan, &text, &arguments).await?;
    let pooling = pooling(&files, &config, &plan, &text).await?;
    let overall = status.clone();
    let (downloads, downloading) =
        WeightDownloads::start(&files, &weight_names, move |done, total| overall.advance_weights(done, total));

    let commit = files.commit().map(str::to_owned);
    let starting = off_the_runtime(move || {
        let weights = if arguments.random_weights {
            tracing::warn!("the weights are random, so the output is nonsense");
            WeightSource::Random
        } else {
            WeightSource::Downloading(downloads)
        };
        let gauges = metrics.clone();
        let ready = start_replica(&host, plan, weights, &status, move |sample| record(&gauges, sample))?;
        tracing::info!("{}", ready.plan.describe(&host.hardware()));
        let (info, ReadyReplica { replica, plan, .. }) = (info(&arguments, commit, &host, &ready), ready);
        if let Some(collective) = host.collective() {
            metrics.collective.with_label_values(&[collective.mode()]).set(1);
        }
        let (engine, failure) = Engine::start(replica, &plan, arguments.max_queued_requests, metrics)?;
        Ok((Service { engine, text: Arc::new(text), plan, info, defaults, pooling }, failure))
    });
    // A failed download fails the ranks' reads too, so its error, which is the cause, goes first.
    tokio::try_join!(biased; downloading, starting).map(|((), started)| started)
}

async fn pooling(files: &ModelFiles, config: &str, plan: &Plan, text: &TextProcessor) -> Result<Option<PoolingConfig>> {
    if plan.task() == Task::Generate {
        return Ok(None);
    }
    let files = PoolingFiles {
        config: serde_json::from_str(config)?,
        transformer: transformer_config(&async |file| files.text(&file).await).await?,
        library: files.json("config_sentence_transformers.json").await?,
    };
    PoolingConfig::new(&files, plan, text).map(Some)
}

/// What `/info` answers.
fn info(arguments: &ServeArgs, commit: Option<String>, host: &Host, ready: &ReadyReplica) -> Value {
    let ReadyReplica { plan, gpus, matmul, warmup, .. } = ready;
    let shares_context = plan.task() == Task::Generate && !plan.model().is_encoder_decoder();
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "model": arguments.model,
        "commit": commit,
        "randomWeights": arguments.random_weights,
        "device": host.device_name(),
        "collective": host.collective().map(Collective::name),
        "collectiveMode": host.collective().map(Collective::mode),
        "plan": {
            "task": plan.task(),
            "nodes": plan.nodes(),
            "shards": plan.shards(),
            "dtype": plan.model().dtype.name(),
            "weights": plan.model().weight_format(),
            "kvCacheDtype": plan.model().kv_cache_dtype,
            "kvCacheTokens": plan.kv_cache_tokens(),
            "maxContextTokens": plan.max_context_tokens(),
            "maxBatchTokens": plan.max_batch_tokens(),
            "maxBatchSequences": plan.max_batch_sequences(),
            "hostMemoryBytes": plan.host_memory(),
            "ranks": plan.memory().collect::<Vec<_>>(),
            "message": plan.describe(&host.hardware()),
        },
        "gpus": gpus,
        "matmul": matmul,
        "warmup": warmup,
        // Clients of TGI read these.
        "model_id": arguments.model,
        "max_total_tokens": plan.max_context_tokens(),
        "max_input_tokens": plan.max_context_tokens() - u64::from(shares_context),
    })
}

fn record(metrics: &Metrics, GpuMemorySample { uuid, rank, used_bytes, total_bytes }: GpuMemorySample) {
    let labels = [uuid.to_owned(), rank.to_string()];
    metrics.gpu_memory_used.with_label_values(&labels).set(used_bytes as i64);
    metrics.gpu_memory_total.with_label_values(&labels).set(total_bytes as i64);
}

/// Keeps the probes and the signals answered while `work` blocks.
async fn off_the_runtime<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
