//! How many replicas a model should have: `spec.replicas`, or what its autoscaler says.

use shardwright_crds::InferenceModelSpec;

use super::{Context, ModelState, Reconciler, unedited_plan};
use crate::build::key_variables;
use crate::history::{History, container_of};
use crate::observe::Observed;
use crate::routing::can_check_keys;
use crate::scaling::{Policy, Scaler};
use crate::status::Outcome;

pub(super) fn desired(
    spec: &InferenceModelSpec,
    (observed, history): (&Observed, &History),
    state: &mut ModelState,
    context: &Context,
) -> i32 {
    let Some(scaling) = &spec.scaling else {
        state.scaler = None;
        return spec.replicas;
    };
    let obstacle = obstacle_to_waking(spec, (observed, history), context).filter(|_| scaling.min_replicas == 0);
    let policy = Policy::new(scaling, observed.status.plan.as_ref(), obstacle);
    let start = || Scaler::start(observed, policy, state.demand.clone(), context.watch.waker(&observed.key));
    let scaler = state.scaler.get_or_insert_with(start);
    // Sleep would take the pods of the last good revision, and stop the clock that rolls a stalled edit back.
    if history.unproven().is_some() {
        scaler.wake();
    }
    scaler.replicas(observed, policy)
}

/// An edit of a sleeping model is tried at once, so that it is not a request that finds out that it fails.
pub(super) fn raise_to_try_edit(spec: &mut InferenceModelSpec, observed: &Observed) {
    if spec.scaling.is_some() && unedited_plan(spec, observed).is_none() {
        spec.replicas = spec.replicas.max(1);
    }
}

impl Reconciler<'_> {
    /// Keeps the replica of [`raise_to_try_edit`]. An edit that makes no pod leaves the model asleep.
    pub(super) fn wake_for_accepted_edit(&mut self, outcome: &Outcome) {
        let is_accepted = match outcome {
            Outcome::Applied(..) | Outcome::Queued(_) => true,
            // The Deployment may have been written before another object was refused.
            Outcome::Blocked(plan, _) => self.observed.has_applied(plan),
            Outcome::Unplanned(_) => false,
        };
        if let Some(scaler) = self.state.scaler.as_ref().filter(|_| is_accepted && self.unedited_plan().is_none()) {
            scaler.wake();
            self.desired_replicas = self.spec.replicas;
        }
    }
}

/// A model that nothing could wake does not sleep.
fn obstacle_to_waking(
    spec: &InferenceModelSpec,
    (observed, history): (&Observed, &History),
    context: &Context,
) -> Option<&'static str> {
    // After a rejected edit, the pods' key is not the spec's.
    let running = history.running.as_ref().and_then(container_of).and_then(|container| container.env);
    let is_key_known = can_check_keys(&key_variables(spec)) && can_check_keys(&running.unwrap_or_default());
    let obstacles = [
        (!context.settings.gateway, "no gateway runs"),
        (spec.gateway.is_none() || observed.status.gateway_names.is_empty(), "it has no name on the gateway"),
        (!is_key_known, "only a pod can tell the API key that its env gives"),
    ];
    obstacles.into_iter().find_map(|(holds, obstacle)| holds.then_some(obstacle))
}
