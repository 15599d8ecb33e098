//! Launches the kernels of RMSNorm and LayerNorm.

use cudarc::driver::sys::CUdeviceptr;

use super::launch::{F32OrHalfArgument, MAX_THREADS, VEC, launch};
use super::module::Grid;
use super::state::Cuda;
use super::variant::WARP;
use crate::{FusedAddLayerNorm, FusedAddRmsNorm, Result, RmsNorm, Tensor};

/// `rms.cuh` has the same layout.
#[repr(C)]
#[derive(Default)]
pub(super) struct RmsArgument {
    weight: CUdeviceptr,
    offset: f32,
    epsilon: f32,
}

/// `norm.cu` has the same layout.
#[repr(C)]
struct RmsNormArgument {
    residual: CUdeviceptr,
    update: F32OrHalfArgument,
    update_bias: CUdeviceptr,
    residual_scale: CUdeviceptr,
    rows: CUdeviceptr,
    output: F32OrHalfArgument,
    update_norm: RmsArgument,
    norm: RmsArgument,
    part_stride: u64,
    parts: u32,
    width: u32,
    starts_residual: u32,
    update_scale: f32,
    output_scale: f32,
}

/// `layer_norm.cu` has the same layout.
#[repr(C)]
struct LayerNormArgument {
    residual: CUdeviceptr,
    update: F32OrHalfArgument,
    update_bias: CUdeviceptr,
    weight: CUdeviceptr,
    bias: CUdeviceptr,
    rows: CUdeviceptr,
    output: CUdeviceptr,
    part_stride: u64,
    parts: u32,
    width: u32,
    starts_residual: u32,
    normalizes_residual: u32,
    update_scale: f32,
    epsilon: f32,
}

fn a_block_per_row(rows: usize, width: usize) -> Grid {
    Grid::new(rows, 1, width.div_ceil(VEC).next_multiple_of(WARP).min(MAX_THREADS))
}

impl Cuda {
    pub(super) fn rms_norm(&self, op: FusedAddRmsNorm) -> Result<()> {
        let at = |tensor: Tensor| self.arena.address(tensor);
        let optional = |tensor: Option<Tensor>| tensor.map(|it| self.f32_or_half_argument(it)).unwrap_or_default();
        let argument = RmsNormArgument {
            residual: at(op.residual),
            update: optional(op.update),
            update_bias: op.update_bias.map_or(0, at),
            residual_scale: op.residual_scale.map_or(0, at),
            rows: op.rows.map_or(0, at),
            output: optional(op.output),
            update_norm: self.rms_argument(op.update_norm),
            norm: self.rms_argument(op.norm),
            part_stride: op.residual.count() as u64,
            parts: op.update.map_or(0, |update| update.rows / op.residual.rows) as u32,
            width: op.residual.columns as u32,
            starts_residual: op.starts_residual.into(),
            update_scale: op.update_scale,
            output_scale: op.output_scale,
        };
        // SAFETY: the list follows the kernel's signature.
        unsafe { launch!(self, c"rms_norm", a_block_per_row(op.tokens(), op.residual.columns); argument) }
    }

    pub(super) fn layer_norm(&self, op: FusedAddLayerNorm) -> Result<()> {
        let (at, update) = (|tensor: Tensor| self.arena.address(tensor), op.update.unwrap_or(op.residual.emptied()));
        let argument = LayerNormArgument {
            residual: at(op.residual),
            update: self.f32_or_half_argument(update),
            update_bias: op.update_bias.map_or(0, at),
            weight: op.weight.map_or(0, at),
            bias: op.bias.map_or(0, at),
            rows: op.rows.map_or(0, at),
            output: at(op.output),
            part_stride: op.residual.count() as u64,
            parts: (update.rows / op.residual.rows) as u32,
            width: op.output.columns as u32,
            starts_residual: op.starts_residual.into(),
            normalizes_residual: op.normalizes_residual.into(),
            update_scale: op.update_scale,
            epsilon: op.epsilon,
        };
        // SAFETY: the list follows the kernel's signature.
        unsafe { launch!(self, c"layer_norm", a_block_per_row(op.output.rows, op.output.columns); argument) }
    }

    pub(super) fn rms_argument(&self, rms: Option<RmsNorm>) -> RmsArgument {
        let argument =
            |RmsNorm { weight, offset, epsilon }| RmsArgument { weight: self.arena.address(weight), offset, epsilon };
        rms.map(argument).unwrap_or_default()
    }
}
