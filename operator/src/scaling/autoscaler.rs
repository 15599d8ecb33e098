//! Turns samples of a model's load into a number of replicas. It adds them within seconds, and removes them slowly.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use shardwright_crds::{Plan, Scaling};

/// Replicas are added for the median of so many samples, so that a spike starts no pod that would come too late for it.
const SCALE_UP_SAMPLES: usize = 5;
/// Beyond this, each stream on a GPU gets noticeably slower.
const MAX_DEFAULT_TARGET: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Policy {
    pub min: i32,
    pub max: i32,
    /// Requests for each replica.
    pub target: u32,
    pub idle: Duration,
    pub scale_down: Duration,
    /// Why `min` is 1 although the spec says 0.
    pub obstacle_to_waking: Option<&'static str>,
}

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// Running and queued, on all pods and on the gateway.
    pub requests: u32,
    /// When the model was last in use, as far as this sample knows.
    pub active_at: Option<Instant>,
    /// If a pod has not answered, there may be more requests, so no replica is removed.
    pub is_complete: bool,
}

pub struct Autoscaler {
    replicas: i32,
    recent_requests: VecDeque<u32>,
    /// When each number of replicas was last needed.
    needed_at: BTreeMap<i32, Instant>,
    active_at: Instant,
}

impl Policy {
    pub fn new(scaling: &Scaling, plan: Option<&Plan>, obstacle_to_waking: Option<&'static str>) -> Self {
        let half_a_batch = plan.map_or(u64::MAX, |plan| plan.max_batch_sequences / 2);
        let min = scaling.min_replicas.max(obstacle_to_waking.is_some().into());
        Self {
            min,
            max: scaling.max_replicas.max(min).max(1),
            target: scaling.target_requests.unwrap_or(half_a_batch.min(MAX_DEFAULT_TARGET) as u32).max(1),
            idle: Duration::from_secs(scaling.idle_seconds.into()),
            scale_down: Duration::from_secs(scaling.scale_down_seconds.into()),
            obstacle_to_waking,
        }
    }

    fn replicas_for(&self, requests: u32) -> i32 {
        requests.div_ceil(self.target).clamp(1, self.max as u32) as i32
    }
}

impl Autoscaler {
    /// Nothing is known of the time before, so `replicas` count as having just been needed.
    pub fn new(replicas: i32, now: Instant) -> Self {
        Self { replicas, recent_requests: VecDeque::new(), needed_at: [(replicas, now)].into(), active_at: now }
    }

    /// Also applies new bounds.
    pub fn replicas(&mut self, policy: &Policy) -> i32 {
        self.replicas = self.replicas.clamp(policy.min, policy.max);
        self.replicas
    }

    pub fn wake(&mut self, now: Instant) {
        (self.replicas, self.active_at) = (self.replicas.max(1), now);
    }

    pub fn observe(&mut self, sample: Sample, policy: &Policy, now: Instant) {
        self.active_at = self.active_at.max(sample.active_at.unwrap_or(self.active_at));
        if self.replicas == 0 || (sample.is_complete && now - self.active_at >= policy.idle) {
            return *self = Self { active_at: self.active_at, ..Self::new(policy.min, now) };
        }
        if self.recent_requests.len() == SCALE_UP_SAMPLES {
            self.recent_requests.pop_front();
        }
        self.recent_requests.push_back(sample.requests);
        let mut sorted = Vec::from(self.recent_requests.clone());
        sorted.sort_unstable_by(|one, other| other.cmp(one));
        let sustained = policy.replicas_for(sorted.get(SCALE_UP_SAMPLES / 2).copied().unwrap_or(0));

        let needed = policy.replicas_for(sample.requests).max(sustained);
        self.needed_at.insert(if sample.is_complete { needed } else { needed.max(self.replicas) }, now);
        self.needed_at.retain(|_, at| now - *at <= policy.scale_down);
        let peak = self.needed_at.keys().next_back().copied().unwrap_or(needed);
        self.replicas = self.replicas.min(peak).max(sustained);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    const POLICY: Policy = Policy {
        min: 0,
        max: 4,
        target: 8,
        idle: Duration::from_secs(60),
        scale_down: Duration::from_secs(20),
        obstacle_to_waking: None,
    };

    /// One sample a second, of which `None` is incomplete. Returns each second at which the replicas change, and to what.
    fn changes(policy: Policy, replicas: i32, load: impl IntoIterator<Item = Option<u32>>) -> Vec<(u64, i32)> {
        let start = Instant::now();
        let (mut autoscaler, mut changes) = (Autoscaler::new(replicas, start), Vec::new());
        for (second, requests) in (1..).zip(load) {
            let (before, now) = (autoscaler.replicas(&policy), start + Duration::from_secs(second));
            let active_at = requests.filter(|requests| *requests > 0).map(|_| now);
            active_at.inspect(|now| autoscaler.wake(*now));
            let sample = Sample { requests: requests.unwrap_or(0), active_at, is_complete: requests.is_some() };
            autoscaler.observe(sample, &policy, now);
            changes.extend(Some((second, autoscaler.replicas(&policy))).filter(|(_, after)| *after != before));
        }
        changes
    }

    fn phases(phases: &[(usize, u32)]) -> Vec<Option<u32>> {
        phases.iter().flat_map(|&(seconds, requests)| vec![Some(requests); seconds]).collect()
    }

    #[test]
    fn replicas_rise_within_seconds_fall_after_the_window_and_go_when_idle() {
        let load = phases(&[(10, 20), (30, 3), (100, 0), (1, 1)]);
        assert_eq!(changes(POLICY, 1, load.clone()), [(3, 3), (33, 1), (100, 0), (141, 1)]);
        assert_eq!(changes(Policy { min: 2, ..POLICY }, 2, load), [(3, 3), (33, 2)]);
    }

    #[test]
    fn neither_a_spike_nor_a_load_at_the_border_makes_them_flap() {
        assert_eq!(changes(POLICY, 1, phases(&[(9, 1), (2, 500), (40, 1)])), []);
        assert_eq!(changes(POLICY, 1, phases(&[(5, 9), (15, 7)].repeat(20))), [(3, 2)]);
    }

    #[test]
    fn no_replica_goes_while_a_pod_does_not_answer() {
        let load = [vec![None; 200], phases(&[(1, 0)])].concat();
        assert_eq!(changes(POLICY, 3, load), [(201, 0)]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn replicas_keep_their_bounds_and_none_goes_soon_after_it_came(
            min in 0..3,
            load in prop::collection::vec((1..80usize, prop_oneof![Just(0), 0..60u32]), 1..12),
        ) {
            let (policy, load) = (Policy { min, ..POLICY }, phases(&load));
            let changes = changes(policy, min.max(1), load.clone());
            for (index, &(second, replicas)) in changes.iter().enumerate() {
                prop_assert!((min..=policy.max).contains(&replicas));
                let before = index.checked_sub(1).map_or(min.max(1), |earlier| changes[earlier].1);
                let window = if replicas == 0 { policy.idle } else { policy.scale_down };
                let recent = &load[second.saturating_sub(window.as_secs()) as usize..second as usize];
                let most = recent.iter().flatten().max().unwrap();
                prop_assert!(replicas > before || *most <= replicas as u32 * policy.target, "{changes:?}");
            }
        }
    }
}
