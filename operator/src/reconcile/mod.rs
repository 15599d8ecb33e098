//! One reconcile of one InferenceModel.

mod apply;
mod features;
mod gateway;
mod group_objects;
mod groups;
mod plan;
mod refusal;
mod replicas;
mod rollback;
mod sources;
mod state;

use std::time::Duration;

use kube::Client;
use shardwright_crds::{InferenceModelSpec, Plan};
use shardwright_hub::Hub;
use tokio::sync::Semaphore;

use crate::adapters;
use crate::build::Builder;
use crate::history::History;
use crate::observe::{Claims, ModelFacts, Observed, models};
use crate::planning::{PlanInput, spec_digest};
use crate::pods::{ModelPod, Stage};
use crate::reason::{Cause, Reason};
use crate::references;
use crate::routing::Routing;
use crate::settings::Settings;
use crate::source::{self, Source};
use crate::status::{self, Features, Outcome, ReplicaCounts};
use crate::watch::Watch;
pub use state::{ModelState, ModelStates};

const RETRY_REPAIR: Duration = Duration::from_secs(30);

pub struct Context {
    pub client: Client,
    pub hub: Hub,
    pub watch: Watch,
    pub settings: Settings,
    pub routing: Routing,
    /// Limits how many new models have their objects created at once.
    pub creation_permits: Semaphore,
}

struct Reconciler<'a> {
    context: &'a Context,
    observed: &'a mut Observed,
    facts: &'a mut ModelFacts,
    history: &'a mut History,
    state: &'a mut ModelState,
    spec: &'a InferenceModelSpec,
    /// `spec.replicas`, unless that is 1 only to try an edit of a sleeping model, which may yet be rejected.
    desired_replicas: i32,
    source: &'a dyn Source,
    claims: Claims,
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
    let Some(model) = model.filter(|model| model.metadata.deletion_timestamp.is_none()) else {
        context.routing.withdraw(&format!("{namespace}/{name}"));
        return Ok(None);
    };
    if state.reset_if_replaced(model.metadata.uid.as_deref()) {
        context.routing.withdraw(&format!("{namespace}/{name}"));
    }
    let mut observed = Observed::new(model, &context.watch.cache());
    let mut facts = ModelFacts::of(&observed);
    let has_rolled_out = ReplicaCounts::of(&observed).has_rolled_out();
    let mut history = History::of(&observed.status, observed.deployment.as_ref(), has_rolled_out);
    track_pods(&observed, state, &context.watch);
    let look_again = refusal::look_up(&mut observed, state, context).await;

    let spec = observed.spec.clone();
    let (outcome, features, retry_after) = match with_source(&spec) {
        Ok((spec, source)) => {
            // From here on, the spec has the replicas and the room for adapters that the operator has worked out.
            let desired_replicas = replicas::desired(spec, (&observed, &history), state, context);
            let lora = adapters::room(spec, &observed, &context.client).await?;
            let spec = &mut InferenceModelSpec { replicas: desired_replicas, lora, ..spec.clone() };
            replicas::raise_to_try_edit(spec, &observed);
            let (observed, facts, history) = (&mut observed, &mut facts, &mut history);
            let mut reconciler = Reconciler {
                context,
                observed,
                facts,
                history,
                state,
                spec,
                desired_replicas,
                source,
                claims: Claims::default(),
                retry_after: look_again,
            };
            let outcome = reconciler.run().await?;
            reconciler.wake_for_accepted_edit(&outcome);
            let features = reconciler.features(&outcome);
            (outcome, features, reconciler.retry_after)
        }
        Err(cause) => (Outcome::Unplanned(cause), Features::stored(&observed.status), None),
    };
    let mut status = status::assess(&observed, &outcome, facts, history, state.downloads.most_left());
    features.add_to(&mut status, &observed);
    status.collective_mode = state.collective_modes.slowest(observed.status.collective_mode.as_deref());
    state.progress_reason = status::progress_reason(&status);
    let replicas = observed.replicas();
    state.is_waiting = replicas.iter().any(|replica| replica.unschedulable.is_some());
    state.is_without_nodes = !status.ready_revisions.is_empty() && all_wait_for_nodes(&replicas);
    status::publish(&context.client, &observed, status).await?;

    // No watch reports that a conflicting object or a policy has gone, so this is polled.
    if matches!(outcome, Outcome::Blocked(..)) {
        return Ok(retry_after.into_iter().chain([state.backoff.next_pause()]).min());
    }
    state.backoff = Default::default();
    Ok(retry_after)
}

