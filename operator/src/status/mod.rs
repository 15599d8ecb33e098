//! Works out the status from what was observed and what was done about it.

mod pods;
mod publish;
#[cfg(test)]
mod tests;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use shardwright_crds::{InferenceModelStatus, Plan};

use crate::build;
use crate::observe::Observed;
use crate::planning::Unplanned;
use pods::Rollout;
pub use pods::occupied_nodes;
pub use publish::publish;

const PLANNED: &str = "Planned";
const READY: &str = "Ready";
const PROGRESSING: &str = "Progressing";
const DEGRADED: &str = "Degraded";

/// The most that the note of an Event may hold.
const MESSAGE_BYTES: usize = 1024;

/// How far a reconcile got.
pub enum Outcome {
    Applied(Plan),
    /// There is a plan, but its objects cannot be written.
    Blocked(Plan, Trouble),
    /// Nothing was touched.
    Unplanned(Unplanned),
}

/// Something that waiting will not mend.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub reason: &'static str,
    pub message: String,
}

/// A condition without its bookkeeping. `holds` is `None` for Unknown.
struct Finding {
    holds: Option<bool>,
    reason: String,
    message: String,
}

impl Finding {
    fn new(holds: bool, reason: &str, message: impl Into<String>) -> Self {
        Self { holds: Some(holds), reason: reason.to_owned(), message: message.into() }
    }

    fn unplanned(holds: Option<bool>, unplanned: &Unplanned) -> Self {
        Self { holds, reason: format!("{:?}", unplanned.reason), message: unplanned.message.clone() }
    }

    fn trouble(holds: bool, trouble: &Trouble) -> Self {
        Self::new(holds, trouble.reason, &trouble.message)
    }
}

pub fn assess(observed: &Observed, outcome: &Outcome) -> InferenceModelStatus {
    let rollout = Rollout::of(observed);
    let findings = [
        (PLANNED, planned(outcome)),
        (READY, ready(outcome, &rollout)),
        (PROGRESSING, progressing(outcome, &rollout)),
        (DEGRADED, degraded(outcome, &rollout)),
    ];
    InferenceModelStatus {
        observed_generation: observed.metadata.generation,
        endpoint: observed.service.as_ref().map(build::endpoint),
        replicas: rollout.current.existing + rollout.outdated.existing,
        ready_replicas: rollout.current.ready + rollout.outdated.ready,
        selector: observed.metadata.name.as_deref().map(build::selector),
        plan: match outcome {
            Outcome::Applied(plan) | Outcome::Blocked(plan, _) => Some(plan.clone()),
            Outcome::Unplanned(_) => observed.status.plan.clone(),
        },
        conditions: findings.map(|(kind, finding)| condition(kind, finding, observed)).into(),
    }
}

fn planned(outcome: &Outcome) -> Finding {
    match outcome {
        Outcome::Applied(plan) | Outcome::Blocked(plan, _) => Finding::new(true, "Fits", &plan.summary),
        Outcome::Unplanned(unplanned) => {
            Finding::unplanned(unplanned.reason.is_rejection().then_some(false), unplanned)
        }
    }
}

/// Only pods of the current template count, so that waiting for Ready after an edit waits for that edit.
fn ready(outcome: &Outcome, rollout: &Rollout) -> Finding {
    match (outcome, &rollout.trouble) {
        (Outcome::Blocked(_, trouble), _) => Finding::trouble(false, trouble),
        _ if rollout.current.ready > 0 => Finding::new(true, "Serving", rollout.headcount()),
        (Outcome::Unplanned(unplanned), _) => Finding::unplanned(Some(false), unplanned),
        _ if rollout.wanted == 0 => Finding::new(false, "ScaledToZero", "No replica is wanted."),
        (_, Some(trouble)) => Finding::trouble(false, trouble),
        _ => underway(false, rollout),
    }
}

fn progressing(outcome: &Outcome, rollout: &Rollout) -> Finding {
    match (trouble(outcome, rollout), outcome) {
        (Some(trouble), _) => Finding::trouble(false, trouble),
        _ if !rollout.is_complete() => underway(true, rollout),
        (_, Outcome::Unplanned(unplanned)) => {
            Finding::new(!unplanned.reason.is_rejection(), "NoPlan", "The Planned condition says why.")
        }
        _ => Finding::new(false, "Complete", rollout.headcount()),
    }
}

fn degraded(outcome: &Outcome, rollout: &Rollout) -> Finding {
    match trouble(outcome, rollout) {
        Some(trouble) => Finding::trouble(true, trouble),
        None => Finding::new(false, "NoFailures", "No pod is failing."),
    }
}

fn trouble<'a>(outcome: &'a Outcome, rollout: &'a Rollout) -> Option<&'a Trouble> {
    match outcome {
        Outcome::Blocked(_, trouble) => Some(trouble),
        _ => rollout.trouble.as_ref(),
    }
}

fn underway(holds: bool, rollout: &Rollout) -> Finding {
    let headcount = rollout.headcount();
    if let Some(cause) = &rollout.unschedulable {
        Finding::new(holds, "Unschedulable", format!("A pod waits for a node: {cause}"))
    } else if rollout.outdated.existing > 0 {
        Finding::new(
            holds,
            "RollingOut",
            format!("{headcount} Earlier pods still serving: {}.", rollout.outdated.ready),
        )
    } else if rollout.current.existing > rollout.wanted {
        Finding::new(holds, "ScalingDown", headcount)
    } else {
        Finding::new(holds, "Starting", format!("{headcount} A pod downloads, loads and warms up before it serves."))
    }
}

fn condition(kind: &str, finding: Finding, observed: &Observed) -> Condition {
    let Finding { holds, reason, mut message } = finding;
    let status = holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
    let unchanged = find(&observed.status, kind).filter(|earlier| earlier.status == status);
    message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
    Condition {
        type_: kind.to_owned(),
        status: status.to_owned(),
        reason,
        message,
        observed_generation: observed.metadata.generation,
        last_transition_time: unchanged.map_or(Time(Timestamp::now()), |earlier| earlier.last_transition_time.clone()),
    }
}

fn find<'a>(status: &'a InferenceModelStatus, kind: &str) -> Option<&'a Condition> {
    status.conditions.iter().find(|condition| condition.type_ == kind)
}
