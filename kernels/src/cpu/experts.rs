//! A mixture of experts: `TopkSoftmax`, `ExpertMatMul` and `MoeSum`.
//!
//! ```text
//! TopkSoftmax:  each token's top_k highest scores, weighted by their softmax; the choices are then sorted by expert
//! ExpertMatMul: output[r] = input[r] · W[expert of r]ᵀ
//! MoeSum:       output[t] = the sum over t's choices c of topk_weights[c] × rows[row of c]
//! ```
//!
//! Shapes: `scores` is `[tokens, experts]`. The products have a row for each of the `tokens × top_k` choices.
//!
//! Tiling: routing and the sum run on the calling thread. The experts are multiplied one after another, each by the
//! dense matrix product on all threads, once its rows are gathered.

use super::format::Half;
use super::kernels::{Kernels, views};
use super::simd::Isa;
use crate::{ExpertMatMul, MatMul, MoeSum, Routing, TopkSoftmax};

/// What the CPU keeps in [`Routing::lists`].
struct RoutingLists<'a> {
    /// For each choice, its expert and its row.
    experts: &'a mut [u32],
    rows: &'a mut [u32],
    /// For each row, its choice.
    choices: &'a mut [u32],
}

impl<'a> RoutingLists<'a> {
    fn new(words: &'a mut [u32], routing: Routing) -> Self {
        let (experts, rest) = words.split_at_mut(routing.choices());
        let (rows, rest) = rest.split_at_mut(routing.choices());
        Self { experts, rows, choices: &mut rest[..routing.choices()] }
    }
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn topk_softmax(self, TopkSoftmax { scores, renormalises, routing }: TopkSoftmax) {
        views!(self.arena; scores: f32 = scores, topk_weights: f32 = routing.topk_weights, lists: u32 = routing.lists);
        let (RoutingLists { experts, rows, choices }, chosen) =
            (RoutingLists::new(lists, routing), routing.topk_weights.columns);
        let outputs = topk_weights.chunks_exact_mut(chosen).zip(experts.chunks_exact_mut(chosen));
        for (scores, (topk_weights, experts)) in scores.chunks_exact(routing.experts).zip(outputs) {
            let mut ranking: Vec<usize> = (0..scores.len()).collect();
            ranking.sort_by(|a, b| scores[*b].total_cmp(&scores[*a]));
            let weight = |expert: &usize| (scores[*expert] - scores[ranking[0]]).exp();
            let total: f32 = ranking[..if renormalises { chosen } else { scores.len() }].iter().map(weight).sum();
            for ((topk_weight, expert), best) in topk_weights.iter_mut().zip(experts).zip(&ranking) {
                (*topk_weight, *expert) = (weight(best) / total, *best as u32);
            }
        }
        choices.iter_mut().zip(0..).for_each(|(choice, index)| *choice = index);
        choices.sort_by_key(|choice| experts[*choice as usize]);
        choices.iter().zip(0..).for_each(|(choice, row)| rows[*choice as usize] = row);
    }

    pub fn expert_matmul(self, op: ExpertMatMul) {
        let Self { isa, pool, arena, format } = self;
        views!(arena; lists: u32 = op.routing.lists);
        let RoutingLists { experts, choices, .. } = RoutingLists::new(lists, op.routing);
        let expert_and_token = |choice: usize| (experts[choice] as usize, choice / op.routing.topk_weights.columns);
        let rows: Vec<_> = choices.iter().map(|choice| expert_and_token(*choice as usize)).collect();

        let mut first = 0;
        for own in rows.chunk_by(|a, b| a.0 == b.0) {
            let range = first..first + own.len();
            first = range.end;
            let input = if let Some(scratch) = op.gather_into {
                for (row, (_, token)) in own.iter().enumerate() {
                    arena.copy_within(op.input.part(*token..token + 1).span(), scratch.part(row..row + 1).span().start);
                }
                scratch.part(0..own.len())
            } else {
                op.input.part(range.clone())
            };
            let weights = op.weights.expert(own[0].0, op.routing.experts);
            Kernels { isa, pool, arena, format }.matmul(MatMul::new(input, weights, op.output.part(range)));
        }
    }

    pub fn moe_sum(self, op: MoeSum) {
        views!(self.arena;
            values: f32 = op.rows, topk_weights: f32 = op.routing.topk_weights, lists: u32 = op.routing.lists,
            output: f32 = op.output);
        let (width, chosen) = (op.output.columns, op.routing.topk_weights.columns);
        output.fill(0.0);
        for (choice, (row, topk_weight)) in
            RoutingLists::new(lists, op.routing).rows.iter().zip(topk_weights).enumerate()
        {
            let (sums, values) = (&mut output[choice / chosen * width..][..width], &values[*row as usize * width..]);
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += *topk_weight * value);
        }
    }
}
