//! What passes between the host and the ops on logits. The logits themselves stay on the device.
//!
//! A token is drawn by the Gumbel-max trick: add noise to each logit, and take the largest. The noise
//! depends only on a key and the token's id, so each rank can search its own part of the vocabulary,
//! and the draw is the same at any shard count.

use crate::Region;
use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::{Element, Result, Tensor};

/// The size of one sampling request, and of one result.
pub const SAMPLE_RECORD_BYTES: u64 = 32;

/// Marks a token that the host does not know yet. The other bits are the row of [`GatheredSamples`] that has it.
pub const FUTURE_TOKEN: u32 = 1 << 31;

/// What a masked token's logit becomes. It is finite, so that a rank with all its tokens masked is not in error.
pub const MASKED_LOGIT: f32 = -1e30;

/// A penalty and a bias for one token of one row. `logits.cu` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct LogitEdit {
    pub row: u32,
    pub token: u32,
    /// Divides a positive logit and multiplies a negative one, as a repetition penalty does.
    pub penalty: f32,
    /// Added afterwards: a logit bias, less the presence and frequency penalties.
    pub bias: f32,
}

/// One of the likeliest tokens. `logits.cu` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Candidate {
    pub logit: f32,
    pub token: u32,
}

/// How to draw from one row of logits. `draws.cuh` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct SampleRequest {
    pub key: u64,
    /// Zero takes the largest logit.
    pub temperature: f32,
    /// Only tokens whose logit is above this may be drawn.
    pub floor: f32,
    /// A token whose logit is wanted whatever is drawn, as for the log-probabilities of a prompt.
    pub target: u32,
    /// [`TopP`](crate::TopP) applies this, and turns it into the mass that the nucleus must reach.
    pub top_p: f32,
    /// The token whose logit is the floor, while it is being tested.
    pub candidate: u32,
    pub stage: u32,
}

impl SampleRequest {
    pub const FIRST_DRAW: u32 = 0;
    pub const TESTING_CANDIDATE: u32 = 1;
    pub const SETTLED: u32 = 2;

    pub fn new(key: u64, temperature: f32, floor: f32) -> Self {
        Self { key, temperature, floor, target: u32::MAX, top_p: 1.0, candidate: 0, stage: Self::FIRST_DRAW }
    }

    /// Whether [`TopP`](crate::TopP) is done with its row.
    pub fn is_settled(&self) -> bool {
        self.stage == Self::SETTLED
    }
}

/// What was found in one part of one row. `draws.cuh` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct SampleResult {
    pub min: f32,
    pub max: f32,
    /// The sum of `exp(logit - max)`. It is NaN if any logit is.
    pub total: f32,
    /// The sum of `exp((logit - max) / temperature)` above the floor; zero at temperature zero.
    pub mass: f32,
    /// The drawn token's noisy logit; minus infinity if nothing is above the floor.
    pub score: f32,
    pub logit: f32,
    /// Minus infinity if the target is not in this part of the vocabulary.
    pub target_logit: f32,
    pub token: u32,
}

/// Every rank's results for a step, as an all-gather leaves them.
#[derive(Clone, Copy, Debug)]
pub struct GatheredSamples {
    /// A row for each rank, which starts with its [`SampleResult`]s: by row of logits, and then by part.
    pub results: Tensor,
    pub parts: usize,
}

impl GatheredSamples {
    /// Where `rank` puts its results for so many rows of logits.
    pub fn of_rank(self, rank: usize, rows: usize) -> Result<Tensor> {
        let own = self.results.part(rank..rank + 1);
        Tensor::records::<SampleResult>(Region { offset: own.offset, bytes: own.bytes() as u64 }, rows * self.parts)
    }

    pub fn rank_stride(self) -> usize {
        self.results.columns * 4 / size_of::<SampleResult>()
    }

    /// The places of a row's results, in the order of the vocabulary.
    pub fn places(self, row: usize) -> impl Iterator<Item = usize> {
        (0..self.results.rows).flat_map(move |rank| (rank * self.rank_stride() + row * self.parts..).take(self.parts))
    }

    pub fn hold(self, rows: usize) -> bool {
        let Self { results, parts } = self;
        results.is(results.rows, self.rank_stride() * size_of::<SampleResult>() / 4, Element::U32)
            && results.is_aligned()
            && (1..=self.rank_stride()).contains(&(rows * parts))
    }
}

const _: () = assert!(size_of::<SampleRequest>() as u64 == SAMPLE_RECORD_BYTES);
const _: () = assert!(size_of::<SampleResult>() as u64 == SAMPLE_RECORD_BYTES);

impl SampleResult {
    pub fn is_finite(&self) -> bool {
        self.min.is_finite() && self.max.is_finite() && self.total.is_finite()
    }

    /// That of a token of this row, at temperature one.
    pub fn log_probability(&self, logit: f32) -> f32 {
        logit - self.max - self.total.ln()
    }

    /// The result over both parts of the vocabulary. `self` has the lower token ids, and wins ties.
    pub fn merge(self, other: Self, temperature: f32) -> Self {
        let max = self.max.max(other.max);
        let total = |part: &Self| part.total * (part.max - max).exp();
        let mass =
            |part: &Self| if temperature > 0.0 { part.mass * ((part.max - max) / temperature).exp() } else { 0.0 };
        let winner = if other.score > self.score { other } else { self };
        Self {
            min: self.min.min(other.min),
            max,
            total: total(&self) + total(&other),
            mass: mass(&self) + mass(&other),
            target_logit: self.target_logit.max(other.target_logit),
            ..winner
        }
    }
}
