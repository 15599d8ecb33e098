//! `spec.scaling`. A background task asks a model's pods for their load, and has the model reconciled when the
//! [`autoscaler`] wants another number of replicas.

mod autoscaler;
mod demand;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use futures::future::join_all;
use serde::Deserialize;
use shardwright_protocol::Load;

use crate::observe::Observed;
use crate::pods::{ContainerRun, ModelPod, Stage};
use crate::readyz;
use crate::reason::{Cause, Reason};
pub use autoscaler::Policy;
use autoscaler::{Autoscaler, Sample};
pub use demand::Demand;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// However short `idleSeconds` is, a model that wakes has this long to get a node.
const SCHEDULING_TIME: Duration = Duration::from_secs(30);
/// It has this long to get a running container once it has a node, or if it has yet to show that it can serve.
const LAUNCH_TIME: Duration = Duration::from_secs(600);
/// A pod that has crashed more often than this no longer keeps its model awake by loading.
const MAX_RESTARTS: i32 = 2;
/// So many samples in a row must lack a pod before the status says so.
const TOLERATED_GAPS: u32 = 5;

/// Its task ends when it is dropped.
pub struct Scaler(Arc<Mutex<State>>);

struct State {
    autoscaler: Autoscaler,
    policy: Policy,
    demand: Demand,
    serving: Vec<ContainerRun>,
    /// A start is never cut short, or a model that takes longer than `idleSeconds` to load would never serve.
    is_loading: bool,
    /// How long after `asleep_at` the model stays awake with no running container.
    launch_time: Duration,
    asleep_at: Instant,
    gaps: u32,
    problem: Option<String>,
}

impl Scaler {
    /// `wake` has the model reconciled.
    pub fn start(observed: &Observed, policy: Policy, demand: Demand, wake: impl Fn() + Send + 'static) -> Self {
        // A model that has no stored number starts awake, to show that it can serve.
        let running = || observed.desired().map_or(1, |(_, replicas)| replicas.max(1));
        let replicas = observed.status.desired_replicas.unwrap_or_else(running);
        let state = Arc::new(Mutex::new(State::new(replicas, policy, demand, Instant::now())));
        tokio::spawn(sample_until_dropped(Arc::downgrade(&state), wake));
        Self(state)
    }

    /// As a request would.
    pub fn wake(&self) {
        lock(&self.0).autoscaler.wake(Instant::now());
    }

    pub fn replicas(&self, observed: &Observed, policy: Policy) -> i32 {
        let state = &mut *lock(&self.0);
        state.demand.take().inspect(|_| state.autoscaler.wake(Instant::now()));
        let replicas = observed.replicas();
        let starting = replicas.iter().filter(|pod| pod.stage == Stage::Starting);
        state.policy = policy;
        state.serving = observed.serving().cloned().collect();
        state.is_loading = starting.filter_map(|pod| pod.process.as_ref()).any(|run| run.restarts <= MAX_RESTARTS);
        state.launch_time = launch_time(&replicas, !observed.status.ready_revisions.is_empty());
        state.autoscaler.replicas(&policy)
    }

    /// The ScalingActive condition.
    pub fn condition(&self) -> (bool, Cause) {
        let State { policy: Policy { min, max, target, obstacle_to_waking, .. }, problem, .. } = &*lock(&self.0);
        let mut following = format!("The model has {min} to {max} replicas, one for every {target} requests.");
        following.extend(obstacle_to_waking.map(|why| format!(" It does not sleep, since {why}.")));
        match problem {
            Some(problem) => (false, Reason::LoadUnknown.because(format!("No replica is removed, since {problem}."))),
            None => (true, Reason::FollowsLoad.because(following)),
        }
    }
}

impl State {
    fn new(replicas: i32, policy: Policy, demand: Demand, now: Instant) -> Self {
        Self {
            autoscaler: Autoscaler::new(replicas, now),
            policy,
            demand,
            serving: Vec::new(),
            is_loading: false,
            launch_time: Duration::ZERO,
            asleep_at: now,
            gaps: 0,
            problem: None,
        }
    }

