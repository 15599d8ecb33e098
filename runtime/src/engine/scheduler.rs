//! Continuous batching: decides which tokens go into each step.
//!
//! Sequences run oldest first. Only the youngest can be partway through its prompt, so a long
//! prompt takes what the others leave of a step, and never holds them up.

use std::collections::VecDeque;

use shardwright_planner::BLOCK_TOKENS;

use super::blocks::Blocks;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub step_tokens: usize,
    pub sequences: usize,
    /// Enough for any one sequence by itself.
    pub blocks: u32,
}

pub struct Sequence<T> {
    /// The prompt, and then what has been generated.
    pub tokens: Vec<u32>,
    /// How many of them are in the KV cache.
    pub cached: usize,
    pub blocks: Vec<u32>,
    pub owner: T,
}

impl<T> Sequence<T> {
    fn blocks_needed(&self) -> usize {
        self.tokens.len().div_ceil(BLOCK_TOKENS as usize)
    }
}

pub struct Scheduler<T> {
    capacity: Capacity,
    blocks: Blocks,
    pub waiting: VecDeque<Sequence<T>>,
    pub running: Vec<Sequence<T>>,
    pub preemptions: u64,
}

impl<T> Scheduler<T> {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            blocks: Blocks::new(capacity.blocks),
            waiting: VecDeque::new(),
            running: Vec::new(),
            preemptions: 0,
        }
    }

    pub fn add(&mut self, tokens: Vec<u32>, owner: T) {
        self.waiting.push_back(Sequence { tokens, cached: 0, blocks: Vec::new(), owner });
    }

    /// Returns whether there was any to remove.
    pub fn remove(&mut self, is_over: impl Fn(&T) -> bool) -> bool {
        let before = self.running.len() + self.waiting.len();
        self.waiting.retain(|sequence| !is_over(&sequence.owner));
        for mut sequence in self.running.extract_if(.., |sequence| is_over(&sequence.owner)) {
            self.blocks.release(&mut sequence.blocks);
        }
        self.running.len() + self.waiting.len() < before
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn used_blocks(&self) -> usize {
        self.capacity.blocks as usize - self.blocks.free()
    }

    /// Whether the next [`schedule`](Self::schedule) will preempt nobody.
    pub fn has_room_to_continue(&self) -> bool {
        let wanted = |sequence: &Sequence<T>| sequence.blocks_needed() - sequence.blocks.len();
        self.running.iter().map(wanted).sum::<usize>() <= self.blocks.free()
    }

    /// Notes that a scheduled step has begun. A sequence that it completes gets `next` as its next token.
    pub fn advance(&mut self, shares: &[usize], next: u32) {
        for (sequence, share) in self.running.iter_mut().zip(shares) {
            sequence.cached += share;
            if sequence.cached == sequence.tokens.len() {
                sequence.tokens.push(next);
            }
        }
    }

    /// How many uncached tokens of each running sequence the next step takes. The step need not be run.
    pub fn schedule(&mut self) -> Vec<usize> {
        let (mut shares, mut budget) = (Vec::new(), self.capacity.step_tokens);
        while budget > 0 && (shares.len() < self.running.len() || self.admit()) {
            let sequence = &mut self.running[shares.len()];
            let needed = sequence.blocks_needed();
            if self.blocks.grow(&mut sequence.blocks, needed) {
                let share = budget.min(sequence.tokens.len() - sequence.cached);
                shares.push(share);
                budget -= share;
            } else {
                self.preempt_youngest();
            }
        }
        shares
    }

    /// A sequence starts only when its whole prompt has room, so that prefill is rarely thrown away.
    fn admit(&mut self) -> bool {
        let has_room = |next: &mut Sequence<T>| {
            self.running.len() < self.capacity.sequences && next.blocks_needed() <= self.blocks.free()
        };
        self.waiting.pop_front_if(has_room).map(|next| self.running.push(next)).is_some()
    }

    /// It keeps its tokens and its place in line, and computes its cache again when it resumes.
    fn preempt_youngest(&mut self) {
        if let Some(mut sequence) = self.running.pop() {
            self.blocks.release(&mut sequence.blocks);
            self.waiting.push_front(Sequence { cached: 0, ..sequence });
            self.preemptions += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use proptest::prelude::*;

    use super::{Capacity, Scheduler};

    #[derive(Debug)]
    struct Client {
        id: usize,
        left: usize,
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Plays the model's part too: each cache slot records whose token it holds.
        #[test]
        fn every_sequence_finishes_within_the_limits_and_reads_only_its_own_cache(
            jobs in prop::collection::vec((1..60usize, 1..36usize), 1..20),
            step_tokens in 1..50usize, sequences in 1..8usize, blocks in 6..20u32, cancelled in 0..30usize,
        ) {
            let mut scheduler = Scheduler::new(Capacity { step_tokens, sequences: sequences.min(step_tokens), blocks });
            let (mut arrivals, mut slots) = (jobs.iter().enumerate(), HashMap::new());
            for step in 0.. {
                if let Some((id, (prompt, left))) = arrivals.next() {
                    scheduler.add(vec![0; *prompt], Client { id, left: *left });
                } else if scheduler.is_idle() {
                    break;
                }
                prop_assert!(step < 20_000, "starved");

                let shares = scheduler.schedule();
                prop_assert!(
                    !shares.is_empty() && shares.len() == scheduler.running.len() && shares.len() <= sequences
                );
                prop_assert!(shares.iter().all(|share| *share > 0) && shares.iter().sum::<usize>() <= step_tokens);
                prop_assert!(
                    scheduler.running.iter().chain(&scheduler.waiting).is_sorted_by_key(|sequence| sequence.owner.id)
                );
                let held: HashSet<u32> =
                    scheduler.running.iter().flat_map(|sequence| sequence.blocks.clone()).collect();
                prop_assert!(held.len() == scheduler.used_blocks() && held.iter().all(|block| *block < blocks));

                for (sequence, share) in scheduler.running.iter_mut().zip(&shares) {
                    let (slot, end) =
                        (|position: usize| (sequence.blocks[position / 16], position % 16), sequence.cached + share);
                    slots.extend((sequence.cached..end).map(|at| (slot(at), (sequence.owner.id, at))));
                    prop_assert!((0..end).all(|at| slots[&slot(at)] == (sequence.owner.id, at)));
                    sequence.owner.left -= usize::from(end == sequence.tokens.len());
                }
                scheduler.advance(&shares, 0);
                if scheduler.has_room_to_continue() {
                    let preemptions = scheduler.preemptions;
                    prop_assert!(scheduler.schedule().len() >= shares.len() && scheduler.preemptions == preemptions);
                }
                scheduler.remove(|client| client.left == 0 || (step == 10 && client.id == cancelled));
            }
            prop_assert_eq!(scheduler.used_blocks(), 0);
        }
    }
}
