//! Works out the status from what was observed and what was done about it.

mod census;
mod publish;
#[cfg(test)]
mod tests;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use shardwright_crds::{InferenceModelStatus, Plan};

use crate::build;
use crate::observe::{Knowledge, Observed};
use crate::reason::{Cause, Reason};
use census::Census;
pub use publish::publish;

const PLANNED: &str = "Planned";
const READY: &str = "Ready";
const PROGRESSING: &str = "Progressing";
const DEGRADED: &str = "Degraded";
/// For kstatus, by which Flux and Helm wait. They are there only while True.
const RECONCILING: &str = "Reconciling";
const STALLED: &str = "Stalled";

/// The most that the note of an Event may hold.
const MESSAGE_BYTES: usize = 1024;

/// How far a reconcile got.
pub enum Outcome {
    /// With the want of GPUs, if that keeps a pod waiting.
    Applied(Plan, Option<Cause>),
    /// The objects of this first plan are left to the next pass.
    Queued(Plan),
    /// There is a plan, but its objects cannot be written.
    Blocked(Plan, Cause),
    /// No pod that serves was touched.
    Unplanned(Cause),
}

/// A condition without its bookkeeping. The first part is `None` for Unknown.
type Finding = (Option<bool>, Cause);

pub fn assess(observed: &Observed, outcome: &Outcome, knowledge: Knowledge) -> InferenceModelStatus {
    let census = Census::of(observed);
    let progress = progressing(outcome, &census);
    let is_at_rest = matches!(progress.1.reason, Reason::Complete | Reason::ScaledToZero);
    let for_kstatus = if progress.0 == Some(true) { RECONCILING } else { STALLED };
    let findings = [
        (PLANNED, Some(planned(outcome))),
        (READY, ready(outcome, &census)),
        (PROGRESSING, Some(progress.clone())),
        (DEGRADED, Some(degraded(outcome, &census))),
        (for_kstatus, (!is_at_rest).then_some((Some(true), progress.1))),
    ];
    let conditions = findings.into_iter().filter_map(|(kind, finding)| Some(condition(kind, finding?, observed)));
    InferenceModelStatus {
        observed_generation: observed.metadata.generation,
        endpoint: observed.has_service.then(|| build::endpoint(&observed.metadata)),
        replicas: census.current.existing + census.outdated.existing,
        ready_replicas: census.current.ready + census.outdated.ready,
        selector: observed.metadata.name.as_deref().map(build::selector),
        plan: match outcome {
            Outcome::Applied(plan, _) | Outcome::Queued(plan) | Outcome::Blocked(plan, _) => Some(plan.clone()),
            Outcome::Unplanned(_) => observed.status.plan.clone(),
        },
        collective_mode: observed.status.collective_mode.clone(),
        source: knowledge.source,
        measurements: knowledge.measurements,
        observed_replan: observed.replan().map(str::to_owned),
        conditions: conditions.collect(),
    }
}

/// One word for how the model is doing.
pub fn state(status: &InferenceModelStatus) -> Option<String> {
    find(status, PROGRESSING).map(|progressing| progressing.reason.clone())
}

/// The verdict that was last given, if nothing has been asked since.
pub fn standing_verdict(observed: &Observed) -> Option<Cause> {
    let status = &observed.status;
    let planned = find(status, PLANNED).filter(|_| {
        status.observed_generation == observed.metadata.generation
            && status.observed_replan.as_deref() == observed.replan()
    })?;
    Some(serde_json::from_value::<Reason>(planned.reason.as_str().into()).ok()?.because(&planned.message))
}

fn planned(outcome: &Outcome) -> Finding {
    match outcome {
        Outcome::Applied(plan, _) | Outcome::Queued(plan) | Outcome::Blocked(plan, _) => {
            (Some(true), Reason::Fits.because(&plan.summary))
        }
        Outcome::Unplanned(cause) => ((!cause.reason.is_undecided()).then_some(false), cause.clone()),
    }
}

/// Only pods of the current template count, so that waiting for Ready after an edit waits for that edit.
///
/// A model that is scaled to zero has no such condition: it does not serve, yet to kstatus False means unfinished.
fn ready(outcome: &Outcome, census: &Census) -> Option<Finding> {
    let cause = match (outcome, &census.trouble) {
        (Outcome::Blocked(_, trouble), _) => trouble.clone(),
        (Outcome::Queued(_), _) => underway(outcome, census),
        _ if census.current.ready > 0 => return Some((Some(true), Reason::Serving.because(census.headcount()))),
        (Outcome::Unplanned(cause), _) | (_, Some(cause)) => cause.clone(),
        _ if census.wanted == 0 => return None,
        _ => underway(outcome, census),
    };
    Some((Some(false), cause))
}

fn progressing(outcome: &Outcome, census: &Census) -> Finding {
    let (holds, cause) = match (outcome, trouble(outcome, census)) {
        (Outcome::Unplanned(cause), _) => (cause.reason.is_undecided(), cause.clone()),
        (Outcome::Queued(_), _) => (true, underway(outcome, census)),
        (_, Some(trouble)) => (false, trouble.clone()),
        _ if !census.is_complete() => (true, underway(outcome, census)),
        _ if census.wanted == 0 => (false, Reason::ScaledToZero.because("No replica is wanted.")),
        _ => (false, Reason::Complete.because(census.headcount())),
    };
    (Some(holds), cause)
}

fn degraded(outcome: &Outcome, census: &Census) -> Finding {
    match trouble(outcome, census) {
        Some(trouble) => (Some(true), trouble.clone()),
        None => (Some(false), Reason::NoFailures.because("No pod is failing.")),
    }
}

fn trouble<'a>(outcome: &'a Outcome, census: &'a Census) -> Option<&'a Cause> {
    match outcome {
        Outcome::Blocked(_, trouble) => Some(trouble),
        _ => census.trouble.as_ref(),
    }
}

fn underway(outcome: &Outcome, census: &Census) -> Cause {
    let headcount = census.headcount();
    match (&census.unschedulable, outcome) {
        (_, Outcome::Queued(_)) => {
            Reason::Starting.because("Its objects will be made after those of other new models.")
        }
        (Some(_), Outcome::Applied(_, Some(shortage))) => shortage.clone(),
        (Some(why), _) => Reason::Unschedulable.because(format!("A pod waits for a node: {why}")),
        _ if census.outdated.existing > 0 => {
            Reason::RollingOut.because(format!("{headcount} Earlier pods still serving: {}.", census.outdated.ready))
        }
        _ if census.current.existing > census.wanted => Reason::ScalingDown.because(headcount),
        _ => Reason::Starting.because(format!("{headcount} A pod downloads, loads and warms up before it serves.")),
    }
}

fn condition(kind: &str, (holds, Cause { reason, mut message }): Finding, observed: &Observed) -> Condition {
    let status = holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
    let unchanged = find(&observed.status, kind).filter(|earlier| earlier.status == status);
    message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
    Condition {
        type_: kind.to_owned(),
        status: status.to_owned(),
        reason: reason.name().to_owned(),
        message,
        observed_generation: observed.metadata.generation,
        last_transition_time: unchanged.map_or(Time(Timestamp::now()), |earlier| earlier.last_transition_time.clone()),
    }
}

fn find<'a>(status: &'a InferenceModelStatus, kind: &str) -> Option<&'a Condition> {
    status.conditions.iter().find(|condition| condition.type_ == kind)
}