/// Starts and stops the background tasks that ask the pods what their status does not say.
fn track_pods(observed: &Observed, state: &mut ModelState, watch: &Watch) {
    let at = |stage| observed.pods.iter().filter(move |pod| pod.stage == stage).filter_map(|pod| pod.process.as_ref());
    let wake = watch.waker(&observed.key);
    let is_sharded = observed.status.plan.as_ref().is_some_and(|plan| plan.shards > 1);
    state.collective_modes.track(at(Stage::Ready).filter(|_| is_sharded).collect(), &observed.key, wake.clone());
    state.downloads.track(at(Stage::Starting).collect(), wake);
}

fn all_wait_for_nodes(pods: &[ModelPod]) -> bool {
    let mut replicas = pods.iter().filter(|pod| pod.is_active()).peekable();
    replicas.peek().is_some() && replicas.all(|pod| pod.node.is_none())
}

fn with_source(spec: &Result<InferenceModelSpec, String>) -> Result<(&InferenceModelSpec, &dyn Source), Cause> {
    let unreadable = |error| Reason::InvalidSpec.because(format!("The spec cannot be read: {error}."));
    let spec = spec.as_ref().map_err(unreadable)?;
    Ok((spec, source::of(&spec.model)?))
}

/// The current plan, if the spec has not been edited since it was made.
fn unedited_plan<'a>(spec: &InferenceModelSpec, observed: &'a Observed) -> Option<&'a Plan> {
    observed.status.plan.as_ref().filter(|plan| plan.spec_digest == spec_digest(spec, observed.replan()))
}

impl Reconciler<'_> {
    async fn run(&mut self) -> kube::Result<Outcome> {
        let verdict = match self.rolled_back() {
            Some(cause) => Err(cause.into()),
            None => self.choose_plan().await,
        };
        let verdict = self.roll_back_if_failed(verdict).await;
        // Before any pod is made, so that it starts with its adapters.
        if let Err(error) = self.sync_adapters(verdict.as_ref().ok()).await {
            tracing::warn!("{}: {error}", self.observed.key);
            self.requeue(Some(references::RETRY));
        }
        let outcome = match verdict {
            // The API server allocates Service IPs one at a time, so creating objects is slow in a burst of new models.
            // A model that gets no permit writes only its plan. That status write queues it again, behind the others.
            Ok(plan) if self.observed.status.plan.is_none() && self.observed.deployment.is_none() => {
                let Ok(_permit) = self.context.creation_permits.try_acquire() else { return Ok(Outcome::Queued(plan)) };
                return self.apply_plan(plan).await;
            }
            Ok(plan) => self.apply_plan(plan).await?,
            Err(unplanned) => {
                self.requeue(unplanned.retry_after);
                Outcome::Unplanned(unplanned.cause)
            }
        };
        // The status is written even if the repair fails.
        if let Err(error) = self.keep_running(&outcome).await {
            tracing::warn!("{}: {error}", self.observed.key);
            self.requeue(Some(RETRY_REPAIR));
        }
        Ok(outcome)
    }

    /// Keeps the soonest of the times asked for.
    fn requeue(&mut self, after: Option<Duration>) {
        self.retry_after = self.retry_after.into_iter().chain(after).min();
    }

    fn plan_input(&self) -> PlanInput<'_> {
        self.facts.plan_input(self.observed, self.spec, self.source, &self.claims, &self.context.settings)
    }

    fn builder<'a>(&'a self, plan: &'a Plan) -> Builder<'a> {
        Builder {
            model: &self.observed.metadata,
            spec: self.spec,
            source: self.source,
            plan,
            claim: self.plan_input().strictest_claim(),
            settings: &self.context.settings,
            live: self.observed.deployment.as_ref(),
        }
    }

    fn unedited_plan(&self) -> Option<&Plan> {
        unedited_plan(self.spec, self.observed)
    }
}
