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
    /// dtype. The parts are added up.
    pub update: Tensor,
    /// Multiplies the sum of the parts.
    pub update_scale: f32,
    /// Normalises the update before it is added, as Gemma does.
    pub update_norm: Option<RmsNorm>,
    /// For the first layer: the update replaces the residual instead of being added to it.
    pub starts_residual: bool,
    /// `[1, output rows]`, u32, ascending. If given, only these tokens are processed.
    pub rows: Option<Tensor>,
    pub norm: RmsNorm,
    /// Multiplies the output before it is rounded.
    pub output_scale: f32,
    /// `[tokens, hidden]` in the activation dtype, or a row for each of `rows`.
    pub output: Tensor,
}

impl Validate for FusedAddRmsNorm {
    fn tensors(&self) -> Vec<Tensor> {
        let optional = self.rows.into_iter().chain(self.update_norm.map(|rms| rms.weight));
        optional.chain([self.residual, self.update, self.norm.weight, self.output]).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { residual, update, update_norm, rows, norm, output, .. } = *self;
        suits(residual, rows, output, formats)
            && is_update_of(residual, update, formats)
            && update_norm.into_iter().chain([norm]).all(|rms| rms.weight.is(1, residual.columns, formats.half()))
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
        suits(residual, rows, output, formats)
            && update.is_none_or(|update| is_update_of(residual, update, formats))
            && self.vectors().all(|vector| vector.is(1, residual.columns, formats.half()))
    }
}

fn suits(residual: Tensor, rows: Option<Tensor>, output: Tensor, formats: Formats) -> bool {
    residual.element == F32
        && rows.map_or(output.rows == residual.rows, |rows| rows.is(1, output.rows, U32))
        && output.is(output.rows, residual.columns, formats.activation)
}

fn is_update_of(residual: Tensor, update: Tensor, formats: Formats) -> bool {
    update.is(update.rows.next_multiple_of(residual.rows), residual.columns, update.element)
        && update.is_f32_or(formats.activation)
}
