//! Chooses where a model runs, or says why it cannot. Every size comes from the planner.

mod cpu;
mod draft;
mod future;
mod host;
mod keep;
mod measurement;
mod node_affinity;
mod pools;
mod quota;
mod ranking;
mod spanning;
#[cfg(test)]
mod tests;
mod time_slicing;
mod verdict;

use shardwright_crds::{
    Device, GpuRequest, InferenceModelSpec, InspectedSource, Measurement, Plan, RankMemory, Revision, Rollout,
    SpeculativeMethod, Task,
};
use shardwright_planner::{self as planner, Bytes, Hardware, LoraConfig, ModelConfig, PLAN_VERSION, Request};

use crate::claim::Claim;
use crate::digest::digest;
use crate::fleet::{Allocation, Fleet, Placement};
use crate::history::undone_to;
use crate::plan_v1::{self, FLAGS_VERSION};
use crate::reason::{Cause, Reason};
use crate::source::{Reading, Source};
use crate::task;
pub use host::Footprint;
pub use measurement::learn;
pub use ranking::PoolRanking;
pub use verdict::PoolVerdict;

const DRA_REMARK: &str = " Its pods ask for their GPUs by DRA, which may not make an autoscaler add a node: Karpenter \
                          ignores such pods by default, and the cluster autoscaler needs a node of the group to copy.";

/// A model's spec, and what is known from its earlier plans.
#[derive(Clone, Copy)]
pub struct PlanInput<'a> {
    /// `NAMESPACE/NAME`.
    pub key: &'a str,
    pub spec: &'a InferenceModelSpec,
    pub source: &'a dyn Source,
    /// The value of the replan annotation.
    pub replan: Option<&'a str>,
    pub claim: Option<&'a Claim>,
    /// The claim that the draft model is on.
    pub draft_claim: Option<&'a Claim>,
    /// From `status.draftSource`.
    pub draft_source: Option<&'a InspectedSource>,
    /// From `status.plan`.
    pub current_plan: Option<&'a Plan>,
    /// From `status.readyRevisions`.
    pub ready_revisions: &'a [Revision],
    pub measurements: &'a [Measurement],
    pub default_image: &'a str,
    /// The processors that the images are built for. If empty, only the operator's own.
    pub architectures: &'a [String],
    /// An image whose pods have refused a plan document.
    pub legacy_image: Option<&'a str>,
}

/// A digest of the spec, without the fields that can change with no new pods. `lora` stands for the adapters.
pub fn spec_digest(spec: &InferenceModelSpec, replan: Option<&str>) -> String {
    let drain_seconds = spec.rollout.as_ref().and_then(|rollout| rollout.drain_seconds);
    let for_pods = InferenceModelSpec {
        replicas: 0,
        scaling: None,
        gateway: None,
        adapters: Vec::new(),
        rollout: drain_seconds.map(|_| Rollout { drain_seconds, ..Default::default() }),
        service_annotations: Default::default(),
        ..spec.clone()
    };
    digest(&(for_pods, replan))
}

impl<'a> PlanInput<'a> {
    /// Whether a pod has measured less GPU memory than `plan` assumed, or has refused its plan document.
    pub fn is_ruled_out(&self, plan: &Plan) -> bool {
        let measurement = plan.gpu_product.as_ref().and_then(|product| self.measurement(product));
        let is_refused = plan.version != FLAGS_VERSION && self.legacy_image == Some(&plan.runtime_image);
        is_refused || (measurement.is_some() && measurement != plan.measurement.as_ref())
    }

