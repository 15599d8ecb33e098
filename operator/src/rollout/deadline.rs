//! Decides when the pods of an edit have failed, or have stopped making progress.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use crate::pods::{ModelPod, Role, Stage};
use crate::reason::{Cause, Reason};

pub const DEFAULT_SECONDS: u32 = 600;
/// Long enough for the kubelet's second try, which comes after 10 s.
const RETRY_WAIT: Duration = Duration::from_secs(15);
/// One eviction is the node's doing. More suggest that the pod is the cause.
const MAX_EVICTIONS: usize = 2;

/// What is seen of a rollout at one time.
pub struct Rollout<'a> {
    /// The replicas of the edit.
    pub pods: Vec<&'a ModelPod>,
    pub failure: Option<&'a Cause>,
    /// When a starting pod last said that it got further.
    pub moved_at: Option<Instant>,
    /// It waits for something that is not the edit's fault, so the time does not count.
    pub is_paused: bool,
    pub deadline: Duration,
}

/// The times of one rollout. They start again if the operator does.
pub struct Clock {
    /// An undone edit returns to a template whose pods may have been evicted long ago.
    evicted_before: Vec<String>,
    steps: usize,
    was_paused: bool,
    moved_at: Instant,
    failing_since: Option<Instant>,
}

impl Clock {
    pub fn start(pods: &[ModelPod], now: Instant) -> Self {
        let evicted_before =
            pods.iter().filter(|pod| pod.stage == Stage::Finished).map(|pod| pod.name.clone()).collect();
        Self { evicted_before, steps: 0, was_paused: false, moved_at: now, failing_since: None }
    }

    /// Breaks with the cause if the rollout has failed, and otherwise says when to look again.
    pub fn check(&mut self, rollout: &Rollout, now: Instant) -> ControlFlow<Cause, Duration> {
        let evicted =
            rollout.pods.iter().filter(|pod| pod.stage == Stage::Finished && !self.evicted_before.contains(&pod.name));
        if let Some(cause) = evicted.filter_map(|pod| pod.failure.as_ref()).nth(MAX_EVICTIONS) {
            return ControlFlow::Break(cause.clone());
        }
        let steps = rollout.pods.iter().copied().map(steps_taken).sum();
        let has_moved = steps > self.steps || self.was_paused || rollout.is_paused;
        self.moved_at = if has_moved { now } else { self.moved_at.max(rollout.moved_at.unwrap_or(self.moved_at)) };
        (self.steps, self.was_paused) = (steps, rollout.is_paused);

        let failure = rollout.failure.and_then(|failure| Some((failure, patience(failure)?)));
        self.failing_since = failure.map(|_| self.failing_since.unwrap_or(now));
        let (cause, due) = match failure.zip(self.failing_since) {
            Some(((failure, patience), since)) => (failure.clone(), since + patience),
            None => (stalled(rollout), self.moved_at + rollout.deadline),
        };
        if due <= now { ControlFlow::Break(cause) } else { ControlFlow::Continue(due - now) }
    }
}

fn steps_taken(pod: &ModelPod) -> usize {
    let steps = [true, pod.node.is_some(), pod.process.is_some(), pod.is_ready()];
    steps.into_iter().filter(|&is_taken| is_taken && pod.is_active()).count()
}

/// How long a failure may last. Quota and GPU memory free up as old pods go, so they have only the deadline.
fn patience(failure: &Cause) -> Option<Duration> {
    match failure.reason {
        Reason::GpuMemoryInUse => None,
        Reason::AdmissionDenied if super::is_quota_refusal(&failure.message) => None,
        Reason::AdmissionDenied | Reason::ImageUnavailable | Reason::ContainerNotCreated => Some(RETRY_WAIT),
        _ => Some(Duration::ZERO),
    }
}