    /// Returns whether the model needs a reconcile.
    fn take_sample(&mut self, loads: Vec<Result<Load, String>>, now: Instant) -> bool {
        let before = (self.autoscaler.replicas(&self.policy), self.problem.is_some());
        if before.0 == 0 {
            self.asleep_at = now;
        }
        let waiting = self.demand.take();
        waiting.inspect(|_| self.autoscaler.wake(now));

        let is_starting = self.is_loading || now - self.asleep_at < self.launch_time;
        let known = || loads.iter().flatten();
        let idle = known().map(|load| load.idle_seconds).chain(is_starting.then_some(0)).min();
        let problem = loads.iter().find_map(|load| load.clone().err());
        let sample = Sample {
            requests: known().map(|load| load.requests).chain(waiting).fold(0, u32::saturating_add),
            active_at: idle.and_then(|seconds| now.checked_sub(Duration::from_secs(seconds.into()))),
            is_complete: problem.is_none(),
        };
        self.autoscaler.observe(sample, &self.policy, now);
        self.gaps = if problem.is_some() { self.gaps.saturating_add(1) } else { 0 };
        self.problem = problem.filter(|_| self.gaps >= TOLERATED_GAPS);
        before != (self.autoscaler.replicas(&self.policy), self.problem.is_some())
    }
}

/// Zero once a replica serves or has failed.
fn launch_time(replicas: &[ModelPod], has_served: bool) -> Duration {
    let active = || replicas.iter().filter(|pod| pod.is_active());
    if active().any(|pod| pod.is_ready() || pod.failure.is_some()) {
        return Duration::ZERO;
    }
    if has_served && active().all(|pod| pod.node.is_none()) { SCHEDULING_TIME } else { LAUNCH_TIME }
}

async fn sample_until_dropped(state: Weak<Mutex<State>>, wake: impl Fn()) -> Option<()> {
    loop {
        tokio::time::sleep(SAMPLE_INTERVAL).await;
        let pods = lock(&*state.upgrade()?).serving.clone();
        let loads = join_all(pods.iter().map(ask)).await;
        if lock(&*state.upgrade()?).take_sample(loads, Instant::now()) {
            wake();
        }
    }
}

async fn ask(ContainerRun { pod, address, .. }: &ContainerRun) -> Result<Load, String> {
    match readyz::get(*address).await {
        Ok((true, answer)) => Load::deserialize(&answer["load"])
            .map_err(|_| format!("the image of pod {pod} is too old to report its load; replan with a newer one")),
        _ => Err(format!("pod {pod} does not answer the operator; is {address} closed to it?")),
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::{Value, json};

    use super::*;

    /// The second at which a model with `idleSeconds: 1` sleeps again, if a request woke it at second 101 and left.
    fn sleeps_at(launch_time: Duration, is_loading: bool) -> Option<u64> {
        let scaling = serde_json::from_str(r#"{"minReplicas": 0, "idleSeconds": 1}"#).unwrap();
        let (policy, start) = (Policy::new(&scaling, None, None), Instant::now());
        let mut state = State { launch_time, is_loading, ..State::new(0, policy, Demand::default(), start) };
        (1..1000).find(|&second| {
            if second == 101 {
                state.demand.add();
            }
            state.take_sample(Vec::new(), start + Duration::from_secs(second));
            second > 100 && state.autoscaler.replicas(&policy) == 0
        })
    }

    #[test]
    fn a_waking_model_gets_a_while_to_launch_and_any_time_to_load() {
        let with = |pod: Value, has_served| {
            sleeps_at(launch_time(&[(&serde_json::from_value::<Pod>(pod).unwrap()).into()], has_served), false)
        };
        let pulling = json!({"spec": {"nodeName": "a", "containers": []}});
        assert_eq!([with(json!({}), true), with(json!({}), false), with(pulling, true)], [131, 701, 701].map(Some));
        let crashed = json!([{"name": "runtime", "lastState": {"terminated": {"exitCode": 1}}}]);
        assert_eq!(with(json!({"status": {"containerStatuses": crashed}}), false), Some(102));
        assert_eq!(sleeps_at(Duration::ZERO, true), None);
    }
}
