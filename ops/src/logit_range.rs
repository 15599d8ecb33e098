//! Sums over the logits between two bounds. Ranks and typical sampling are made of these, and need no sort.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::element::Element::F32;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// The tokens of one row with `floor < logit < ceiling`. `sample.cu` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct LogitRange {
    /// Seeds the noise, as in a [`SampleRequest`](crate::SampleRequest).
    pub key: u64,
    pub row: u32,
    pub floor: f32,
    pub ceiling: f32,
    /// The largest logit of the row, over all ranks. A token's weight is `exp((logit - max) / temperature)`.
    pub max: f32,
    /// Above zero.
    pub temperature: f32,
    /// 1 to draw a token from the range, which costs more than the sums do.
    pub draws: u32,
}

/// What a [`LogitRange`] holds. `sample.cu` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct RangeSummary {
    pub count: u32,
    /// The sum of the weights.
    pub mass: f32,
    /// The sum of `weight × (logit - max)`.
    pub moment: f32,
    /// The smallest logit above the floor, or infinity.
    pub above_floor: f32,
    /// The largest logit that is not, or minus infinity.
    pub below_floor: f32,
    /// The drawn token's logit plus its noise. It is minus infinity if none was drawn.
    pub score: f32,
    pub logit: f32,
    pub token: u32,
}

impl RangeSummary {
    /// Combines the summaries of two parts of the vocabulary. `self` has the lower token ids, and wins ties.
    pub fn merge(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            mass: self.mass + other.mass,
            moment: self.moment + other.moment,
            above_floor: self.above_floor.min(other.above_floor),
            below_floor: self.below_floor.max(other.below_floor),
            ..if other.score > self.score { other } else { self }
        }
    }
}

/// Summarizes each of some ranges. A row may have any number of them.
#[derive(Clone, Copy, Debug)]
pub struct SummarizeLogits {
    /// `[rows, width]`, f32: this rank's slice of the vocabulary, from `first_token` on.
    pub logits: Tensor,
    pub first_token: u32,
    /// [`LogitRange`]s.
    pub ranges: Tensor,
    /// A [`RangeSummary`] for each.
    pub summaries: Tensor,
}

impl Validate for SummarizeLogits {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.logits, self.ranges, self.summaries]
    }

    fn shapes_agree(&self, _: Formats) -> bool {
        let Self { logits, ranges, summaries, .. } = *self;
        logits.element == F32 && ranges.holds::<LogitRange>(ranges.rows) && summaries.holds::<RangeSummary>(ranges.rows)
    }
}
