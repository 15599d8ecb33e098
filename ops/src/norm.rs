//! RMSNorm and LayerNorm.

use crate::element::Element::{F32, U32};
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// The parameters of `x / sqrt(mean(x²) + epsilon) × (offset + weight)`.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm {
    /// `[1, width]`, 16-bit.
    pub weight: Tensor,
    /// 1 for Gemma, and otherwise 0.
    pub offset: f32,
    pub epsilon: f32,
}

/// The residual add, fused into the next sublayer's norm: `residual += update`, and then `output = norm(residual)`.
#[derive(Clone, Copy, Debug)]
pub struct FusedAddRmsNorm {
    /// `[tokens, hidden]`, f32.
    pub residual: Tensor,
    /// The previous sublayer's output as an all-reduce leaves it: `[parts × tokens, hidden]`, f32 or the activation
    /// dtype. The parts are added up. Without it, the residual is only read.
    pub update: Option<Tensor>,
    /// Multiplies the sum of the parts.
    pub update_scale: f32,
    /// `[1, hidden]`, 16-bit: the bias of the row-parallel product that made the update. It is added after that.
    pub update_bias: Option<Tensor>,
    /// Normalises the update before it is added, as Gemma does.
    pub update_norm: Option<RmsNorm>,
    /// For the first layer: the update replaces the residual instead of being added to it.
    pub starts_residual: bool,
    /// `[1, 1]`, 16-bit: multiplies the residual once the update is added, as Gemma 4 does after each layer.
    pub residual_scale: Option<Tensor>,
    /// `[1, output rows]`, u32, ascending. If given, only these tokens are processed.
    pub rows: Option<Tensor>,
    /// Without it the output is the residual itself, for a sublayer that has no norm before it.
    pub norm: Option<RmsNorm>,
    /// Multiplies the output before it is rounded.
    pub output_scale: f32,
    /// `[tokens, hidden]`, f32 or the activation dtype, or a row for each of `rows`. Without it, the op only adds.
    pub output: Option<Tensor>,
}

impl FusedAddRmsNorm {
    /// `output = norm(input)`, and nothing else.
    pub fn plain(input: Tensor, norm: RmsNorm, output: Tensor) -> Self {
        Self {
            residual: input,
            update: None,
            update_scale: 1.0,
            update_bias: None,
            update_norm: None,
            starts_residual: false,
            residual_scale: None,
            rows: None,
            norm: Some(norm),
            output_scale: 1.0,
            output: Some(output),
        }
    }

    /// How many tokens it processes.
    pub fn tokens(&self) -> usize {
        self.rows.map_or(self.residual.rows, Tensor::count)
    }

    fn vectors(&self) -> impl Iterator<Item = Tensor> {
        self.update_norm.into_iter().chain(self.norm).map(|rms| rms.weight).chain(self.update_bias)
    }
}

impl Validate for FusedAddRmsNorm {
    fn tensors(&self) -> Vec<Tensor> {
        let optional = [self.update, self.residual_scale, self.rows, self.output].into_iter().flatten();
        optional.chain(self.vectors()).chain([self.residual]).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { residual, update, update_bias, update_norm, residual_scale, rows, output, .. } = *self;
        let is_read_only = update_bias.or(residual_scale).is_none() && update_norm.is_none() && !self.starts_residual;
        let is_output = |output: Tensor| (output.rows, output.columns) == (self.tokens(), residual.columns);
        residual.element == F32
            && rows.is_none_or(|rows| rows.is(1, rows.columns, U32))
            && update.map_or(is_read_only, |update| is_update_of(residual, update, formats))
            && self.vectors().all(|vector| vector.is(1, residual.columns, formats.half()))
            && residual_scale.is_none_or(|scale| scale.is(1, 1, formats.half()))
            && output.is_none_or(|output| is_output(output) && output.is_f32_or(formats.activation))
    }
}

/// `x = residual + update + update_bias`, and then `output = (x - mean(x)) / sqrt(variance(x) + epsilon) × weight + bias`.
///
/// The residual becomes `x`, or after a post-LN sublayer the output. The fields that [`FusedAddRmsNorm`] has too mean
/// the same.
#[derive(Clone, Copy, Debug)]
pub struct FusedAddLayerNorm {
    pub residual: Tensor,
    /// None if an earlier norm has added it.
    pub update: Option<Tensor>,
    pub update_scale: f32,
    /// `[1, hidden]`, 16-bit, as are the next two: the bias of the row-parallel product that made the update.
    pub update_bias: Option<Tensor>,
    /// Without it the output is `x` itself, for a sublayer that has no norm before it.
    pub weight: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub epsilon: f32,
    pub starts_residual: bool,
    /// Post-LN: the output also replaces the residual.
    pub normalizes_residual: bool,
    pub rows: Option<Tensor>,
    pub output: Tensor,
}

impl FusedAddLayerNorm {
    fn vectors(&self) -> impl Iterator<Item = Tensor> {
        [self.update_bias, self.weight, self.bias].into_iter().flatten()
    }
}

impl Validate for FusedAddLayerNorm {
    fn tensors(&self) -> Vec<Tensor> {
        self.vectors().chain(self.update).chain(self.rows).chain([self.residual, self.output]).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { residual, update, rows, output, .. } = *self;
        residual.element == F32
            && rows.map_or(output.rows == residual.rows, |rows| rows.is(1, output.rows, U32))
            && output.is(output.rows, residual.columns, formats.activation)
            && update.is_none_or(|update| is_update_of(residual, update, formats))
            && self.vectors().all(|vector| vector.is(1, residual.columns, formats.half()))
    }
}

fn is_update_of(residual: Tensor, update: Tensor, formats: Formats) -> bool {
    update.is(update.rows.next_multiple_of(residual.rows), residual.columns, update.element)
        && update.is_f32_or(formats.activation)
}
