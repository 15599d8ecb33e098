//! Launches the ops of a mixture of experts. The grids cover the worst case of any routing.

use cudarc::driver::sys::CUdeviceptr;

use super::kernel_names::{EXPERTS_FEW, EXPERTS_MANY};
use super::launch::{MAX_THREADS, THREADS, VEC, launch};
use super::module::Grid;
use super::state::Cuda;
use super::variant::{TILES, WARP, blocks_and_threads};
use crate::{ExpertMatMul, MoeSum, Result, Routing, TopkSoftmax};

/// `routing.cuh` has the same layout.
#[repr(C)]
struct RoutingArgument {
    topk_weights: CUdeviceptr,
    lists: CUdeviceptr,
    choices: u32,
    chosen: u32,
}

/// `experts.cu` has the same layout.
#[repr(C)]
struct ProductArgument {
    routing: RoutingArgument,
    input: CUdeviceptr,
    output: CUdeviceptr,
    width: u32,
    gathers: u32,
}

/// Small tiles are used as long as the average expert's rows fill at most three quarters of one.
fn tile_size(routing: Routing) -> usize {
    if routing.choices() <= routing.experts * TILES.few_tile * 3 / 4 { TILES.few_tile } else { TILES.many_tile }
}

impl Cuda {
    pub(super) fn topk_softmax(&self, TopkSoftmax { scores, renormalises, routing }: TopkSoftmax) -> Result<()> {
        let threads = |count: usize| count.next_multiple_of(WARP).min(MAX_THREADS);
        let argument = self.routing_argument(routing);
        // SAFETY: each list follows its kernel's signature.
        unsafe {
            launch!(self, c"choose_experts", Grid::new(scores.rows, 1, threads(routing.experts));
                argument, self.arena.address(scores), routing.experts as u32, u32::from(renormalises))?;
            launch!(self, c"sort_choices", Grid::new(routing.experts, 1, threads(routing.choices().div_ceil(VEC)));
                argument, tile_size(routing) as u32)
        }
    }

    pub(super) fn multiply_by_experts(&self, op: ExpertMatMul) -> Result<()> {
        let ExpertMatMul { input, weights, routing, output, .. } = op;
        let argument = ProductArgument {
            routing: self.routing_argument(routing),
            input: self.arena.address(input),
            output: self.arena.address(output),
            width: output.columns as u32,
            gathers: op.gather_into.is_some().into(),
        };
        // As `first_tile` in `route.cu` counts them.
        let tiles = routing.choices().min(routing.experts + routing.choices() / tile_size(routing));
        let (parts, threads) = blocks_and_threads(tile_size(routing), output.columns, input.columns);
        let kernel = if tile_size(routing) == TILES.few_tile { EXPERTS_FEW } else { EXPERTS_MANY }.for_weights(weights);
        // SAFETY: the list follows the signature of all these kernels.
        unsafe { launch!(self, kernel, Grid::new(tiles, parts, threads); argument, self.weights_argument(weights)) }
    }

    pub(super) fn moe_sum(&self, MoeSum { rows, routing, output }: MoeSum) -> Result<()> {
        let grid = Grid::new(output.rows, output.columns.div_ceil(VEC * THREADS), THREADS);
        let (routing, from, to) =
            (self.routing_argument(routing), self.arena.address(rows), self.f32_or_half_argument(output));
        // SAFETY: the list follows the kernel's signature.
        unsafe { launch!(self, c"combine_experts", grid; routing, from, output.columns as u32, to) }
    }

    fn routing_argument(&self, routing: Routing) -> RoutingArgument {
        RoutingArgument {
            topk_weights: self.arena.address(routing.topk_weights),
            lists: self.arena.address(routing.lists),
            choices: routing.choices() as u32,
            chosen: routing.topk_weights.columns as u32,
        }
    }
}
