//! The activation of an MLP, and the bias of a linear layer.

use crate::element::Element::F32;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// `activate.cu` has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// GELU, by its approximation with tanh.
    GeluTanh,
    /// GELU, by the error function.
    Gelu,
    Relu,
    Tanh,
}

/// `output = output_scale × activation(input + bias)`. With a gate it is `output_scale × activation(gate) × up`: SwiGLU
/// or GeGLU.
#[derive(Clone, Copy, Debug)]
pub struct Activate {
    /// `[tokens, width]`, f32. With a gate it is `[tokens, 2 × width]`: in each row the gate, then the up projection.
    pub input: Tensor,
    /// `[1, width]`, 16-bit. Not with a gate.
    pub bias: Option<Tensor>,
    pub activation: Activation,
    /// Multiplies the output before it is rounded.
    pub output_scale: f32,
    /// `[tokens, width]`, in the activation dtype.
    pub output: Tensor,
}

impl Activate {
    pub fn is_gated(&self) -> bool {
        self.input.columns != self.output.columns
    }
}

impl Validate for Activate {
    fn tensors(&self) -> Vec<Tensor> {
        [self.input, self.output].into_iter().chain(self.bias).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { input, bias, output, .. } = *self;
        input.is(output.rows, output.columns << usize::from(self.is_gated()), F32)
            && bias.is_none_or(|bias| bias.is(1, output.columns, formats.half()) && !self.is_gated())
            && output.element == formats.activation
    }
}

/// `values += bias` in every row, for a bias that no later op can take in.
#[derive(Clone, Copy, Debug)]
pub struct AddBias {
    /// `[rows, width]`, f32.
    pub values: Tensor,
    /// `[1, width]`, 16-bit.
    pub bias: Tensor,
}

impl Validate for AddBias {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.values, self.bias]
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        self.values.element == F32 && self.bias.is(1, self.values.columns, formats.half())
    }
}
