//! The reduction of an all-reduce through host memory.

use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// Adds up the rows of `parts`, from first to last, so that every rank gets the same bits.
#[derive(Clone, Copy, Debug)]
pub struct Sum {
    /// `[ranks, width]`, f32 or the activation dtype.
    pub parts: Tensor,
    /// `[1, width]`, in the same format.
    pub output: Tensor,
}

impl Validate for Sum {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.parts, self.output]
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { parts, output } = *self;
        parts.is_f32_or(formats.activation) && output.is(1, parts.columns, parts.element)
    }
}
