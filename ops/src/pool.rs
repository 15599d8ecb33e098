//! Pooling: from the hidden states of a sequence's tokens to one vector.

use crate::element::Element::U32;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// `output[s]` is the mean of the rows of `hidden` in `ranges[s]`. A range of one row gives CLS or last-token pooling.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    /// `[tokens, hidden]`, in the activation dtype.
    pub hidden: Tensor,
    /// `[sequences, 2]`, u32: a start and an end. No range is empty.
    pub ranges: Tensor,
    /// Takes the largest value of each column, in place of the mean.
    pub takes_max: bool,
    /// `[sequences, hidden]`, f32 or the activation dtype.
    pub output: Tensor,
}

impl Validate for Pool {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.hidden, self.ranges, self.output]
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { hidden, ranges, output, .. } = *self;
        hidden.is(hidden.rows, output.columns, formats.activation)
            && ranges.is(output.rows, 2, U32)
            && output.is_f32_or(formats.activation)
    }
}
