//! The dense matrix product.

use crate::packing::PANEL;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// `output = input · weightsᵀ`, accumulated in f32. It is a linear layer, column-parallel or row-parallel: `weights` is
/// this rank's slice, and a row-parallel product is followed by an all-reduce.
#[derive(Clone, Copy, Debug)]
pub struct MatMul {
    /// `[tokens, in_features]`, in the activation dtype.
    pub input: Tensor,
    /// `[out_features, in_features]`, 16-bit or quantised.
    pub weights: Tensor,
    /// Scratch space for some rows of quantised weights at 16 bits. With it, a GPU can dequantise them there and call
    /// cuBLAS.
    pub dequantized: Option<Tensor>,
    /// Lets a CPU round both sides to 16-bit integers, which is faster than f32 and more precise than 8 bits. A row's
    /// result then depends on whether it is one of many.
    pub allows_int16: bool,
    /// `[tokens, out_features]`, f32 or the activation dtype.
    pub output: Tensor,
}

impl MatMul {
    pub fn new(input: Tensor, weights: Tensor, output: Tensor) -> Self {
        Self { input, weights, dequantized: None, allows_int16: false, output }
    }
}

impl Validate for MatMul {
    fn tensors(&self) -> Vec<Tensor> {
        [self.input, self.weights, self.output].into_iter().chain(self.dequantized).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { input, weights, dequantized, output, .. } = *self;
        let half = formats.half();
        input.is(output.rows, weights.columns, formats.activation)
            && weights.is_weights(output.columns, input.columns, formats.precision)
            && (weights.packing.is_none() || input.is_aligned())
            && dequantized.is_none_or(|room| room.is(room.rows.max(PANEL), weights.columns, half) && room.is_aligned())
            && output.is_f32_or(formats.activation)
    }
}
