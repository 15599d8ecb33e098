//! `shardwright-operator explain`: the verdict for each pool of the live cluster. It only reads.

mod changes;
mod checkpoint;
mod manifest;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use futures::channel::mpsc;
use k8s_openapi::api::apps::v1::StatefulSet;
use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client, ResourceExt};
use shardwright_crds::{Device, InferenceModelSpec, InspectedSource};
use shardwright_hub::Hub;
use shardwright_planner::Task;

use crate::adapters;
use crate::build;
use crate::fleet::Fleet;
use crate::groups::GroupSet;
use crate::observe::{Claims, ModelFacts, Observed, models};
use crate::planning::{PlanInput, PoolRanking, PoolVerdict};
use crate::reason::Cause;
use crate::settings::Settings;
use crate::source::{self, Clients, Reading};
use crate::watch::Watch;
use checkpoint::Checkpoint;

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

    /// The same for the draft model of `speculation`
    #[arg(long, value_name = "FOLDER")]
    draft_model_folder: Option<PathBuf>,

    /// The operator's image for edited models, whose age decides the sizing rules [default: the running operator's]
    #[arg(long, value_name = "IMAGE")]
    runtime_image: Option<String>,
}

/// The report, and whether every model fits.
pub async fn run(arguments: &Arguments, client: Client, hub: &Hub, settings: &Settings) -> Result<(String, bool)> {
    let file = &arguments.filename;
    let manifests = text(file)
        .and_then(|yaml| manifest::models(&yaml))
        .with_context(|| format!("cannot use {}", file.display()))?;
    let watch = Watch::start(client.clone(), None, mpsc::unbounded().0).await?;
    let image = arguments.runtime_image.clone().or_else(|| watch.cache().fleet.operator_runtime_image());
    let (mut reports, mut all_fit) = (Vec::new(), true);
    for mut model in manifests {
        let namespace = arguments.namespace.as_deref().unwrap_or(client.default_namespace());
        let namespace = model.metadata.namespace.get_or_insert_with(|| namespace.to_owned()).clone();
        let live = models(&client, &namespace).get_opt(&model.name_any()).await?;
        let mut observed = Observed::new(as_applied(model, live.as_ref()), &watch.cache());
        if observed.pods.iter().any(|pod| pod.member().is_some()) {
            observed.group_sets = group_sets(&client, &observed).await.context(observed.key.clone())?;
        }
        let current_image = observed.current_plan().map(|plan| plan.runtime_image.clone());
        let settings = &Settings {
            runtime_image: image.clone().or(current_image).unwrap_or_default(),
            image_architectures: watch.cache().fleet.operator_architectures(),
            ..settings.clone()
        };
        let question = Question { observed: &observed, live: live.as_ref(), client: &client, watch: &watch, settings };
        let (report, fits) = question.answer(arguments, hub).await.context(observed.key.clone())?;
        reports.push(report);
        all_fit &= fits;
    }
    Ok((reports.join("\n"), all_fit))
}

/// One model of the manifest, and the cluster that it would go into.
struct Question<'a> {
    observed: &'a Observed,
    /// The resource of the same name, if the manifest is an edit.
    live: Option<&'a DynamicObject>,
    client: &'a Client,
    watch: &'a Watch,
    settings: &'a Settings,
}

/// Read only for a model that has groups, so that no other needs the permission.
async fn group_sets(client: &Client, observed: &Observed) -> Result<Vec<GroupSet>> {
    let of_model =
        ListParams::default().labels(&build::selector(observed.metadata.name.as_deref().unwrap_or_default(), false));
    let sets = Api::<StatefulSet>::namespaced(client.clone(), observed.namespace()).list(&of_model).await;
    Ok(sets.context("cannot list its StatefulSets")?.iter().filter_map(GroupSet::of).collect())
}

fn text(file: &Path) -> Result<String> {
    let source: Box<dyn Read> =
        if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    Ok(io::read_to_string(source)?)
}

