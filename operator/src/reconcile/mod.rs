//! One reconcile of one InferenceModel.

mod apply;
mod plan;
mod state;

use std::time::Duration;

use kube::Client;
use shardwright_crds::{InferenceModelSpec, Plan};
use shardwright_hub::Hub;
use tokio::sync::Semaphore;

use crate::build::Builder;
use crate::claim::Claim;
use crate::observe::{ModelFacts, Observed, models};
use crate::planning::PlanInput;
use crate::reason::{Reason, Unplanned};
use crate::settings::Settings;
use crate::source::{self, Source};
use crate::status::{self, Outcome};
use crate::watch::Watch;
pub use state::{ModelState, ModelStates};

const RETRY_REPAIR: Duration = Duration::from_secs(30);

pub struct Context {
    pub client: Client,
    pub hub: Hub,
    pub watch: Watch,
    pub settings: Settings,
    /// Limits how many new models have their objects created at once.
    pub creation_permits: Semaphore,
}

struct Reconciler<'a> {
    context: &'a Context,
    observed: &'a mut Observed,
    facts: &'a mut ModelFacts,
    state: &'a mut ModelState,
    spec: &'a InferenceModelSpec,
    source: &'a dyn Source,
    claim: Option<Claim>,
    retry_after: Option<Duration>,
}

/// Returns when to requeue, if no watch would trigger the next reconcile.
pub async fn reconcile(
    namespace: &str,
    name: &str,
    state: &mut ModelState,
    context: &Context,
) -> kube::Result<Option<Duration>> {
    let model = models(&context.client, namespace).get_opt(name).await?;
    let Some(model) = model.filter(|model| model.metadata.deletion_timestamp.is_none()) else { return Ok(None) };
    state.reset_if_replaced(model.metadata.uid.as_deref());
    let mut observed = Observed::new(model, &context.watch.cache());
    let mut facts = ModelFacts::of(&observed);

    let spec = observed.spec.clone();
    let (outcome, retry_after) = match prepare(&spec, observed.namespace(), context).await {
        Ok((spec, source, claim)) => {
            let (observed, facts) = (&mut observed, &mut facts);
            let mut reconciler = Reconciler { context, observed, facts, state, spec, source, claim, retry_after: None };
            (reconciler.run().await?, reconciler.retry_after)
        }
        Err(Unplanned { cause, retry_after }) => (Outcome::Unplanned(cause), retry_after),
    };
    let mut status = status::assess(&observed, &outcome, facts);
    let is_sharded = status.plan.as_ref().is_some_and(|plan| plan.shards > 1);
    let serving = observed.pods.iter().filter(|_| is_sharded).filter_map(|pod| pod.process.as_ref());
    let (watch, key) = (context.watch.clone(), observed.key.clone());
    state.collective_modes.track(serving.collect(), &observed.key, move || watch.wake(key.clone()));
    status.collective_mode = state.collective_modes.slowest(observed.status.collective_mode.as_deref());
    state.progress_reason = status::progress_reason(&status);
    state.is_waiting = observed.pods.iter().any(|pod| pod.unschedulable.is_some());
    status::publish(&context.client, &observed, status).await?;

    // No watch reports that a conflicting object or a policy has gone, so this is polled.
    if matches!(outcome, Outcome::Blocked(..)) {
        return Ok(Some(state.backoff.next_pause()));
    }
    state.backoff = Default::default();
    Ok(retry_after)
}

async fn prepare<'a>(
    spec: &'a Result<InferenceModelSpec, String>,
    namespace: &str,
    context: &Context,
) -> Result<(&'a InferenceModelSpec, &'a dyn Source, Option<Claim>), Unplanned> {
    let unreadable = |error| Reason::InvalidSpec.because(format!("The spec cannot be read: {error}."));
    let spec = spec.as_ref().map_err(unreadable)?;
    let source = source::of(&spec.model)?;
    let claim = Claim::get(source.claim(), spec.replicas, &context.client, namespace).await?;
    Ok((spec, source, claim))
}

impl Reconciler<'_> {
    async fn run(&mut self) -> kube::Result<Outcome> {
        match self.choose_plan().await {
            // The API server allocates Service IPs one at a time, so creating objects is slow in a burst of new models.
            // A model that gets no permit writes only its plan. That status write queues it again, behind the others.
            Ok(plan) if self.observed.status.plan.is_none() && self.observed.deployment.is_none() => {
                let Ok(_permit) = self.context.creation_permits.try_acquire() else { return Ok(Outcome::Queued(plan)) };
                self.apply_plan(plan).await
            }
            Ok(plan) => self.apply_plan(plan).await,
            Err(Unplanned { cause, retry_after }) => {
                self.retry_after = retry_after;
                // The status is written even if the repair fails.
                if let Err(error) = self.repair(!cause.reason.is_undecided()).await {
                    tracing::warn!("{}: {error}", self.observed.key);
                    self.retry_after = retry_after.or(Some(RETRY_REPAIR));
                }
                Ok(Outcome::Unplanned(cause))
            }
        }
    }

    fn plan_input(&self) -> PlanInput<'_> {
        PlanInput {
            key: &self.observed.key,
            spec: self.spec,
            source: self.source,
            replan: self.observed.replan(),
            claim: self.claim.as_ref(),
            current_plan: self.observed.status.plan.as_ref(),
            measurements: &self.facts.measurements,
            default_image: &self.context.settings.runtime_image,
            architectures: &self.context.settings.image_architectures,
            legacy_image: self.facts.legacy_runtime_image.as_deref(),
        }
    }

    fn builder<'a>(&'a self, plan: &'a Plan) -> Builder<'a> {
        Builder {
            model: &self.observed.metadata,
            spec: self.spec,
            source: self.source,
            plan,
            claim: self.claim.as_ref(),
            settings: &self.context.settings,
            live: self.observed.deployment.as_ref(),
        }
    }

    /// The current plan, if the spec has not been edited since it was made.
    fn unedited_plan(&self) -> Option<&Plan> {
        self.observed.status.plan.as_ref().filter(|plan| plan.spec_digest == self.plan_input().spec_digest())
    }
}
