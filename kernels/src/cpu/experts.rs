//! The experts of a mixture: `ExpertMatMul` and `MoeSum`.
//!
//! ```text
//! ExpertMatMul: output[r] = input[r] · W[expert of r]ᵀ + factor × bias[expert of r]
//! MoeSum:       output[t] = the sum over t's choices c of topk_weights[c] × rows[row of c]
//!                           + sigmoid(shared_gate[t]) × shared[t]
//! ```
//!
//! Shapes: the products have a row for each of the `tokens × top_k` choices. Both ops skip those of other ranks.
//!
//! Tiling: a tile is up to 96 rows of one expert, and a strip is 128 columns of a tile's output. All the strips make
//! one parallel loop. A task takes a range of them, and runs the dense product on its own thread, once for each tile. A
//! task of the sum takes some tokens.

use std::ops::Range;

use super::disjoint::DisjointSlices;
use super::format::Half;
use super::kernels::{Kernels, views};
use super::math::{add_scaled, sigmoid};
use super::matmul::multiply;
use super::pool::Pool;
use super::routing::RoutingLists;
use super::scratch;
use super::simd::{Isa, widened};
use crate::{ExpertMatMul, MoeSum};

/// Enough rows that reading the weights again costs little, and few enough that the input stays in the CPU's cache.
const TILE_ROWS: usize = 96;
const STRIP_COLUMNS: usize = 128;

/// The expert and the rows of each tile.
fn tiles(lists: &RoutingLists, local_experts: usize) -> Vec<(usize, Range<usize>)> {
    let (expert_of, mut start, mut tiles) = (|choice: &u32| lists.experts[*choice as usize] as usize, 0, Vec::new());
    for own in lists.choices[..lists.local_rows(local_experts)].chunk_by(|a, b| expert_of(a) == expert_of(b)) {
        let (expert, count) = (expert_of(&own[0]), own.len().div_ceil(TILE_ROWS));
        let bound = |tile: usize| start + own.len() * tile / count;
        tiles.extend((0..count).map(|tile| (expert, bound(tile)..bound(tile + 1))));
        start += own.len();
    }
    tiles
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn expert_matmul(self, op: ExpertMatMul) {
        let (Self { isa, pool, arena, .. }, absent) = (self, op.input.emptied());
        views!(arena;
            input: f32 = op.input, weights: u16 = op.weights, bias: u16 = op.bias.map_or(absent, |bias| bias.0),
            lists: u32 = op.routing.lists, output: f32 = op.output);
        let (depth, width, top_k) = (op.input.columns, op.output.columns, op.routing.topk_weights.columns);
        let (lists, output) = (RoutingLists::new(lists, op.routing), DisjointSlices::new(output));

        let multiply_part = |(expert, rows): (usize, Range<usize>), columns: Range<usize>| {
            let weight_rows = expert * width + columns.start..expert * width + columns.end;
            let matrix = op.weights.part(weight_rows.clone());
            let weights = &weights[(matrix.offset - op.weights.offset) as usize / 2..][..matrix.bytes() / 2];
            let bias = op.bias.map(|(_, factor)| (widened::<F>(isa, &bias[weight_rows]), factor));
            scratch::with(&scratch::EXPERT_ROWS, rows.len() * (depth + columns.len()), |room: &mut [f32]| {
                let (gathered, products) = room.split_at_mut(rows.len() * depth);
                let input = if op.gathers {
                    for (row, choice) in gathered.chunks_exact_mut(depth).zip(&lists.choices[rows.clone()]) {
                        row.copy_from_slice(&input[*choice as usize / top_k * depth..][..depth]);
                    }
                    &*gathered
                } else {
                    &input[rows.start * depth..rows.end * depth]
                };
                multiply::<I, F>(isa, &mut Pool::serial(), (matrix, weights), false, input, products);
                for (row, products) in rows.zip(products.chunks_exact_mut(columns.len())) {
                    if let Some((bias, factor)) = &bias {
                        add_scaled(products, *factor, bias);
                    }
                    // SAFETY: these are the rows and columns of this task's own strips.
                    unsafe { output.slice(row * width + columns.start, columns.len()) }.copy_from_slice(products);
                }
            });
        };

        let (tiles, strips) = (tiles(&lists, op.routing.local_experts), width.div_ceil(STRIP_COLUMNS));
        pool.run_in_ranges(tiles.len() * strips, &|own| {
            for (index, tile) in tiles[..own.end.div_ceil(strips)].iter().enumerate().skip(own.start / strips) {
                let column = |strip: usize| width.min(strip.saturating_sub(index * strips) * STRIP_COLUMNS);
                multiply_part(tile.clone(), column(own.start)..column(own.end));
            }
        });
    }

    pub fn moe_sum(self, op: MoeSum) {
        let (Self { isa, pool, arena, .. }, absent) = (self, op.rows.emptied());
        views!(arena;
            values: f32 = op.rows, topk_weights: f32 = op.routing.topk_weights, lists: u32 = op.routing.lists,
            shared: f32 = op.shared.unwrap_or(absent), gates: f32 = op.shared_gate.unwrap_or(absent),
            output: f32 = op.output);
        let (width, top_k) = (op.output.columns, op.routing.topk_weights.columns);
        let RoutingLists { experts, rows, .. } = RoutingLists::new(lists, op.routing);
        pool.for_each_row(output, width, &|token, sums| {
            isa.enable(
                #[inline(always)]
                || {
                    sums.fill(0.0);
                    for choice in token * top_k..(token + 1) * top_k {
                        if (experts[choice] as usize) < op.routing.local_experts {
                            add_scaled(sums, topk_weights[choice], &values[rows[choice] as usize * width..]);
                        }
                    }
                    if op.shared.is_some() {
                        let gate = op.shared_gate.map(|gate| gates[(token + 1) * gate.columns - 1]);
                        add_scaled(sums, gate.map_or(1.0, sigmoid::<I>), &shared[token * width..]);
                    }
                },
            )
        });
    }
}
