//! One pass over one resource.

mod carry_out;
mod decide;
mod notes;

use std::time::Duration;

use kube::Client;
use shardwright_crds::{InferenceModelSpec, Plan};
use shardwright_hub::Hub;
use tokio::sync::Semaphore;

use crate::build::Blueprint;
use crate::claim::Claim;
use crate::observe::{Knowledge, Observed, models};
use crate::planning::Subject;
use crate::reason::{Reason, Unplanned};
use crate::settings::Settings;
use crate::source::{self, Source};
use crate::status::{self, Outcome};
use crate::watch::Watch;
pub use notes::{Notebook, Notes};

const RETRY_REPAIR: Duration = Duration::from_secs(30);

pub struct Context {
    pub client: Client,
    pub hub: Hub,
    pub watch: Watch,
    pub settings: Settings,
    /// Turns at making the objects of a new model.
    pub makers: Semaphore,
}

struct Pass<'a> {
    context: &'a Context,
    observed: &'a mut Observed,
    knowledge: &'a mut Knowledge,
    notes: &'a mut Notes,
    spec: &'a InferenceModelSpec,
    source: &'a dyn Source,
    claim: Option<Claim>,
    needs_flags: bool,
    retry_after: Option<Duration>,
}

/// Returns how soon to look again, if no watch would tell.
pub async fn reconcile(
    namespace: &str,
    name: &str,
    notes: &mut Notes,
    context: &Context,
) -> kube::Result<Option<Duration>> {
    let model = models(&context.client, namespace).get_opt(name).await?;
    let Some(model) = model.filter(|model| model.metadata.deletion_timestamp.is_none()) else { return Ok(None) };
    notes.are_about(model.metadata.uid.as_deref());
    let mut observed = Observed::new(model, &context.watch.picture());
    let mut knowledge = Knowledge::of(&observed);

    let spec = observed.spec.clone();
    let (outcome, retry_after) = match prepare(&spec, observed.namespace(), context).await {
        Ok((spec, source, claim)) => {
            let (observed, knowledge) = (&mut observed, &mut knowledge);
            let mut pass = Pass {
                context,
                observed,
                knowledge,
                notes,
                spec,
                source,
                claim,
                needs_flags: false,
                retry_after: None,
            };
            (pass.run().await?, pass.retry_after)
        }
        Err(Unplanned { cause, retry_after }) => (Outcome::Unplanned(cause), retry_after),
    };
    let mut status = status::assess(&observed, &outcome, knowledge);
    let is_sharded = status.plan.as_ref().is_some_and(|plan| plan.shards > 1);
    let serving = observed.pods.iter().filter(|_| is_sharded).filter_map(|pod| pod.process.as_ref());
    let (watch, key) = (context.watch.clone(), observed.key.clone());
    notes.inquiries.follow(serving.collect(), &observed.key, move || watch.wake(key.clone()));
    status.collective_mode = notes.inquiries.slowest(observed.status.collective_mode.as_deref());
    notes.state = status::state(&status);
    notes.is_waiting = observed.pods.iter().any(|pod| pod.unschedulable.is_some());
    status::publish(&context.client, &observed, status).await?;

    // No watch tells when someone else's object, or a policy, is out of the way.
    if matches!(outcome, Outcome::Blocked(..)) {
        return Ok(Some(notes.backoff.next_pause()));
    }
    notes.backoff = Default::default();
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

impl Pass<'_> {
    async fn run(&mut self) -> kube::Result<Outcome> {
        match self.decide().await {
            // The API server allots Service addresses one at a time, and in a burst the verdicts do not wait for that.
            // Writing the status brings on the next pass, behind those that are waiting now.
            Ok(plan) if self.observed.status.plan.is_none() && self.observed.deployment.is_none() => {
                let Ok(_turn) = self.context.makers.try_acquire() else { return Ok(Outcome::Queued(plan)) };
                self.carry_out(plan).await
            }
            Ok(plan) => self.carry_out(plan).await,
            Err(Unplanned { cause, retry_after }) => {
                self.retry_after = retry_after;
                // The verdict is given even if a repair is refused.
                if let Err(error) = self.maintain(!cause.reason.is_undecided()).await {
                    tracing::warn!("{}: {error}", self.observed.key);
                    self.retry_after = retry_after.or(Some(RETRY_REPAIR));
                }
                Ok(Outcome::Unplanned(cause))
            }
        }
    }

    fn subject(&self) -> Subject<'_> {
        Subject {
            key: &self.observed.key,
            spec: self.spec,
            source: self.source,
            replan: self.observed.replan(),
            claim: self.claim.as_ref(),
            in_force: self.observed.status.plan.as_ref(),
            measurements: &self.knowledge.measurements,
            default_image: &self.context.settings.runtime_image,
            needs_flags: self.needs_flags,
        }
    }

    fn blueprint<'a>(&'a self, plan: &'a Plan) -> Blueprint<'a> {
        Blueprint {
            model: &self.observed.metadata,
            spec: self.spec,
            source: self.source,
            plan,
            claim: self.claim.as_ref(),
            settings: &self.context.settings,
            live: self.observed.deployment.as_ref(),
        }
    }

    /// The plan in force, if it was made for the spec as it stands.
    fn unedited_plan(&self) -> Option<&Plan> {
        self.observed.status.plan.as_ref().filter(|plan| plan.spec_digest == self.subject().spec_digest())
    }
}
