//! Cuts a model into pipeline stages, so that the largest holds as few bytes of weights as it can.
//!
//! The cuts depend on neither the hardware nor the context, so the operator and every node come to the same.

use std::ops::Range;
use std::sync::Arc;

use shardwright_ops::Bytes;

use super::shard::{ExpertPlacement, Shard};
use super::stage::{Purpose, Stage};
use super::weights::Weights;
use crate::config::ModelConfig;
use crate::search::last_that;

/// `count` must be at most [`ModelConfig::max_stages`].
pub(crate) fn partition(model: &Arc<ModelConfig>, count: usize) -> Vec<Stage> {
    let whole = Stage::whole(model);
    if count == 1 {
        return vec![whole];
    }
    let (sizes, mut start) = (Sizes::new(model, whole), 0);
    let stage = |index: usize| {
        // Settling the size anew for what is left keeps the last stage from getting only a remainder.
        let end = sizes.end_within(start, count - index, sizes.least_size(start, count - index));
        sizes.whole.part(index, count, std::mem::replace(&mut start, end)..end)
    };
    (0..count).map(stage).collect()
}

struct Sizes<'a> {
    model: &'a ModelConfig,
    whole: Stage,
    /// Of all the layers before each layer, and then of all.
    before: Vec<Bytes>,
    outside_layers: Vec<(Purpose, Bytes)>,
    max_stages: usize,
}

impl<'a> Sizes<'a> {
    fn new(model: &'a Arc<ModelConfig>, whole: Stage) -> Self {
        let weights = Weights::new(model, &Shard::new(model, 0, 1, ExpertPlacement::Sliced), &whole);
        let mut before = vec![Bytes(0)];
        weights.layer_bytes().for_each(|bytes| before.push(before[before.len() - 1] + bytes));
        Self {
            model,
            whole,
            before,
            outside_layers: weights.bytes_by_purpose().collect(),
            max_stages: model.max_stages(),
        }
    }

    fn of(&self, layers: Range<usize>) -> Bytes {
        let (own, stage) = (self.before[layers.end] - self.before[layers.start], self.whole.part(0, 1, layers));
        let held = self.outside_layers.iter().filter(|(purpose, _)| stage.holds(self.model, *purpose));
        own + held.map(|(_, bytes)| *bytes).sum()
    }

    /// Where the first of so many `stages` ends, if it takes all that fits in `size`. It has at least one layer, and
    /// leaves one for each of the others.
    fn end_within(&self, start: usize, stages: usize, size: Bytes) -> usize {
        if stages == 1 {
            return self.whole.layers.end;
        }
        let ends = start as u64 + 1..=(self.max_stages + 1 - stages) as u64;
        last_that(ends, |end| self.of(start..end as usize) <= size).map_or(start + 1, |end| end as usize)
    }

    /// The least size with which so many stages hold the layers from `start` on.
    fn least_size(&self, start: usize, stages: usize) -> Bytes {
        let is_too_small = |size: u64| {
            let mut start = start;
            (1..=stages).rev().any(|left| {
                let end = self.end_within(start, left, Bytes(size));
                self.of(std::mem::replace(&mut start, end)..end) > Bytes(size)
            })
        };
        let all = self.of(self.whole.layers.clone());
        Bytes(last_that(0..=all.0, is_too_small).map_or(0, |size| size.saturating_add(1)))
    }
}
