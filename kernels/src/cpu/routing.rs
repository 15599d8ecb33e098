//! `SelectExperts`: the router of a mixture of experts.
//!
//! ```text
//! scores = softmax or sigmoid(logits + logit_bias)
//! chosen = the top_k of scores + correction_bias, among the best groups
//! topk_weights = scale × expert_scales[chosen] × scores[chosen], over their sum if it renormalises
//! ```
//!
//! Shapes: `scores` is `[tokens, experts or more]`, and `topk_weights` is `[tokens, top_k]`.
//!
//! Tiling: a task takes some tokens. The calling thread then sorts the choices by expert, by counting them.

use super::disjoint::DisjointSlices;
use super::format::Half;
use super::kernels::{Kernels, views};
use super::math::{add, exp, max_of, sigmoid, sum_of};
use super::pool::VALUES_PER_TASK;
use super::simd::{Isa, widened};
use crate::{ExpertGroups, Routing, Scoring, SelectExperts};

/// What the CPU keeps in [`Routing::lists`].
pub(super) struct RoutingLists<'a> {
    /// For each choice, its expert among this rank's, or `local_experts` for another rank's.
    pub experts: &'a mut [u32],
    /// For each choice its row, and for each row its choice.
    pub rows: &'a mut [u32],
    pub choices: &'a mut [u32],
}

impl<'a> RoutingLists<'a> {
    pub fn new(words: &'a mut [u32], routing: Routing) -> Self {
        let (experts, rest) = words.split_at_mut(routing.choices());
        let (rows, rest) = rest.split_at_mut(routing.choices());
        Self { experts, rows, choices: &mut rest[..routing.choices()] }
    }

    /// The rows of this rank's experts, which come first.
    pub fn local_rows(&self, local_experts: usize) -> usize {
        self.choices.partition_point(|choice| (self.experts[*choice as usize] as usize) < local_experts)
    }

    /// Fills in the other lists from `experts`.
    fn sort(self, local_experts: usize) {
        let mut next_rows = vec![0; local_experts + 1];
        self.experts.iter().for_each(|expert| next_rows[*expert as usize] += 1);
        next_rows.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for ((expert, row), choice) in self.experts.iter().zip(self.rows).zip(0..) {
            *row = next_rows[*expert as usize];
            next_rows[*expert as usize] += 1;
            self.choices[*row as usize] = choice;
        }
    }
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn select_experts(self, op: SelectExperts) {
        let (Self { isa, pool, arena, .. }, routing, absent) = (self, op.routing, op.scores.emptied());
        views!(arena;
            logits: f32 = op.scores, logit_bias: u16 = op.logit_bias.unwrap_or(absent),
            correction_bias: f32 = op.correction_bias.unwrap_or(absent),
            expert_scales: u16 = op.expert_scales.unwrap_or(absent), topk_weights: f32 = routing.topk_weights,
            lists: u32 = routing.lists);
        let [logit_bias, expert_scales] = [logit_bias, expert_scales].map(|bits| widened::<F>(isa, bits));
        let (lists, top_k) = (RoutingLists::new(lists, routing), routing.topk_weights.columns);
        let (experts, topk_weights) = (DisjointSlices::new(lists.experts), DisjointSlices::new(topk_weights));

        // Choosing takes several passes over the scores.
        pool.run_in_chunks(op.scores.rows, VALUES_PER_TASK.div_ceil(8 * routing.experts), &|token| {
            // SAFETY: each token is taken once.
            let (chosen, weights) =
                unsafe { (experts.slice(token * top_k, top_k), topk_weights.slice(token * top_k, top_k)) };
            let mut keys = logits[token * op.scores.columns..][..routing.experts].to_vec();
            let scores = isa.enable(
                #[inline(always)]
                || {
                    add(&mut keys, &logit_bias);
                    scores_of::<I>(&keys, op.scoring)
                },
            );
            // Otherwise the logits give the same order, and without the ties that rounding makes.
            if op.correction_bias.is_some() || op.groups.is_some() {
                keys.copy_from_slice(&scores);
                add(&mut keys, correction_bias);
            }
            if let Some(groups) = op.groups {
                mask_other_groups(&mut keys, groups);
            }
            choose_highest(&keys, chosen);

            let total: f32 = chosen.iter().map(|expert| scores[*expert as usize]).sum();
            let scale = if op.renormalises { op.scale / (total + 1e-20) } else { op.scale };
            for (expert, weight) in chosen.iter_mut().zip(weights) {
                *weight = scores[*expert as usize] * scale * expert_scales.get(*expert as usize).unwrap_or(&1.0);
                *expert = expert.wrapping_sub(routing.first_local as u32).min(routing.local_experts as u32);
            }
        });
        lists.sort(routing.local_experts);
    }
}

#[inline(always)]
fn scores_of<I: Isa>(logits: &[f32], scoring: Scoring) -> Vec<f32> {
    let mut scores = logits.to_vec();
    match scoring {
        Scoring::Sigmoid => scores.iter_mut().for_each(|score| *score = sigmoid::<I>(*score)),
        Scoring::Softmax => {
            let max = max_of(logits, |logit| logit);
            scores.iter_mut().for_each(|score| *score = exp::<I>(*score - max));
            let inverse = sum_of(&scores, |score| score).recip();
            scores.iter_mut().for_each(|score| *score *= inverse);
        }
    }
    scores
}

fn mask_other_groups(keys: &mut [f32], groups: ExpertGroups) {
    let (size, mut best, mut chosen) = (keys.len() / groups.count, [0; 2], vec![0; groups.chosen]);
    let sum_of_best = |group: &[f32]| {
        choose_highest(group, &mut best);
        group[best[0] as usize] + group[best[1] as usize]
    };
    choose_highest(&Vec::from_iter(keys.chunks_exact(size).map(sum_of_best)), &mut chosen);
    for (group, _) in keys.chunks_exact_mut(size).zip(0..).filter(|(_, index)| !chosen.contains(index)) {
        group.fill(f32::NEG_INFINITY);
    }
}

/// Fills `chosen` with the indices of the highest keys, highest first and with ties to the lower index. NaN counts as
/// the lowest. It is an insertion sort, in which most keys cost one comparison.
fn choose_highest(keys: &[f32], chosen: &mut [u32]) {
    let (key_of, last) = (|index: u32| keys[index as usize].max(f32::NEG_INFINITY), chosen.len() - 1);
    let mut to_beat = f32::NEG_INFINITY;
    for (index, key) in keys.iter().enumerate() {
        if index <= last || *key > to_beat {
            let mut place = index.min(last);
            while place > 0 && *key > key_of(chosen[place - 1]) {
                chosen[place] = chosen[place - 1];
                place -= 1;
            }
            chosen[place] = index as u32;
            to_beat = key_of(chosen[index.min(last)]);
        }
    }
}
