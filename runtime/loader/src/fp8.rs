//! Reads the scales that FP8 matrix multiplication needs from an FP8 checkpoint.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use shardwright_kernels::Tensor;
use shardwright_kernels::cuda::{FP8_BLOCK, Fp8Scales, InputScale, WeightScales};
use shardwright_planner::layout::{BatchShape, RankLayout, Role, TensorSlice};
use shardwright_planner::{Activations, Code, Scheme};

use crate::Checkpoint;

/// Replaces the static input scale when there is no checkpoint: for random weights, and in the warmup's rehearsal.
const DUMMY_SCALE: f32 = 1.0 / 16.0;

/// The scales of each dense FP8 matrix. An error says why the activations must stay in 16 bits.
pub fn fp8_scales(layout: &RankLayout, checkpoint: Option<&Checkpoint>) -> Result<Vec<(Tensor, Fp8Scales)>> {
    let slices: BTreeMap<u64, TensorSlice> = layout.weights.slices().map(|slice| (slice.offset, slice)).collect();
    let describe = |matrix: Tensor, scheme: Scheme, overflow_scale: f32| {
        let slices: Vec<_> =
            slices.range(matrix.offset..matrix.offset + matrix.bytes() as u64).map(|(_, slice)| slice).collect();
        let input = match scheme.activations {
            Activations::Unquantized => bail!("the checkpoint quantises only its weights"),
            Activations::Static => InputScale::Static(static_scale(&slices, checkpoint)? / overflow_scale),
            Activations::PerTensor => InputScale::Tensor,
            Activations::PerToken => InputScale::Token,
            Activations::PerGroup => InputScale::Group,
            _ => bail!("the checkpoint's activations are not E4M3 with a scale for each tensor, token or 128 values"),
        };
        let weights = weight_scales(scheme, &slices, checkpoint)?;
        Ok((matrix, Fp8Scales { input, weights }))
    };
    let overflow_scale = |role| match role {
        Role::QkvProj | Role::GateUpProj | Role::SharedExpert => Some(1.0),
        // We divide the inputs of these products by this factor to avoid overflow, so the scale must follow.
        Role::OProj | Role::DownProj | Role::SharedDownProj => Some(layout.precision().overflow_scale()),
        _ => None,
    };
    let pass = layout.lower_to_inspect(BatchShape::decode(1))?;
    let of_fp8 = pass.iter().filter_map(|each| {
        let matrix = each.matmul()?.weights;
        let scheme = slices.get(&matrix.offset)?.format?.scheme().filter(|scheme| scheme.code == Code::Fp8)?;
        Some(describe(matrix, scheme, overflow_scale(each.role)?))
    });
    of_fp8.collect()
}

/// Fused tensors, such as Q, K and V, share one input, so it gets the largest of their scales.
fn static_scale(slices: &[&TensorSlice], checkpoint: Option<&Checkpoint>) -> Result<f32> {
    let Some(checkpoint) = checkpoint else { return Ok(DUMMY_SCALE) };
    slices.iter().try_fold(0.0, |largest, slice| Ok(checkpoint.quantized(&slice.name)?.input_scale()?.max(largest)))
}

fn weight_scales(scheme: Scheme, slices: &[&TensorSlice], checkpoint: Option<&Checkpoint>) -> Result<WeightScales> {
    let is_whole = |rows: u64| rows.is_multiple_of(FP8_BLOCK as u64);
    let has_whole_blocks = slices.iter().all(|slice| is_whole(slice.rows.start) && is_whole(slice.rows.end));
    Ok(match scheme.block {
        Some((rows, _)) if is_whole(rows) && has_whole_blocks => WeightScales::Blocks,
        Some(_) => WeightScales::Groups,
        None if scheme.per_channel => WeightScales::Rows,
        None => {
            let (mut parts, mut start) = (Vec::new(), 0);
            // A tensor that is split by head may have many slices.
            for slices in slices.chunk_by(|first, second| first.name == second.name) {
                let slice = slices[0];
                if let Some(checkpoint) = checkpoint {
                    let has_one = checkpoint.quantized(&slice.name)?.has_one_scale();
                    ensure!(has_one, "{} has a scale for each row, and the config does not say so", slice.name);
                }
                let end =
                    start + slices.iter().map(|slice| (slice.rows.end - slice.rows.start) as usize).sum::<usize>();
                parts.push(start..end);
                start = end;
            }
            WeightScales::Tensors(parts)
        }
    })
}
