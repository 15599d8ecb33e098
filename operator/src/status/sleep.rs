//! What the conditions say of a model that sleeps.

use super::{DEGRADED, cause_of, find};
use crate::history::History;
use crate::observe::Observed;
use crate::reason::{Cause, Reason};
use crate::rollout::is_quota_refusal;

const AFTER_FAILURE: &str = "The last start failed, and the next request tries again. ";

pub enum Sleep {
    /// It answers requests, and its pods have shown that they can.
    Proven,
    Unproven,
    /// Sleep does not mend a start that failed, so that failure stands until the model wakes.
    Failed(Cause),
}

impl Sleep {
    pub fn of(observed: &Observed, history: &History) -> Self {
        let has_served = history.running.as_ref().is_some_and(|running| history.was_ready(&running.plan));
        last_failure(observed).map_or(if has_served { Self::Proven } else { Self::Unproven }, Self::Failed)
    }

    pub fn cause(&self) -> Cause {
        match self {
            Self::Failed(failure) => failure.clone(),
            _ => Reason::Sleeping.because("The model is idle, and sleeps. A request to the gateway wakes it."),
        }
    }
}

fn last_failure(observed: &Observed) -> Option<Cause> {
    let failure = find(&observed.status, DEGRADED).filter(|degraded| degraded.status == "True").and_then(cause_of)?;
    if failure.message.starts_with(AFTER_FAILURE) {
        return Some(failure);
    }
    // A full quota, like a lack of GPUs, says nothing of the next start.
    let was_of_a_start = observed.status.desired_replicas != Some(0)
        && observed.status.ready_replicas == 0
        && failure.reason != Reason::RolledBack
        && !is_quota_refusal(&failure.message);
    was_of_a_start.then(|| failure.reason.because(format!("{AFTER_FAILURE}{}", failure.message)))
}
