//! Computes the status from what a reconcile observed and did.

mod features;
mod publish;
mod replicas;
mod sleep;
#[cfg(test)]
mod tests;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use shardwright_crds::{DesiredGroups, Download, InferenceModelStatus, Plan};
use shardwright_planner::Bytes;

use crate::build;
use crate::history::History;
use crate::observe::{ModelFacts, Observed};
use crate::reason::{Cause, Reason};
pub use features::Features;
pub use publish::publish;
pub use replicas::ReplicaCounts;
use sleep::Sleep;

const PLANNED: &str = "Planned";
const READY: &str = "Ready";
const PROGRESSING: &str = "Progressing";
const DEGRADED: &str = "Degraded";
/// For kstatus, which Flux and Helm use to wait. These two are present only while True.
const RECONCILING: &str = "Reconciling";
const STALLED: &str = "Stalled";

/// The most that the note of an Event may hold.
const MESSAGE_BYTES: usize = 1024;

/// How far a reconcile got.
pub enum Outcome {
    /// The objects are up to date. The cause is set if a pod is waiting for GPUs.
    Applied(Plan, Option<Cause>),
    /// The model's first plan, whose objects the next reconcile will create.
    Queued(Plan),
    /// There is a plan, but its objects cannot be written.
    Blocked(Plan, Cause),
    /// There is no plan for the spec, or it was rolled back. The pods keep an earlier revision.
    Unplanned(Cause),
}

/// A condition's status (`None` for Unknown), reason and message.
type ConditionState = (Option<bool>, Cause);

pub fn assess(
    observed: &Observed,
    outcome: &Outcome,
    facts: ModelFacts,
    history: History,
    download: Option<Download>,
) -> InferenceModelStatus {
    let counts = ReplicaCounts::of(observed);
    let mut progress = progressing(outcome, &counts);
    if let Some(download) = download.filter(|_| progress.0 == Some(true)) {
        progress.1.message += &describe(download);
    }
    let (mut readiness, mut degradation) = (ready(outcome, &counts), degraded(outcome, &counts));
    let is_asleep = counts.wanted == 0 && observed.spec.as_ref().is_ok_and(|spec| spec.scaling.is_some());
    if is_asleep && !matches!(outcome, Outcome::Blocked(..) | Outcome::Queued(_)) {
        let sleep = Sleep::of(observed, &history);
        if progress.1.reason == Reason::ScaledToZero {
            progress.1 = sleep.cause();
        }
        match sleep {
            Sleep::Proven => readiness = Some((Some(true), sleep.cause())),
            Sleep::Unproven => {}
            Sleep::Failed(cause) => {
                (readiness, degradation) = (Some((Some(false), cause.clone())), (Some(true), cause))
            }
        }
    }
    let running = history.running.map(|revision| revision.plan).or_else(|| observed.status.plan.clone());
    let plan = match outcome {
        Outcome::Applied(plan, _) | Outcome::Queued(plan) => Some(plan.clone()),
        Outcome::Blocked(plan, _) => running.or(Some(plan.clone())),
        Outcome::Unplanned(_) => running,
    };
    // A rollback that has yet to be applied must not be stored with the template that failed.
    let groups =
        observed.desired_groups.clone().filter(|_| plan.as_ref().is_some_and(|plan| observed.has_applied(plan)));
    let is_at_rest = matches!(progress.1.reason, Reason::Complete | Reason::ScaledToZero | Reason::Sleeping);
    let for_kstatus = if progress.0 == Some(true) { RECONCILING } else { STALLED };
    let findings = [
        (PLANNED, Some(planned(outcome))),
        (READY, readiness),
        (PROGRESSING, Some(progress.clone())),
        (DEGRADED, Some(degradation)),
        (for_kstatus, (!is_at_rest).then_some((Some(true), progress.1))),
    ];
    let conditions = findings.into_iter().filter_map(|(kind, finding)| Some(condition(kind, finding?, observed)));
    InferenceModelStatus {
        observed_generation: observed.metadata.generation,
        endpoint: observed.has_service.then(|| build::endpoint(&observed.metadata)),
        replicas: counts.current.existing + counts.outdated.existing,
        ready_replicas: counts.current.ready + counts.outdated.ready,
        selector: observed.metadata.name.as_deref().map(|name| build::selector(name, groups.is_some())),
        plan,
        desired_groups: groups
            .map(|(revision, replicas)| DesiredGroups { replicas, pod_template: revision.pod_template }),
        download,
        ready_revisions: history.ready,
        rollback: history.rollback,
        collective_mode: observed.status.collective_mode.clone(),
        source: facts.source,
        draft_source: facts.draft_source,
        measurements: facts.measurements,
        legacy_runtime_image: facts.legacy_runtime_image,
        observed_replan: observed.replan().map(str::to_owned),
        conditions: conditions.collect(),
        ..Default::default()
    }
}

/// The reason of the Progressing condition.
pub fn progress_reason(status: &InferenceModelStatus) -> Option<String> {
    find(status, PROGRESSING).map(|progressing| progressing.reason.clone())
}

/// The reason and message of the Planned condition, unless there has been an edit or a replan since.
pub fn last_verdict(observed: &Observed) -> Option<Cause> {
    let status = &observed.status;
    let planned = find(status, PLANNED).filter(|_| {
        status.observed_generation == observed.metadata.generation
            && status.observed_replan.as_deref() == observed.replan()
    })?;
    cause_of(planned)
}

