//! The activation of an MLP, and the bias of a linear layer.

use crate::element::Element::F32;
use crate::experts::Routing;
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
    /// `relu(x)²`
    ReluSquared,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClampedSwiglu {
    pub alpha: f32,
    /// The gate is at most this, and the up projection within ± this.
    pub limit: f32,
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
    /// gpt-oss's SwiGLU, in place of `activation`: `(up + 1) × gate × sigmoid(alpha × gate)`, after clamping.
    pub clamped: Option<ClampedSwiglu>,
    /// `[tokens, any]`, f32, and a column of it: the up projection is there, and `input` has only the gate.
    pub up: Option<(Tensor, usize)>,
    /// Given if the rows are the choices of experts. Those of other ranks are then skipped.
    pub routing: Option<Routing>,
    /// Multiplies the output before it is rounded.
    pub output_scale: f32,
    /// `[tokens, width]`, in the activation dtype.
    pub output: Tensor,
}

impl Activate {
    pub fn new(input: Tensor, activation: Activation, output: Tensor) -> Self {
        Self { input, bias: None, activation, clamped: None, up: None, routing: None, output_scale: 1.0, output }
    }

    pub fn is_gated(&self) -> bool {
        self.up_projection().is_some()
    }

    /// With a gate: the tensor that holds the up projection, and its first column there.
    pub fn up_projection(&self) -> Option<(Tensor, usize)> {
        self.up.or((self.input.columns != self.output.columns).then_some((self.input, self.output.columns)))
    }
}

impl Validate for Activate {
    fn tensors(&self) -> Vec<Tensor> {
        let optional = self.routing.iter().flat_map(Routing::tensors).chain(self.bias).chain(self.up.map(|(up, _)| up));
        optional.chain([self.input, self.output]).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { input, bias, clamped, up, routing, output, .. } = *self;
        let (rows, width) = (output.rows, output.columns);
        input.is(rows, width << usize::from(self.is_gated() && up.is_none()), F32)
            && up.is_none_or(|(up, column)| up.is(rows, up.columns, F32) && width <= up.columns.saturating_sub(column))
            && bias.is_none_or(|bias| bias.is(1, width, formats.half()) && !self.is_gated())
            && clamped.is_none_or(|clamped| self.is_gated() && clamped.limit >= 0.0)
            && routing.is_none_or(|routing| routing.suits(routing.topk_weights.rows) && routing.choices() == rows)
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

/// `values = cap × tanh(values / cap)`: Gemma's bound on the logits.
#[derive(Clone, Copy, Debug)]
pub struct SoftCap {
    /// `[rows, width]`, f32.
    pub values: Tensor,
    pub cap: f32,
}

impl Validate for SoftCap {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.values]
    }

    fn shapes_agree(&self, _: Formats) -> bool {
        self.values.element == F32 && self.cap.is_normal()
    }
}
