//! The dense matrix product.

use crate::Element::Half;
use crate::PANEL;
use crate::{Device, Tensor};

/// `output = input · weightsᵀ`, accumulated in f32.
#[derive(Clone, Copy, Debug)]
pub struct MatMul {
    pub input: Tensor,
    pub weights: Tensor,
    /// Room for some rows of quantised weights at 16 bits. With it, a GPU may leave the product to cuBLAS.
    pub dequantized: Option<Tensor>,
    /// f32, or the device's [operand](Device::activation_dtype) format, to which the finished sums are rounded.
    pub output: Tensor,
}

impl MatMul {
    pub fn new(input: Tensor, weights: Tensor, output: Tensor) -> Self {
        Self { input, weights, dequantized: None, output }
    }

    pub fn tensors(&self) -> Vec<Tensor> {
        [self.input, self.weights, self.output].into_iter().chain(self.dequantized).collect()
    }

    pub fn shapes_agree(&self, device: &dyn Device) -> bool {
        let Self { input, weights, dequantized, output } = *self;
        let half = Half(device.dtype());
        input.is(output.rows, weights.columns, device.activation_dtype())
            && weights.is_weights(output.columns, input.columns, device.precision())
            && (weights.packing.is_none() || input.is_aligned())
            && dequantized.is_none_or(|room| room.is(room.rows.max(PANEL), weights.columns, half) && room.is_aligned())
            && output.is_f32_or(device.activation_dtype())
    }
}
