//! The cases for RMSNorm and LayerNorm.

use crate::Element::F32;
use crate::check::fixture::Fixture;
use crate::{FusedAddLayerNorm, FusedAddRmsNorm, Op, Result, Tensor};

pub fn rms_norm(fixture: &mut Fixture) -> Result<Vec<f32>> {
    fixture.both_widths(4400, |fixture, width| {
        let (count, half) = (fixture.size(3) + 1, fixture.device.activation_dtype());
        let (residual, output) = (fixture.tensor(count, width, F32)?, fixture.activations(count, width)?);
        let (plain, offset) = (fixture.rms(width, 0.0)?, fixture.rms(width, 1.0)?);
        let (update_bias, residual_scale) = (Some(fixture.vector(width)?), Some(fixture.vector(1)?));
        let (ends, last) =
            (Some(fixture.indices(&[0, count as u32 - 1])?), Some(fixture.indices(&[count as u32 - 1])?));
        let (two_rows, floats) = (Some(output.part(0..2)), Some(fixture.tensor(1, width, F32)?));
        let mut update = |parts: usize, element| fixture.tensor(parts * count, width, element).map(Some);
        let base = FusedAddRmsNorm {
            update_scale: 1.5,
            output_scale: 0.75,
            ..FusedAddRmsNorm::plain(residual, plain, output)
        };
        let ops = [
            FusedAddRmsNorm { update: update(1, F32)?, starts_residual: true, ..base },
            FusedAddRmsNorm { update: update(3, half)?, norm: Some(offset), ..base },
            FusedAddRmsNorm {
                update: update(2, F32)?,
                update_bias,
                update_norm: Some(offset),
                residual_scale,
                rows: ends,
                output: two_rows,
                ..base
            },
            FusedAddRmsNorm { update: update(1, F32)?, rows: last, norm: None, output: None, ..base },
            FusedAddRmsNorm { rows: last, output: floats, ..base },
            FusedAddRmsNorm { rows: last, norm: None, output: floats, ..base },
        ];
        let mut results = Vec::new();
        for op in ops {
            results.extend(fixture.result(Op::FusedAddRmsNorm(op), &[residual, op.output.unwrap_or(output)])?);
        }
        Ok(results)
    })
}

pub fn layer_norm(fixture: &mut Fixture) -> Result<Vec<f32>> {
    fixture.both_widths(4400, |fixture, width| {
        let count = fixture.size(2) + 1;
        let (residual, picked) = (fixture.tensor(count, width, F32)?, fixture.indices(&[count as u32 - 1])?);
        let (weight, biases) = (fixture.vector(width)?, [Some(fixture.vector(width)?), Some(fixture.vector(width)?)]);
        let mut results = Vec::new();
        for (parts, element, [update_bias, bias], starts_residual, normalizes_residual, rows) in [
            (1, F32, [None; 2], true, false, None),
            (3, fixture.device.activation_dtype(), biases, false, true, None),
            (0, F32, biases, false, false, Some(picked)),
        ] {
            let op = FusedAddLayerNorm {
                residual,
                update: (parts > 0).then(|| fixture.tensor(parts * count, width, element)).transpose()?,
                update_scale: 1.5,
                update_bias,
                weight: (!starts_residual).then_some(weight),
                bias,
                epsilon: 0.01,
                starts_residual,
                normalizes_residual,
                rows,
                output: fixture.activations(rows.map_or(count, Tensor::count), width)?,
            };
            results.extend(fixture.result(Op::FusedAddLayerNorm(op), &[residual, op.output])?);
        }
        Ok(results)
    })
}