fn cause_of(condition: &Condition) -> Option<Cause> {
    Some(serde_json::from_value::<Reason>(condition.reason.as_str().into()).ok()?.because(&condition.message))
}

fn planned(outcome: &Outcome) -> ConditionState {
    match outcome {
        Outcome::Applied(plan, _) | Outcome::Queued(plan) | Outcome::Blocked(plan, _) => {
            (Some(true), Reason::Fits.because(&plan.summary))
        }
        Outcome::Unplanned(cause) => ((!cause.reason.is_undecided()).then_some(false), cause.clone()),
    }
}

/// Only pods of the current template count, so that waiting for Ready after an edit waits for that edit.
///
/// A model that is scaled to zero has no Ready condition: it does not serve, but kstatus would read False as
/// unfinished.
fn ready(outcome: &Outcome, counts: &ReplicaCounts) -> Option<ConditionState> {
    let cause = match (outcome, &counts.failure) {
        (Outcome::Blocked(_, failure), _) => failure.clone(),
        (Outcome::Queued(_), _) => in_progress(outcome, counts),
        _ if counts.current.ready > 0 => return Some((Some(true), Reason::Serving.because(counts.summary()))),
        (Outcome::Unplanned(cause), _) | (_, Some(cause)) => cause.clone(),
        _ if counts.wanted == 0 => return None,
        _ => in_progress(outcome, counts),
    };
    Some((Some(false), cause))
}

fn progressing(outcome: &Outcome, counts: &ReplicaCounts) -> ConditionState {
    let (holds, cause) = match (outcome, failure(outcome, counts)) {
        (Outcome::Unplanned(cause), _) => (cause.reason.is_undecided(), cause.clone()),
        (Outcome::Queued(_), _) => (true, in_progress(outcome, counts)),
        (_, Some(failure)) => (false, failure.clone()),
        _ if !counts.is_complete() => (true, in_progress(outcome, counts)),
        _ if counts.wanted == 0 => (false, Reason::ScaledToZero.because("No replica is wanted.")),
        _ => (false, Reason::Complete.because(counts.summary())),
    };
    (Some(holds), cause)
}

fn degraded(outcome: &Outcome, counts: &ReplicaCounts) -> ConditionState {
    match failure(outcome, counts) {
        Some(failure) => (Some(true), failure.clone()),
        None => (Some(false), Reason::NoFailures.because("No pod is failing.")),
    }
}

fn failure<'a>(outcome: &'a Outcome, counts: &'a ReplicaCounts) -> Option<&'a Cause> {
    match outcome {
        Outcome::Blocked(_, failure) => Some(failure),
        Outcome::Unplanned(cause) if cause.reason == Reason::RolledBack => counts.failure.as_ref().or(Some(cause)),
        _ => counts.failure.as_ref(),
    }
}

pub fn in_progress(outcome: &Outcome, counts: &ReplicaCounts) -> Cause {
    let summary = counts.summary();
    match (&counts.unschedulable, outcome) {
        (_, Outcome::Queued(_)) => {
            Reason::Starting.because("Its objects will be made after those of other new models.")
        }
        (Some(_), Outcome::Applied(_, Some(shortage))) => shortage.clone(),
        (Some(why), _) => Reason::Unschedulable.because(format!("A pod waits for a node: {why}")),
        _ if let Some(refused) = &counts.quota_wait => {
            Reason::RollingOut.because(format!("{summary} A new pod waits for quota: {}", refused.message))
        }
        _ if counts.outdated.existing > 0 => {
            Reason::RollingOut.because(format!("{summary} Earlier pods still serving: {}.", counts.outdated.ready))
        }
        _ if counts.current.existing > counts.wanted => Reason::ScalingDown.because(summary),
        _ => counts.eviction.clone().unwrap_or_else(|| {
            Reason::Starting.because(format!("{summary} A pod downloads, loads and warms up before it serves."))
        }),
    }
}

fn describe(Download { done_bytes, total_bytes, seconds_left }: Download) -> String {
    let left = match seconds_left {
        Some(seconds @ ..120) => format!(", about {seconds} s left"),
        Some(seconds) => format!(", about {} min left", seconds / 60),
        None => String::new(),
    };
    format!(" Downloaded {} of {}{left}.", Bytes(done_bytes), Bytes(total_bytes))
}

fn condition(kind: &str, (holds, Cause { reason, mut message }): ConditionState, observed: &Observed) -> Condition {
    let status = holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
    let unchanged = find(&observed.status, kind).filter(|earlier| earlier.status == status);
    shorten(&mut message);
    Condition {
        type_: kind.to_owned(),
        status: status.to_owned(),
        reason: reason.name().to_owned(),
        message,
        observed_generation: observed.metadata.generation,
        last_transition_time: unchanged.map_or(Time(Timestamp::now()), |earlier| earlier.last_transition_time.clone()),
    }
}

fn shorten(message: &mut String) {
    message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
}

fn find<'a>(status: &'a InferenceModelStatus, kind: &str) -> Option<&'a Condition> {
    status.conditions.iter().find(|condition| condition.type_ == kind)
}
