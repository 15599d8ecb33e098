//! From a model's name to an engine that is ready, or to a worker that is.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::future::OptionFuture;
use shardwright_api::{Adapters, PoolingConfig, PoolingFiles, Service};
use shardwright_engine::{Engine, Failure, Metrics};
use shardwright_hub::sentence_transformers::transformer_config;
use shardwright_loader::{COMPRESSED_LAYERS, ModelFiles, WeightDownloads, WeightSource};
use shardwright_planner::{Plan, Task};
use shardwright_text::{TextConfig, TextProcessor};
use shardwright_worker::group::{Group, Identity, Rendezvous};
use shardwright_worker::startup::{Checkpoints, GpuMemorySample, Host, ReadyReplica, StepTimes, start_replica};
use shardwright_worker::{Phase, Replica, Status};

use crate::cli::ServeArgs;
use crate::draft::{self, DraftModel};
use crate::info::{NOT_OVER_NODES, info, speculation_info};
use crate::{adapters, nodes, overrides, pooler_config};

pub enum Started {
    /// A process that is alone leads too.
    Leader(Box<Service>, Failure),
    Worker(Replica),
}

/// All that can be refused cheaply is refused before the weights are downloaded.
pub async fn start(
    arguments: Arc<ServeArgs>,
    group: Arc<Group>,
    status: Arc<Status>,
    metrics: Arc<Metrics>,
    served_adapters: Arc<Adapters>,
) -> Result<Started> {
    let (allowed_nodes, node_rank) = (arguments.nodes.allowed()?, group.node_rank);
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
    let asked = adapters::room(&arguments.lora, &arguments.loading, true).await?;
    model.lora = if arguments.plan.is_some() { arguments.sizing.lora } else { asked };
    let speculation = arguments.speculation.resolve(arguments.sizing.speculation)?;
    ensure!(speculation.is_some() || !arguments.always_speculate, "--always-speculate needs --speculation");
    let is_planned = arguments.plan.is_none() || arguments.sizing.speculation.is_some();
    ensure!(speculation.is_none() || is_planned, "the plan document has no room for --draft-model");
    let (model, draft_model) = draft::serve_with(model, speculation, &arguments.loading).await?;
    let asked_to_speculate = model.speculation();
    let (host, plan) = {
        let (host_config, request) = (arguments.host_config(), arguments.sizing.request());
        off_the_runtime(move || Host::find_and_plan(&host_config, &model, &request, allowed_nodes, node_rank)).await?
    };
    let mut draft_model = draft_model.filter(|_| plan.speculation().is_some());
    if plan.speculation() != asked_to_speculate {
        tracing::warn!("there is no speculation: {NOT_OVER_NODES}");
    }
    let rendezvous = (plan.nodes() > 1).then(|| rendezvous(&arguments, &files, &config, &plan)).transpose()?;
    let own_plan = plan.of_stage(node_rank as usize);
    let weight_names =
        if arguments.random_weights { Default::default() } else { files.weight_names(&own_plan).await? };

    status.enter(Phase::Downloading);
    // A worker sees only token ids, and gets its part of each adapter from the leader.
    let (mut for_requests, mut adapters_tried) = (None, None);
    if group.is_leader() {
        let text = TextProcessor::load(&files, plan.model().vocab as usize, &text_config).await?;
        if let Some(draft_model) = &mut draft_model {
            draft_model.check(&plan, &text, !arguments.random_weights).await?;
        }
        let defaults = overrides::request_defaults(&files, &plan, &text, &arguments).await?;
        for_requests = Some((pooling(&files, &config, &plan, &text).await?, defaults, text));
        adapters_tried = Some(adapters::start(&arguments, &plan, served_adapters).await?);
    }
    let overall = status.clone();
    let (downloads, downloading) =
        WeightDownloads::start(&files, &weight_names, move |done, total| overall.advance_weights(done, total));
    let (draft_downloads, downloading_draft) = draft_model.as_ref().map(DraftModel::download).unzip();

    let draft_identity = draft_model.as_ref().map(DraftModel::identity);
    let commit = files.commit().map(str::to_owned);
    let starting = off_the_runtime(move || {
        let weights = if arguments.random_weights {
            tracing::warn!("the weights are random, so the output is nonsense");
            Checkpoints { model: WeightSource::Random, draft_model: draft_downloads.map(|_| WeightSource::Random) }
        } else {
            let draft_files = draft_downloads.map(|downloads| downloads.finish()).transpose()?;
            Checkpoints {
                model: WeightSource::Downloading(downloads),
                draft_model: draft_files.map(WeightSource::Files),
            }
        };
        let gauges = metrics.clone();
        let ready =
            start_replica(&host, plan, weights, &group, rendezvous, &status, move |sample| record(&gauges, sample))?;
        tracing::info!("{}", ready.plan.describe(&host.hardware()));
        let (mut info, ReadyReplica { replica, plan, .. }) = (info(&arguments, commit, &host, &ready), ready);
        let is_adaptive = plan.speculation().is_some() && !arguments.always_speculate;
        let step_times =
            is_adaptive.then(|| StepTimes::measure(&replica, &plan)).transpose().context("cannot time the steps")?;
        if let Some(asked) = asked_to_speculate {
            info["speculation"] = speculation_info(asked, &plan, draft_identity, step_times.as_ref());
        }
        if let Some(collective) = host.collective() {
            metrics.collective.with_label_values(&[collective.mode()]).set(1);
        }
        let Some((pooling, defaults, text)) = for_requests else { return Ok(Started::Worker(replica)) };
        let (engine, failure) = Engine::start(replica, &plan, step_times, arguments.max_queued_requests, metrics)?;
        Ok(Started::Leader(Box::new(Service { engine, text: Arc::new(text), plan, info, defaults, pooling }), failure))
    });
    // A failed download fails the ranks' reads too, so its error, which is the cause, goes first.
    let downloading_draft = async { OptionFuture::from(downloading_draft).await.transpose() };
    let ((), _, started) = tokio::try_join!(biased; downloading, downloading_draft, starting)?;
    if let Some(tried) = adapters_tried {
        tried.await;
    }
    Ok(started)
}

fn rendezvous(arguments: &ServeArgs, files: &ModelFiles, config: &str, plan: &Plan) -> Result<Rendezvous> {
    let ServeArgs { enforce_eager, random_weights, nodes, sizing, .. } = arguments;
    let identity = Identity::new(files.commit(), config, &sizing.request(), plan, *enforce_eager, *random_weights);
    Rendezvous::open(nodes.node_rank, plan.nodes(), nodes.master()?, nodes::group_key()?, identity)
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

fn record(metrics: &Metrics, GpuMemorySample { uuid, rank, used_bytes, total_bytes }: GpuMemorySample) {
    let labels = [uuid.to_owned(), rank.to_string()];
    metrics.gpu_memory_used.with_label_values(&labels).set(used_bytes as i64);
    metrics.gpu_memory_total.with_label_values(&labels).set(total_bytes as i64);
}

/// Keeps the probes and the signals answered while `work` blocks.
pub async fn off_the_runtime<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
