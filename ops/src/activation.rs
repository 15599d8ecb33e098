//! The gated activation of an MLP.

use std::f32::consts::FRAC_2_PI;

use crate::element::Element::F32;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// What an MLP applies to its gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// GELU, by its approximation with tanh.
    GeluTanh,
}

/// `output = output_scale × activation(gate) × up`: SwiGLU or GeGLU.
#[derive(Clone, Copy, Debug)]
pub struct ActAndMul {
    /// `[tokens, 2 × width]`, f32: in each row the gate projection, then the up projection.
    pub gate_up: Tensor,
    pub activation: Activation,
    /// Multiplies the output before it is rounded.
    pub output_scale: f32,
    /// `[tokens, width]`, in the activation dtype.
    pub output: Tensor,
}

impl ActAndMul {
    /// Every activation is `x × sigmoid(x × (linear + cubic × x²))`. These are the two coefficients.
    pub fn coefficients(&self) -> (f32, f32) {
        match self.activation {
            Activation::Silu => (1.0, 0.0),
            Activation::GeluTanh => {
                let linear = 2.0 * FRAC_2_PI.sqrt();
                (linear, 0.044715 * linear)
            }
        }
    }
}

impl Validate for ActAndMul {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.gate_up, self.output]
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { gate_up, output, .. } = *self;
        gate_up.is(output.rows, 2 * output.columns, F32) && output.element == formats.activation
    }
}
