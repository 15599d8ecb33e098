//! `shardwright-operator explain`: the verdict for each pool of the live cluster. It only reads.

mod manifest;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use futures::channel::mpsc;
use kube::api::DynamicObject;
use kube::{Api, Client, ResourceExt};
use shardwright_crds::{Device, InspectedSource};
use shardwright_hub::Hub;
use shardwright_planner::{Hardware, Task};

use crate::claim::Claim;
use crate::fleet::Fleet;
use crate::inspect::folder;
use crate::observe::{ModelFacts, Observed, models};
use crate::planning::{PlanInput, PoolRanking, PoolVerdict};
use crate::reason::Cause;
use crate::source::{self, Clients, ConfigAccess};
use crate::watch::Watch;

const ONLY_A_POD: &str = "only a pod could read the model; give a copy of its JSON files with --model-folder";

#[derive(Args)]
pub struct Arguments {
    /// A manifest with one or more InferenceModels, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    filename: PathBuf,

    /// For a manifest that names none [default: the context's]
    #[arg(short, long)]
    namespace: Option<String>,

    /// A local folder with the model's config.json and any files of sentence-transformers, to read instead of the source
    #[arg(long, value_name = "FOLDER")]
    model_folder: Option<PathBuf>,

    /// The operator's image for edited models, whose age decides the sizing rules [default: the model's current one]
    #[arg(long, value_name = "IMAGE")]
    runtime_image: Option<String>,
}

/// The report, and whether every model fits.
pub async fn run(arguments: &Arguments, client: Client, hub: &Hub) -> Result<(String, bool)> {
    let file = &arguments.filename;
    let manifests = text(file)
        .and_then(|yaml| manifest::models(&yaml))
        .with_context(|| format!("cannot use {}", file.display()))?;
    let watch = Watch::start(client.clone(), None, mpsc::unbounded().0).await?;
    let (mut reports, mut all_fit) = (Vec::new(), true);
    for mut model in manifests {
        let namespace = arguments.namespace.as_deref().unwrap_or(client.default_namespace());
        model.metadata.namespace.get_or_insert_with(|| namespace.to_owned());
        let model = with_live_status(model, &client).await?;
        let observed = Observed::new(model, &watch.cache());
        let (report, fits) = explain(&observed, arguments, &client, hub, &watch).await.context(observed.key.clone())?;
        reports.push(report);
        all_fit &= fits;
    }
    Ok((reports.join("\n"), all_fit))
}

fn text(file: &Path) -> Result<String> {
    let source: Box<dyn Read> =
        if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    Ok(io::read_to_string(source)?)
}

/// If the model already exists, its current plan and its measurements affect the verdict.
async fn with_live_status(mut model: DynamicObject, client: &Client) -> Result<DynamicObject> {
    let live = models(client, &model.namespace().unwrap_or_default()).get_opt(&model.name_any()).await?;
    model.data["status"] = live.as_ref().map(|live| live.data["status"].clone()).unwrap_or_default();
    for (key, value) in live.and_then(|live| live.metadata.annotations).unwrap_or_default() {
        model.annotations_mut().entry(key).or_insert(value);
    }
    Ok(model)
}

async fn explain(
    observed: &Observed,
    arguments: &Arguments,
    client: &Client,
    hub: &Hub,
    watch: &Watch,
) -> Result<(String, bool)> {
    let spec = observed.spec.as_ref().map_err(|error| anyhow!("the spec cannot be read: {error}"))?;
    let source = source::of(&spec.model)?;
    let claim = Claim::get(source.claim(), spec.replicas, client, observed.namespace()).await;
    let claim = claim.map_err(|unplanned| unplanned.cause)?;
    let facts = ModelFacts::of(observed);
    let current_image = observed.status.plan.as_ref().map(|plan| plan.runtime_image.as_str());
    let input = PlanInput {
        key: &observed.key,
        spec,
        source,
        replan: observed.replan(),
        claim: claim.as_ref(),
        current_plan: observed.status.plan.as_ref(),
        measurements: &facts.measurements,
        default_image: arguments.runtime_image.as_deref().or(current_image).unwrap_or_default(),
        legacy_image: facts.legacy_runtime_image.as_deref(),
    };
    let known = facts.source.as_ref().filter(|known| known.digest == input.source_digest());
    let clients = Clients {
        hub: hub.clone(),
        secrets: Api::namespaced(client.clone(), observed.namespace()),
        env: spec.pod.env.clone(),
    };
    let access = source.config_access(input.pinned_commit(), input.reads_pooler(), clients);
    let config = match (&arguments.model_folder, known, access) {
        (Some(path), ..) => folder::read(path, input.reads_pooler()).await?,
        (None, Some(known), _) => known.config.clone(),
        (None, None, ConfigAccess::Remote(fetch)) => match fetch.await {
            Err(cause) if cause == source::needs_job() => bail!(ONLY_A_POD),
            fetched => fetched?.config,
        },
        (None, None, ConfigAccess::Job) => bail!(ONLY_A_POD),
    };
    let inspected = InspectedSource { digest: String::new(), commit: None, config };
    Ok(report(&input, &inspected, &watch.cache().fleet)?)
}

fn report(input: &PlanInput, source: &InspectedSource, fleet: &Fleet) -> Result<(String, bool), Cause> {
    let (config, on_cpu) = input.check(source)?;
    if input.spec.device == Device::Cpu {
        return Ok((format!("{}: {}\n", input.key, on_cpu.describe(&Hardware::Cpu)), true));
    }
    let ranking = PoolRanking::new(input, &config, fleet)?;
    let choice = ranking.choice(input);
    let mut lines = vec![match &choice {
        Ok((chosen, layout)) => {
            let verb = if layout.task() == Task::Generate { "run".to_owned() } else { layout.task().to_string() };
            format!("{} would {verb} on {} × {}.", input.key, layout.shards(), chosen.pool.node.gpu.product)
        }
        Err(cause) if ranking.verdicts.is_empty() => format!("{} would be rejected: {cause}", input.key),
        Err(cause) => format!("{} would be rejected: {}.", input.key, cause.reason.name()),
    }];
    lines[0] += input.version_remark();
    for verdict in &ranking.verdicts {
        let is_chosen = choice.as_ref().is_ok_and(|(chosen, _)| std::ptr::eq(*chosen, verdict));
        lines.push(format!("\n{} {}\n  {}", if is_chosen { '*' } else { '-' }, heading(verdict), verdict.describe()));
    }
    if !ranking.verdicts.is_empty() {
        lines.extend(ranking.left_out.iter().map(|exclusion| format!("\n- Left out: GPU nodes that {exclusion}.")));
    }
    Ok((lines.join("\n") + "\n", choice.is_ok()))
}

fn heading(verdict: &PoolVerdict) -> String {
    let (pool, nodes) = (&verdict.pool, verdict.pool.members.len());
    let state = match (&verdict.layout, verdict.room) {
        (Err(_), _) => "can never fit".to_owned(),
        _ if nodes == 0 => "fits, but would wait for a node".to_owned(),
        (_, 0) => "fits, but would wait for free GPUs".to_owned(),
        (_, room) => format!("fits; replicas that the free GPUs hold: {room}"),
    };
    format!("{} (nodes: {nodes}, GPUs for one replica: up to {}): {state}", pool.node.gpu.product, pool.node.count)
}
