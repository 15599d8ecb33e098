//! Launches the kernels of `lora.cu`.

use cudarc::driver::sys::CUdeviceptr;

use super::launch::{F32OrHalfArgument, launch};
use super::module::Grid;
use super::state::Cuda;
use super::variant::WARP;
use crate::{AddLora, LoraWeights, MAX_LORA_SLICES, PANEL, Result};

/// `lora.cu` has the same tile sizes.
const SHRINK_WARPS: usize = 8;
const SHRINK_DEPTH: usize = SHRINK_WARPS * 128;
const EXPAND_WARPS: usize = 4;
const EXPAND_COLUMNS: usize = EXPAND_WARPS * 64;
/// Each block of expand adds up all the parts, so more would cost it what they save.
const MOST_PARTS: usize = 8;

/// `lora.cu` has the same layouts.
#[repr(C)]
struct SliceArgument {
    a: u64,
    b: u64,
    first_column: u32,
    width: u32,
}

#[repr(C)]
struct LoraArgument {
    input: CUdeviceptr,
    slots: CUdeviceptr,
    tiles: CUdeviceptr,
    shrunk: CUdeviceptr,
    output: F32OrHalfArgument,
    slices: [SliceArgument; MAX_LORA_SLICES],
    slot_elements: u64,
    rows: u32,
    depth: u32,
    width: u32,
    max_rank: u32,
    shrunk_width: u32,
    parts: u32,
}

impl Cuda {
    pub(super) fn add_lora(&self, op: AddLora) -> Result<()> {
        let AddLora { input, weights: LoraWeights { slots, shape }, tiles, shrunk, output } = op;
        let parts = (shrunk.rows / input.rows).min(input.columns.div_ceil(SHRINK_DEPTH)).min(MOST_PARTS);
        let slice = |index| {
            let [a, b] = shape.starts(index).map(|start| start as u64);
            SliceArgument { a, b, first_column: shape.first_column(index) as u32, width: shape.widths[index] as u32 }
        };
        let argument = LoraArgument {
            input: self.arena.address(input),
            slots: self.arena.address(slots),
            tiles: self.arena.address(tiles),
            shrunk: self.arena.address(shrunk),
            output: self.f32_or_half_argument(output),
            slices: std::array::from_fn(slice),
            slot_elements: slots.columns as u64,
            rows: input.rows as u32,
            depth: input.columns as u32,
            width: output.columns as u32,
            max_rank: shape.max_rank as u32,
            shrunk_width: shrunk.columns as u32,
            parts: parts as u32,
        };
        let grid = |y, z, warps: usize| Grid { blocks: [tiles.rows, y, z], threads: warps * WARP, shared_bytes: 0 };
        let runs = shape.widths.into_iter().fold(0, usize::max).div_ceil(EXPAND_COLUMNS);
        // SAFETY: each list follows its kernel's signature.
        unsafe {
            launch!(self, c"lora_shrink", grid(shrunk.columns / PANEL, parts, SHRINK_WARPS); argument)?;
            launch!(self, c"lora_expand", grid(runs, shape.slices(), EXPAND_WARPS); argument)
        }
    }
}