/// A model that exists keeps its status and annotations, and any `replicas` that the manifest leaves to an autoscaler.
fn as_applied(mut model: DynamicObject, live: Option<&DynamicObject>) -> DynamicObject {
    model.data["status"] = live.map(|live| live.data["status"].clone()).unwrap_or_default();
    let Some(live) = live else { return model };
    for (key, value) in live.annotations() {
        model.annotations_mut().entry(key.clone()).or_insert_with(|| value.clone());
    }
    if let Some(spec) = model.data["spec"].as_object_mut() {
        spec.entry("replicas").or_insert_with(|| live.data["spec"]["replicas"].clone());
    }
    model
}

impl Question<'_> {
    async fn answer(&self, arguments: &Arguments, hub: &Hub) -> Result<(String, bool)> {
        let (observed, client) = (self.observed, self.client);
        let spec = observed.spec.as_ref().map_err(|error| anyhow!("the spec cannot be read: {error}"))?;
        let replicas = spec
            .scaling
            .map_or(spec.replicas, |each| observed.status.desired_replicas.unwrap_or(1).max(each.min_replicas).max(1));
        let spec =
            &InferenceModelSpec { replicas, lora: adapters::room(spec, observed, client).await?, ..spec.clone() };
        let source = source::of(&spec.model)?;
        let claims = Claims::get(spec, client, observed.namespace()).await.map_err(|unplanned| unplanned.cause)?;
        let facts = ModelFacts::of(observed);
        let input = facts.plan_input(observed, spec, source, &claims, self.settings);
        let clients =
            |env| Clients { hub: hub.clone(), secrets: Api::namespaced(client.clone(), observed.namespace()), env };

        // This program is seldom the operator's own build, so what the operator read is taken from any build.
        let model = Checkpoint {
            source,
            commit: input.pinned_commit(),
            reading: input.reading(),
            digest: input.source_digest(),
            known: facts.source.as_ref(),
            folder: arguments.model_folder.as_deref(),
        };
        let inspected = model.read(clients(spec.pod.env.clone())).await?;
        let draft = match input.draft() {
            Some(draft) => {
                let checkpoint = Checkpoint {
                    source: draft.source,
                    commit: input.pinned_draft_commit(),
                    reading: Reading::DRAFT,
                    digest: draft.digest(input.replan),
                    known: facts.draft_source.as_ref(),
                    folder: arguments.draft_model_folder.as_deref(),
                };
                Some(checkpoint.read(clients(draft.users_env())).await?)
            }
            None => None,
        };
        let input = PlanInput { draft_source: draft.as_ref(), ..input };
        let (verdict, fits) = report(&input, &inspected, &self.watch.cache().fleet)?;
        Ok((verdict + &self.changes(&input, &inspected).await, fits))
    }
}

fn report(input: &PlanInput, source: &InspectedSource, fleet: &Fleet) -> Result<(String, bool), Cause> {
    let (config, _) = input.check(source)?;
    if input.spec.device == Device::Cpu {
        return Ok(match input.plan(source, fleet) {
            Ok(plan) => (format!("{}: {}\n", input.key, plan.summary), true),
            Err(cause) => (format!("{} would be rejected: {cause}\n", input.key), false),
        });
    }
    let ranking = PoolRanking::new(input, &config, fleet)?;
    let choice = ranking.choice(input);
    let mut lines = vec![match &choice {
        Ok((chosen, layout)) => {
            let verb = if layout.task() == Task::Generate { "run".to_owned() } else { layout.task().to_string() };
            let nodes = if layout.nodes() > 1 { format!("{} nodes of ", layout.nodes()) } else { String::new() };
            format!("{} would {verb} on {nodes}{} × {}.", input.key, layout.shards(), chosen.pool.node.gpu.product)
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
    let (pool, nodes, state) = (&verdict.pool, verdict.pool.members.len(), verdict.state());
    let unit = if verdict.spans_nodes() { "on each" } else { "for one replica" };
    format!("{} (nodes: {nodes}, GPUs {unit}: up to {}): {state}", pool.node.gpu.product, pool.node.count)
}
