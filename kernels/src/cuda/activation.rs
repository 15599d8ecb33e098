//! Launches the kernels of `activate.cu`.

use cudarc::driver::sys::CUdeviceptr;

use super::experts::RoutingArgument;
use super::launch::{F32OrHalfArgument, THREADS, VEC, launch};
use super::module::Grid;
use super::state::Cuda;
use crate::{Activate, Activation, AddBias, Result, SoftCap, Tensor};

/// The number that `activate.cu` has for it, after those of [`Activation`].
const CLAMPED_SWIGLU: u32 = Activation::ReluSquared as u32 + 1;

/// `activate.cu` has the same layout.
#[repr(C)]
struct ActivateArgument {
    routing: RoutingArgument,
    input: CUdeviceptr,
    up: CUdeviceptr,
    bias: CUdeviceptr,
    output: F32OrHalfArgument,
    width: u32,
    input_stride: u32,
    up_stride: u32,
    activation: u32,
    alpha: f32,
    limit: f32,
    scale: f32,
}

impl Cuda {
    pub(super) fn activate(&self, op: Activate) -> Result<()> {
        self.activate_scaled(op, op.clamped.map_or(1.0, |clamped| clamped.alpha))
    }

    pub(super) fn soft_cap(&self, SoftCap { values, cap }: SoftCap) -> Result<()> {
        let in_place = Activate { output_scale: cap, ..Activate::new(values, Activation::Tanh, values) };
        self.activate_scaled(in_place, cap.recip())
    }

    pub(super) fn add_bias(&self, AddBias { values, bias }: AddBias) -> Result<()> {
        let grid = Grid::new(values.rows, values.columns.div_ceil(THREADS), THREADS);
        let (width, [values, bias]) = (values.columns as u32, [values, bias].map(|tensor| self.arena.address(tensor)));
        // SAFETY: the list follows the kernel's signature.
        unsafe { launch!(self, c"add_bias", grid; values, width, bias) }
    }

    fn activate_scaled(&self, op: Activate, alpha: f32) -> Result<()> {
        let (at, up) = (|tensor: Tensor| self.arena.address(tensor), op.up_projection());
        let routing = op.routing.filter(|routing| routing.local_experts < routing.experts);
        let argument = ActivateArgument {
            routing: routing.map(|routing| self.routing_argument(routing)).unwrap_or_default(),
            input: at(op.input),
            up: up.map_or(0, |(up, column)| at(up) + (column * up.element.bytes()) as u64),
            bias: op.bias.map_or(0, at),
            output: self.f32_or_half_argument(op.output),
            width: op.output.columns as u32,
            input_stride: op.input.columns as u32,
            up_stride: up.map_or(0, |(up, _)| up.columns as u32),
            activation: op.clamped.map_or(op.activation as u32, |_| CLAMPED_SWIGLU),
            alpha,
            limit: op.clamped.map_or(0.0, |clamped| clamped.limit),
            scale: op.output_scale,
        };
        let grid = Grid::new(op.output.rows, op.output.columns.div_ceil(VEC * THREADS), THREADS);
        // SAFETY: the list follows the kernel's signature.
        unsafe { launch!(self, c"activate", grid; argument) }
    }
}