fn stalled(rollout: &Rollout) -> Cause {
    let state = match (rollout.pods.iter().find(|pod| pod.stage == Stage::Starting), rollout.failure) {
        (_, Some(failure)) => failure.message.clone(),
        (Some(replica), _) => {
            let what = if matches!(replica.role, Role::Group { .. }) { "A pod of group" } else { "Pod" };
            let name = &replica.name;
            match replica {
                ModelPod { unschedulable: Some(why), .. } => format!("{what} {name} found no node: {why}"),
                ModelPod { node: None, .. } => format!("No scheduler took {} {name}.", what.to_lowercase()),
                ModelPod { process: None, .. } => format!("{what} {name} did not start; its Events say why."),
                _ => format!("{what} {name} ran, but got no further."),
            }
        }
        (None, None) => "No further pod was made.".to_owned(),
    };
    Reason::ProgressDeadlineExceeded.because(format!("No progress for {} s. {state}", rollout.deadline.as_secs()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::pod;

    /// Checks at each of these seconds, and returns the first failure.
    fn first_failure<'a>(seconds: &[u64], at: impl Fn(u64, Instant) -> Rollout<'a>) -> Option<(u64, Reason)> {
        let start = Instant::now();
        let mut clock = Clock::start(&[], start);
        seconds.iter().find_map(|&second| {
            let now = start + Duration::from_secs(second);
            Some((second, clock.check(&at(second, now), now).break_value()?.reason))
        })
    }

    fn quiet<'a>() -> Rollout<'a> {
        Rollout {
            pods: Vec::new(),
            failure: None,
            moved_at: None,
            is_paused: false,
            deadline: Duration::from_secs(600),
        }
    }

    #[test]
    fn an_exit_fails_at_once_a_pull_after_a_retry_and_a_full_quota_at_the_deadline() {
        for (failure, expected) in [
            (Reason::RuntimeFailed.because(""), (0, Reason::RuntimeFailed)),
            (Reason::ImageUnavailable.because(""), (15, Reason::ImageUnavailable)),
            (Reason::AdmissionDenied.because("violates PodSecurity"), (15, Reason::AdmissionDenied)),
            (Reason::GpuMemoryInUse.because(""), (600, Reason::ProgressDeadlineExceeded)),
            (Reason::AdmissionDenied.because("exceeded quota: gpus"), (600, Reason::ProgressDeadlineExceeded)),
        ] {
            let failing = |_, _| Rollout { failure: Some(&failure), ..quiet() };
            assert_eq!(first_failure(&[0, 14, 15, 599, 600], failing), Some(expected));
        }
        let pull = Reason::ImageUnavailable.because("");
        let passing = |second, _| Rollout { failure: (second != 10).then_some(&pull), ..quiet() };
        assert_eq!(first_failure(&[0, 10, 20, 30], passing), None);
    }

    #[test]
    fn the_deadline_runs_from_the_last_step_byte_or_pause() {
        let seconds = [0, 500, 1099, 1100];
        let [pending, placed] = ["", "a"].map(|node| ModelPod::from(&pod("p", "llama", node, 1)));
        let late = Some((1100, Reason::ProgressDeadlineExceeded));
        let scheduled = |second, _| Rollout { pods: vec![if second < 500 { &pending } else { &placed }], ..quiet() };
        assert_eq!(first_failure(&seconds, scheduled), late);
        assert_eq!(
            first_failure(&seconds, |second, now| Rollout { moved_at: (second == 500).then_some(now), ..quiet() }),
            late
        );
        assert_eq!(first_failure(&seconds, |second, _| Rollout { is_paused: second < 500, ..quiet() }), late);
    }

    #[test]
    fn only_repeated_evictions_fail_an_edit() {
        let mut evicted = ModelPod::from(&pod("p", "llama", "a", 1));
        (evicted.stage, evicted.failure) = (Stage::Finished, Some(Reason::PodEvicted.because("")));
        let evictions = |count, _| Rollout { pods: vec![&evicted; count as usize], ..quiet() };
        assert_eq!(first_failure(&[1, 2, 3], evictions), Some((3, Reason::PodEvicted)));
        let now = Instant::now();
        assert!(Clock::start(std::slice::from_ref(&evicted), now).check(&evictions(3, now), now).is_continue());
    }
}
