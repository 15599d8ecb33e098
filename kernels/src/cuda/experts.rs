//! Launches the ops of a mixture of experts. The grids cover the worst case of any routing.

use cudarc::driver::sys::CUdeviceptr;

use super::kernel_names::{EXPERTS_FEW, EXPERTS_MANY, EXPERTS_WIDE};
use super::launch::{F32OrHalfArgument, MAX_THREADS, THREADS, VEC, launch};
use super::module::Grid;
use super::product::wide_blocks_and_threads;
use super::state::Cuda;
use super::variant::{TILES, WARP, blocks_and_threads};
use crate::{ExpertMatMul, MoeSum, Result, Routing, Scoring, SelectExperts, Tensor};

/// `routing.cuh` has the same layout.
#[repr(C)]
#[derive(Default)]
pub(super) struct RoutingArgument {
    topk_weights: CUdeviceptr,
    lists: CUdeviceptr,
    choices: u32,
    chosen: u32,
}

/// `route.cu` has the same layout.
#[repr(C)]
struct RouterArgument {
    logits: CUdeviceptr,
    logit_bias: CUdeviceptr,
    correction_bias: CUdeviceptr,
    expert_scales: CUdeviceptr,
    stride: u32,
    experts: u32,
    first_local: u32,
    local_experts: u32,
    groups: u32,
    chosen_groups: u32,
    is_sigmoid: u32,
    renormalises: u32,
    scale: f32,
}

/// `route.cu` has the same layout.
#[repr(C)]
struct SumArgument {
    routing: RoutingArgument,
    rows: CUdeviceptr,
    shared: CUdeviceptr,
    shared_gate: CUdeviceptr,
    output: F32OrHalfArgument,
    width: u32,
    gate_stride: u32,
}

/// `experts.cu` has the same layout.
#[repr(C)]
struct ProductArgument {
    routing: RoutingArgument,
    input: CUdeviceptr,
    bias: CUdeviceptr,
    output: CUdeviceptr,
    width: u32,
    gathers: u32,
    bias_scale: f32,
}

/// Small tiles are used as long as the average expert's rows fill at most three quarters of one. That average is the
/// same for a rank that has only some of the experts.
fn tile_size(routing: Routing) -> usize {
    if routing.choices() <= routing.experts * TILES.few_tile * 3 / 4 { TILES.few_tile } else { TILES.many_tile }
}

/// The most tiles that any routing can need, as `first_tile` in `route.cu` counts them.
fn tiles(routing: Routing) -> usize {
    let rows = routing.topk_weights.rows * routing.topk_weights.columns.min(routing.local_experts);
    rows.min(routing.local_experts + rows / tile_size(routing))
}

impl Cuda {
    pub(super) fn select_experts(&self, op: SelectExperts) -> Result<()> {
        let (at, routing) = (|tensor: Tensor| self.arena.address(tensor), op.routing);
        let router = RouterArgument {
            logits: at(op.scores),
            logit_bias: op.logit_bias.map_or(0, at),
            correction_bias: op.correction_bias.map_or(0, at),
            expert_scales: op.expert_scales.map_or(0, at),
            stride: op.scores.columns as u32,
            experts: routing.experts as u32,
            first_local: routing.first_local as u32,
            local_experts: routing.local_experts as u32,
            groups: op.groups.map_or(0, |groups| groups.count as u32),
            chosen_groups: op.groups.map_or(0, |groups| groups.chosen as u32),
            is_sigmoid: (op.scoring == Scoring::Sigmoid).into(),
            renormalises: op.renormalises.into(),
            scale: op.scale,
        };
        let threads = routing.choices().div_ceil(VEC).next_multiple_of(WARP).min(MAX_THREADS);
        let argument = self.routing_argument(routing);
        // SAFETY: each list follows its kernel's signature.
        unsafe {
            launch!(self, c"choose_experts", Grid::new(op.scores.rows, 1, WARP); argument, router)?;
            launch!(self, c"sort_choices", Grid::new(routing.local_experts, 1, threads);
                argument, tile_size(routing) as u32, tiles(routing) as u32)
        }
    }

    pub(super) fn multiply_by_experts(&self, op: ExpertMatMul) -> Result<()> {
        let ExpertMatMul { input, gathers, weights, bias, routing, output } = op;
        let argument = ProductArgument {
            routing: self.routing_argument(routing),
            input: self.arena.address(input),
            bias: bias.map_or(0, |(bias, _)| self.arena.address(bias)),
            output: self.arena.address(output),
            width: output.columns as u32,
            gathers: gathers.into(),
            bias_scale: bias.map_or(0.0, |(_, scale)| scale),
        };
        let (tile, tiles) = (tile_size(routing), tiles(routing));
        let kernel = if tile == TILES.few_tile { EXPERTS_FEW } else { EXPERTS_MANY };
        // No expert has more rows than the step has tokens.
        let (kernel, (parts, threads)) = match wide_blocks_and_threads(tiles, output.columns, input.columns) {
            Some(wide) if routing.topk_weights.rows <= 8 && EXPERTS_WIDE.takes(weights) => (EXPERTS_WIDE, wide),
            _ => (kernel, blocks_and_threads(tile, output.columns, input.columns)),
        };
        let (kernel, grid) = (kernel.for_weights(weights), Grid::new(tiles, parts, threads));
        // SAFETY: the list follows the signature of all these kernels.
        unsafe { launch!(self, kernel, grid; argument, self.weights_argument(weights)) }
    }

    pub(super) fn moe_sum(&self, MoeSum { rows, routing, shared, shared_gate, output }: MoeSum) -> Result<()> {
        let at = |tensor: Tensor| self.arena.address(tensor);
        let argument = SumArgument {
            routing: self.routing_argument(routing),
            rows: at(rows),
            shared: shared.map_or(0, at),
            shared_gate: shared_gate.map_or(0, at),
            output: self.f32_or_half_argument(output),
            width: output.columns as u32,
            gate_stride: shared_gate.map_or(0, |gate| gate.columns as u32),
        };
        let grid = Grid::new(output.rows, output.columns.div_ceil(VEC * THREADS), THREADS);
        // SAFETY: the list follows the kernel's signature.
        unsafe { launch!(self, c"combine_experts", grid; argument) }
    }

    pub(super) fn routing_argument(&self, routing: Routing) -> RoutingArgument {
        RoutingArgument {
            topk_weights: self.arena.address(routing.topk_weights),
            lists: self.arena.address(routing.lists),
            choices: routing.choices() as u32,
            chosen: routing.topk_weights.columns as u32,
        }
    }
}
