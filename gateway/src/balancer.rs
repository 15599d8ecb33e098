//! Picks the pod that is likely to hold a prompt's prefix, unless that pod is overloaded.
//!
//! Rendezvous hashing makes all replicas of the gateway agree without talking to each other. Each also remembers where
//! it sent a prompt, so that a conversation stays with its cache when pods are added, or after it had to move.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::prefix::{Prefix, hash};

/// 2 MiB of entries.
const REMEMBERED: usize = 1 << 18;
/// A pod is overloaded once it has this many requests more than the least loaded one, and a quarter of those on top.
const SLACK: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// The same on every replica of the gateway.
    pub id: u32,
    /// The requests that this replica of the gateway has open there.
    pub load: usize,
}

/// A direct-mapped cache from a hash to a pod. An entry is half of the hash, and the pod's id.
pub struct Balancer(Box<[AtomicU64]>);

impl Default for Balancer {
    fn default() -> Self {
        Self((0..REMEMBERED).map(|_| AtomicU64::new(0)).collect())
    }
}

impl Balancer {
    /// An index into `pods`, unless there are none.
    pub fn choose(&self, pods: &[Candidate], prefix: Option<&Prefix>) -> Option<usize> {
        let least = pods.iter().map(|pod| pod.load).min()?;
        let Some(prefix) = prefix else { return highest(pods, fastrand::u64(..), |pod| pod.load == least) };
        // Moving a conversation costs its whole history, so it puts up with more.
        let slack = if prefix.has_history { 2 * SLACK } else { SLACK };
        let has_room = |pod: &Candidate| pod.load < least + slack + least / 4;

        // Prompts with one head share a pod until they overload it. From then on every pod is worth having that head,
        // and they are spread by conversation.
        let spread_mark = hash(("spread", prefix.head));
        let key = if self.get(spread_mark).is_some() { prefix.conversation } else { prefix.head };
        let earlier = prefix.ends.iter().rev().find_map(|end| self.get(*end));
        let home = pods.iter().position(|pod| Some(pod.id) == earlier).or_else(|| highest(pods, key, |_| true))?;
        let chosen = if has_room(&pods[home]) {
            home
        } else {
            self.set(spread_mark, 0);
            highest(pods, prefix.conversation, has_room)?
        };
        if let Some(end) = prefix.ends.back() {
            self.set(*end, pods[chosen].id);
        }
        Some(chosen)
    }

    fn get(&self, hash: u64) -> Option<u32> {
        let entry = self.0[hash as usize % REMEMBERED].load(Relaxed);
        (entry >> 32 == hash >> 32).then_some(entry as u32)
    }

    fn set(&self, hash: u64, id: u32) {
        self.0[hash as usize % REMEMBERED].store(hash >> 32 << 32 | u64::from(id), Relaxed);
    }
}

/// Rendezvous hashing: of the pods that are allowed, the one that scores highest for `key`.
fn highest(pods: &[Candidate], key: u64, is_allowed: impl Fn(&Candidate) -> bool) -> Option<usize> {
    (0..pods.len()).filter(|index| is_allowed(&pods[*index])).max_by_key(|index| hash((key, pods[*index].id)))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::prefix::tests::chat;

    fn pods(loads: &[usize]) -> Vec<Candidate> {
        (1..).zip(loads).map(|(id, &load)| Candidate { id, load }).collect()
    }

    fn choose(balancer: &Balancer, loads: &[usize], system: &str, turns: &[&str]) -> usize {
        balancer.choose(&pods(loads), Some(&chat(system, turns))).unwrap()
    }

    #[test]
    fn replicas_agree_and_different_prompts_use_all_pods() {
        let (one, other) = (Balancer::default(), Balancer::default());
        let mut counts = [0; 3];
        for system in (0..300).map(|number| number.to_string()) {
            let pod = choose(&one, &[0; 3], &system, &["a"]);
            assert_eq!(choose(&other, &[0; 3], &system, &["a", "b", "c"]), pod);
            assert_eq!(choose(&other, &[0; 3], &system, &["another question"]), pod);
            counts[pod] += 1;
        }
        assert!(counts.iter().all(|count| (70..130).contains(count)), "{counts:?}");
    }

    #[test]
    fn a_system_prompt_that_overloads_its_pod_is_spread_by_conversation() {
        let balancers = [Balancer::default(), Balancer::default()];
        let home = choose(&balancers[0], &[0; 3], "shared", &["early"]);
        let mut loads = [0; 3];
        loads[home] = SLACK;
        assert!(balancers.iter().all(|balancer| choose(balancer, &loads, "shared", &["late"]) != home));

        let first_turns = (0..30).map(|number| number.to_string()).map(|question| {
            let pod = choose(&balancers[0], &[0; 3], "shared", &[&question]);
            assert_eq!(choose(&balancers[1], &[0; 3], "shared", &[&question, "b", "c"]), pod);
            pod
        });
        assert_eq!(HashSet::<usize>::from_iter(first_turns).len(), 3);
        assert_eq!(choose(&balancers[0], &[0; 3], "shared", &["early", "b", "c"]), home);
    }

    #[test]
    fn a_conversation_leaves_its_pod_later_than_a_first_turn_would() {
        let (balancer, mut loads) = (Balancer::default(), [0; 3]);
        let home = choose(&balancer, &loads, "shared", &["a"]);
        for (load, stays) in [(2 * SLACK - 1, true), (2 * SLACK, false)] {
            loads[home] = load;
            assert_eq!(choose(&balancer, &loads, "shared", &["a", "b", "c"]) == home, stays);
        }
    }

    #[test]
    fn a_conversation_stays_with_its_cache_when_pods_are_added() {
        let balancer = Balancer::default();
        for system in (0..50).map(|number| number.to_string()) {
            let pod = choose(&balancer, &[0; 2], &system, &["a"]);
            assert_eq!(choose(&balancer, &[0; 8], &system, &["a", "b", "c"]), pod);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn no_pod_gets_far_ahead(count in 1..9usize, systems in prop::collection::vec(0..3u8, 1..200)) {
            let (balancer, mut loads) = (Balancer::default(), vec![0; count]);
            for system in systems {
                let least = *loads.iter().min().unwrap();
                prop_assert_eq!(loads[balancer.choose(&pods(&loads), None).unwrap()], least);
                let pod = choose(&balancer, &loads, &system.to_string(), &["a"]);
                loads[pod] += 1;
                prop_assert!(loads[pod] <= least + SLACK + least / 4);
            }
        }
    }
}