    /// What a verdict must add about the plan's version.
    pub fn version_remark(&self) -> &'static str {
        if self.version() == FLAGS_VERSION { plan_v1::REMARK } else { "" }
    }

    pub fn plan(&self, source: &InspectedSource, fleet: &Fleet) -> Result<Plan, Cause> {
        let remark = self.version_remark();
        let turn = fleet.turn_to_plan();
        let placed = self.place(source, fleet);
        if turn.is_some() {
            time_slicing::reserve(self, placed.as_ref().ok(), 0, fleet);
        }
        match placed {
            Ok(plan) => Ok(Plan { summary: plan.summary + remark, ..plan }),
            Err(Cause { reason: reason @ Reason::InsufficientGpuMemory, message }) => {
                Err(reason.because(message + remark))
            }
            Err(cause) => Err(cause),
        }
    }

    fn place(&self, source: &InspectedSource, fleet: &Fleet) -> Result<Plan, Cause> {
        let (config, on_cpu) = self.check(source)?;
        if self.spec.device == Device::Cpu {
            let (layout, remark) = cpu::place(self, &config, on_cpu, fleet)?;
            let plan = self.record(source, &layout);
            return Ok(Plan { summary: plan.summary + &remark, ..plan });
        }
        let ranking = PoolRanking::new(self, &config, fleet)?;
        let (verdict, layout) = ranking.choice(self)?;
        let plan = Plan {
            summary: verdict.describe(),
            gpu_product: Some(verdict.pool.node.gpu.product.clone()),
            gpu_request: Some(verdict.pool.request.clone()),
            gpu_share: verdict.share.clone(),
            node_selector_terms: node_affinity::terms(&verdict.pool, self.spec, fleet),
            measurement: verdict.measurement.cloned(),
            memory_fraction: Some(layout.memory_fraction()),
            ..self.record(source, layout)
        };
        Ok(self.unless_node_is_starting(plan, fleet))
    }

    /// Parses the config and plans for the CPU. That has no memory limit, so it fails only for a model or a request
    /// that is wrong on any hardware, and the error does not depend on the nodes.
    pub fn check(&self, source: &InspectedSource) -> Result<(ModelConfig, planner::Plan), Cause> {
        let (image, takes_flags) = (self.image(), self.version() == FLAGS_VERSION);
        let too_old_for = |what: &str| {
            let problem = format!("The runtime image {image} is too old for {what}. With a newer image, replan.");
            Reason::InvalidSpec.because(problem)
        };
        if let Some(field) = plan_v1::unknown_field(self.spec).filter(|_| takes_flags) {
            return Err(too_old_for(field));
        }
        let parse = if takes_flags { plan_v1::parse_config } else { ModelConfig::parse };
        let mut config = parse(&source.config).map_err(|error| Reason::UnsupportedModel.because(error))?;
        config.task = self.task().map_or(config.task, task::to_planner);
        config.lora =
            self.spec.lora.as_ref().and_then(|lora| Some(LoraConfig::new(lora.max_loras?, lora.max_lora_rank?)));
        let config = self.with_speculation(config)?;
        let on_cpu = planner::plan(&config, &self.request(), &Hardware::Cpu);
        let on_cpu = on_cpu.map_err(|refusal| Reason::InvalidSpec.because(refusal))?;
        if let Some(kind) = plan_v1::unknown_model(&config).filter(|_| takes_flags) {
            return Err(too_old_for(&kind));
        }
        if task::from_planner(on_cpu.task()).is_none() {
            return Err(Reason::UnsupportedModel.because(format!("The operator has no task {}.", on_cpu.task())));
        }
        Ok((config, on_cpu))
    }

    /// The plan that was made for this very spec: the current one, or the one from before an edit that is being undone.
    pub fn plan_for_spec(&self) -> Option<&'a Plan> {
        let spec_digest = self.spec_digest();
        let current_plan = self.current_plan.filter(|plan| plan.spec_digest == spec_digest);
        current_plan.or_else(|| undone_to(self.ready_revisions, &spec_digest))
    }

    /// The earlier plan's commit, for as long as the spec names the same repository and revision.
    pub fn pinned_commit(&self) -> Option<&'a str> {
        self.earlier_plan().filter(|plan| plan.revision_digest == self.revision_digest())?.commit.as_deref()
    }

    /// A model that must generate cannot be refused for what is in sentence-transformers' files.
    pub fn reading(&self) -> Reading {
        let mtp = self.spec.speculation.as_ref().is_some_and(|asked| asked.method == SpeculativeMethod::Mtp);
        Reading { no_pooler: self.task() == Some(Task::Generate), mtp, draft: false }
    }

    /// The task decides which files are read, and MTP which fields. Without them, the digest is what earlier releases stored.
    pub fn source_digest(&self) -> String {
        match self.spec.task {
            task if self.reading().mtp => digest(&(&self.spec.model, self.replan, task, SpeculativeMethod::Mtp)),
            None => digest(&(&self.spec.model, self.replan)),
            Some(task) => digest(&(&self.spec.model, self.replan, task)),
        }
    }

    pub fn spec_digest(&self) -> String {
        spec_digest(self.spec, self.replan)
    }

    pub fn placement(&self) -> Placement<'a> {
        Placement::new(self.spec, self.claim.into_iter().chain(self.draft_claim).collect(), self.architectures)
    }

    /// Of the model's claim and the draft model's, the one that the fewest pods can share.
    pub fn strictest_claim(&self) -> Option<&'a Claim> {
        self.draft_claim.into_iter().chain(self.claim).max_by_key(|claim| claim.access)
    }

    pub fn owns(&self, allocation: &Allocation) -> bool {
        allocation.model.as_deref() == Some(self.key)
    }

    /// What a new plan takes its commit and version from.
    fn earlier_plan(&self) -> Option<&'a Plan> {
        self.plan_for_spec().or(self.current_plan)
    }

    fn revision_digest(&self) -> String {
        self.source.revision_digest(self.replan)
    }

    fn measurement(&self, product: &str) -> Option<&'a Measurement> {
        self.measurements.iter().find(|measurement| measurement.gpu_product == product)
    }

    /// `None` leaves it to the checkpoint.
    fn task(&self) -> Option<Task> {
        if self.predates_tasks() { Some(Task::Generate) } else { self.spec.task }
    }

    /// Earlier releases ran every checkpoint as a generator, even one that we now read as an embedder. Such a model
    /// keeps generating, and its plans keep naming no task, until it gets a task, other files or a replan.
    fn predates_tasks(&self) -> bool {
        let has_no_task = |plan: &Plan| plan.task.is_none() && plan.revision_digest == self.revision_digest();
        self.spec.task.is_none() && self.current_plan.is_some_and(has_no_task)
    }

    fn request(&self) -> Request {
        let (spec, batch) = (self.spec, self.spec.batch.unwrap_or_default());
        Request {
            shards: spec.shards,
            memory_fraction: spec.memory_fraction,
            max_context_tokens: spec.max_context_tokens.map(u64::from),
            min_concurrent_sequences: spec.min_concurrent_sequences.map(u64::from),
            max_batch_tokens: batch.max_tokens.map(u64::from),
            max_batch_sequences: batch.max_sequences.map(u64::from),
            quantization: crate::precision::quantization(spec),
            kv_cache_dtype: crate::precision::kv_cache_dtype(spec).unwrap_or_default(),
        }
    }

    /// The image changes only on an edit or a replan, not on a move to other nodes. The exception is an image for whose
    /// plan version this operator cannot plan.
    fn image(&self) -> &str {
        let can_plan_for = |plan: &&Plan| [FLAGS_VERSION, PLAN_VERSION].contains(&plan.version);
        let kept = self.plan_for_spec().filter(can_plan_for).map(|plan| plan.runtime_image.as_str());
        self.spec.runtime_image.as_deref().or(kept).unwrap_or(self.default_image)
    }

    /// An image that took flags keeps getting them. A replan tries a document again, since a tag can move.
    fn version(&self) -> u32 {
        let same = |plan: &&Plan| plan.runtime_image == self.image() && plan.revision_digest == self.revision_digest();
        let takes_flags = self.earlier_plan().filter(same).is_some_and(|plan| plan.version == FLAGS_VERSION);
        if takes_flags || self.legacy_image == Some(self.image()) { FLAGS_VERSION } else { PLAN_VERSION }
    }

    /// Fails if the pod's own limits, or the claim that it downloads to, are too small for `layout`.
    fn footprint<'r>(&self, layout: &planner::Plan, gpus: Option<&'r GpuRequest>) -> Result<Footprint<'r>, Cause> {
        let (host_memory, (on_claim, download)) = (layout.host_memory(), self.files(layout.model()));
        // Some volumes hold more than their claim says. If this one has held the model so far, it is not questioned.
        let is_cached = |plan: &Plan| {
            let adds_draft = self.draft().is_some_and(|draft| draft.is_cached()) && !self.has_same_draft(plan);
            plan.download_bytes == download.0 && plan.revision_digest == self.revision_digest() && !adds_draft
        };
        if let Some(claim) = self.claim.filter(|_| !self.current_plan.is_some_and(is_cached)) {
            claim.check_room(on_claim)?;
        }
        let (shards, pods_per_replica) = (layout.shards(), layout.nodes());
        let footprint = Footprint { host_memory, download, gpu_request: gpus, shards, pods_per_replica };
        footprint.check_limits(self.spec).map(|()| footprint)
    }

    /// `layout` as a `status.plan`, with the GPU fields left empty.
    fn record(&self, source: &InspectedSource, layout: &planner::Plan) -> Plan {
        // Integers in Kubernetes are signed.
        let bytes = |amount: Bytes| amount.0.min(i64::MAX as u64);
        let ranks = layout.memory().map(|rank| RankMemory {
            weight_bytes: bytes(rank.weights),
            kv_cache_bytes: bytes(rank.kv_cache),
            workspace_bytes: bytes(rank.workspace),
            reserve_bytes: bytes(rank.reserve),
            budget_bytes: bytes(rank.budget),
        });
        Plan {
            summary: layout.describe(&Hardware::Cpu),
            version: self.version(),
            runtime_image: self.image().to_owned(),
            commit: source.commit.clone(),
            revision_digest: self.revision_digest(),
            spec_digest: self.spec_digest(),
            task: task::from_planner(layout.task()).filter(|_| !self.predates_tasks()),
            shards: layout.shards(),
            nodes: Some(layout.nodes()).filter(|nodes| *nodes > 1),
            gpu_product: None,
            gpu_request: None,
            gpu_share: None,
            node_selector_terms: Vec::new(),
            measurement: None,
            memory_fraction: None,
            max_context_tokens: layout.max_context_tokens(),
            min_concurrent_sequences: layout.min_concurrent_sequences(),
            max_batch_tokens: layout.max_batch_tokens(),
            max_batch_sequences: layout.max_batch_sequences(),
            kv_cache_tokens: layout.kv_cache_tokens(),
            lora: self.spec.lora.clone(),
            speculation: self.planned_speculation(layout),
            ranks: ranks.collect(),
            host_memory_bytes: bytes(layout.host_memory()),
            download_bytes: bytes(self.files(layout.model()).1),
        }
    }
}
