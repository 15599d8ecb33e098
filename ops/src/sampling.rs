//! Sampling. The logits stay on the device: the host sends a request for each row, and reads a small result.
//!
//! A token is drawn by the Gumbel-max trick: add noise to each logit, and take the largest. The noise depends only on a
//! key and the token's id. So each rank can search its own slice of the vocabulary, and the token is the same at any
//! tensor-parallel size.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::bytes::Region;
use crate::element::Element;
use crate::error::Result;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// A row of logits is searched in up to this many parts, each with a result of its own.
pub const SAMPLE_PARTS: u64 = 16;
/// The size of one sampling request, and of one result.
pub const SAMPLE_RECORD_BYTES: u64 = 32;

/// An input token of `FUTURE_TOKEN + row` stands for the token that the previous step sampled in that row. With it, a
/// step can be queued before the host has read the previous step's tokens.
pub const FUTURE_TOKEN: u32 = 1 << 31;

/// How to draw from one row of logits. `draws.cuh` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct SampleRequest {
    /// Seeds the noise.
    pub key: u64,
    /// Zero takes the largest logit.
    pub temperature: f32,
    /// Only tokens whose logit is above this may be drawn.
    pub floor: f32,
    /// A token whose logit is wanted whatever is drawn, as for the log-probabilities of a prompt.
    pub target: u32,
    /// A fraction at first. The first round of [`TopP`] multiplies it by the row's total mass.
    pub top_p: f32,
    /// The token whose logit is the floor, while it is being tested.
    pub candidate: u32,
    /// How far top-p has got: `FIRST_DRAW`, `TESTING_CANDIDATE` or `SETTLED`.
    pub stage: u32,
}

impl SampleRequest {
    pub const FIRST_DRAW: u32 = 0;
    pub const TESTING_CANDIDATE: u32 = 1;
    pub const SETTLED: u32 = 2;

    pub fn new(key: u64, temperature: f32, floor: f32) -> Self {
        Self { key, temperature, floor, target: u32::MAX, top_p: 1.0, candidate: 0, stage: Self::FIRST_DRAW }
    }

    /// Whether [`TopP`] is done with its row.
    pub fn is_settled(&self) -> bool {
        self.stage == Self::SETTLED
    }
}

/// The sampled token and the softmax statistics of one part of one row. `draws.cuh` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct SampleResult {
    pub min: f32,
    pub max: f32,
    /// The sum of `exp(logit - max)`. It is NaN if any logit is.
    pub total: f32,
    /// The sum of `exp((logit - max) / temperature)` above the floor; zero at temperature zero.
    pub mass: f32,
    /// The drawn token's logit plus its noise. It is minus infinity if no logit is above the floor.
    pub score: f32,
    pub logit: f32,
    /// Minus infinity if the target is not in this part of the vocabulary.
    pub target_logit: f32,
    pub token: u32,
}

/// Every rank's sampling results for a step, after the all-gather.
#[derive(Clone, Copy, Debug)]
pub struct GatheredSamples {
    /// `[ranks, words]`, u32. Each rank's row starts with its [`SampleResult`]s, as `[rows of logits, parts]`.
    pub results: Tensor,
    /// How many parts each rank cuts a row into.
    pub parts: usize,
}

impl GatheredSamples {
    /// Where `rank` puts its results for so many rows of logits.
    pub fn of_rank(self, rank: usize, rows: usize) -> Result<Tensor> {
        let own = self.results.part(rank..rank + 1);
        Tensor::records::<SampleResult>(Region { offset: own.offset, bytes: own.bytes() as u64 }, rows * self.parts)
    }

    /// The [`SampleResult`]s that fit one rank's row.
    pub fn rank_stride(self) -> usize {
        self.results.columns * 4 / size_of::<SampleResult>()
    }

    /// The indices of a row's results among all [`SampleResult`]s, in the order of the vocabulary.
    pub fn places(self, row: usize) -> impl Iterator<Item = usize> {
        (0..self.results.rows).flat_map(move |rank| (rank * self.rank_stride() + row * self.parts..).take(self.parts))
    }

    /// Whether there is room for the results of so many rows of logits.
    pub(crate) fn hold(self, rows: usize) -> bool {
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

    /// The log-probability, at temperature one, of a token of this row with this logit.
    pub fn log_probability(&self, logit: f32) -> f32 {
        logit - self.max - self.total.ln()
    }

    /// Combines the results of two parts of the vocabulary. `self` has the lower token ids, and wins ties.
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

/// Draws a token from each part of each row of this rank's logits. A row that [`TopP`] has settled is skipped.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// `[rows, width]`, f32: this rank's slice of the vocabulary, from `first_token` on.
    pub logits: Tensor,
    pub first_token: u32,
    /// A [`SampleRequest`] for each row.
    pub requests: Tensor,
    /// `rows × parts` [`SampleResult`]s.
    pub results: Tensor,
}

impl Sample {
    /// How many parts to cut a row of `width` logits into, so that even one row keeps the device busy.
    pub fn parts(width: usize) -> usize {
        (width / 1024).clamp(1, SAMPLE_PARTS as usize)
    }

    pub fn parts_each(&self) -> usize {
        self.results.rows / self.logits.rows
    }
}

impl Validate for Sample {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.logits, self.requests, self.results]
    }

    fn shapes_agree(&self, _: Formats) -> bool {
        let Self { logits, requests, results, .. } = *self;
        logits.element == Element::F32
            && requests.holds::<SampleRequest>(logits.rows)
            && (1..=logits.columns.min(SAMPLE_PARTS as usize)).contains(&self.parts_each())
            && results.holds::<SampleResult>(logits.rows * self.parts_each())
    }
}

/// One round of top-p (nucleus) sampling by rejection, which needs no sort. It runs after each [`Sample`].
///
/// A token is in the nucleus if the likelier tokens together hold less than `top_p` of the probability mass. So the
/// drawn token becomes the row's candidate, and the row's floor rises to its logit. The next [`Sample`] then measures
/// the mass of the likelier tokens, and draws one of them. If that mass is below `top_p`, the candidate is accepted.
/// If not, the new token is the next candidate. The noise is the same in every round, so the result is what one draw
/// from the nucleus alone would give.
#[derive(Clone, Copy, Debug)]
pub struct TopP {
    /// A [`SampleRequest`] for each row, which the op updates.
    pub requests: Tensor,
    pub draws: GatheredSamples,
}

impl TopP {
    /// How many draws after the first make it less likely than 1 in 10⁸ that the token is still outside the nucleus.
    pub fn redraws(top_p: f32, vocab: usize) -> usize {
        // The mass above each draw is a uniform fraction of that above the one before, so the number of rejections has
        // a Poisson distribution. The likeliest token is always in the nucleus, which bounds its mean.
        let mean = -f64::from(top_p).max(1.0 / vocab as f64).ln();
        let (mut chance, mut beyond, mut count) = ((-mean).exp(), 1.0, 0);
        while beyond - chance > 1e-8 {
            count += 1;
            (beyond, chance) = (beyond - chance, chance * mean / count as f64);
        }
        count
    }
}

impl Validate for TopP {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.requests, self.draws.results]
    }

    fn shapes_agree(&self, _: Formats) -> bool {
        let Self { requests, draws } = *self;
        requests.holds::<SampleRequest>(requests.rows) && draws.hold(requests.rows)
    }
}
