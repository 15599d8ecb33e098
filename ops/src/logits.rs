//! Logits processors, and the top-k for log-probabilities.
//!
//! In these ops `logits` is `[rows, width]`, f32: this rank's slice of the vocabulary, from `first_token` on.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::element::Element::{F32, U32};
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// The logit of a masked token. It is finite, because a row of infinities is an error, and one rank's tokens may all be
/// masked.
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

/// Applies penalties and logit biases in place.
#[derive(Clone, Copy, Debug)]
pub struct ApplyPenalties {
    pub logits: Tensor,
    pub first_token: u32,
    /// [`LogitEdit`]s, at most one for each row and token. Those for other ranks' tokens are skipped.
    pub edits: Tensor,
}

impl Validate for ApplyPenalties {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.logits, self.edits]
    }

    fn shapes_agree(&self, _: Formats) -> bool {
        self.logits.element == F32 && self.edits.holds::<LogitEdit>(self.edits.rows)
    }
}

/// For structured output: sets the logit of each token that a grammar forbids to [`MASKED_LOGIT`].
#[derive(Clone, Copy, Debug)]
pub struct ApplyTokenBitmask {
    pub logits: Tensor,
    /// `[rows, ⌈width / 32⌉]`, u32: a bit for each logit, lowest first, which is 1 if the token is allowed.
    pub allowed: Tensor,
}

impl Validate for ApplyTokenBitmask {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.logits, self.allowed]
    }

    fn shapes_agree(&self, _: Formats) -> bool {
        let Self { logits, allowed } = *self;
        logits.element == F32 && allowed.is(logits.rows, logits.columns.div_ceil(32), U32)
    }
}

/// Finds each row's `k` largest logits: largest first, and ties by token id.
#[derive(Clone, Copy, Debug)]
pub struct TopLogits {
    pub logits: Tensor,
    pub first_token: u32,
    /// `[rows, 2 × k]`, u32: `k` [`Candidate`]s for each row.
    pub output: Tensor,
}

impl Validate for TopLogits {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.logits, self.output]
    }

    fn shapes_agree(&self, _: Formats) -> bool {
        let Self { logits, output, .. } = *self;
        let count = (output.columns / 2).min(logits.columns);
        logits.element == F32 && output.is(logits.rows, 2 * count, U32)
    }
}
