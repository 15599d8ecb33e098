//! Launches the kernels of recurrent layers.

use cudarc::driver::sys::CUdeviceptr;

use super::launch::{THREADS, VEC, launch};
use super::module::Grid;
use super::norm::RmsArgument;
use super::recurrent_variant::{scan_shared_bytes, scan_warps};
use super::state::Cuda;
use super::variant::WARP;
use crate::{
    CausalConv, Error, GatedRmsNorm, RecurrentHeads, RecurrentScan, Result, SCAN_CHUNK, STATE_RUN, StateSlots,
};

/// The lanes that share a column of a state in `scan_decode`, or a token in `scan_prepare`.
const QUAD: usize = 4;
/// About one for each multiprocessor of an H100.
const ENOUGH_BLOCKS: usize = 128;

/// `state_slots.cuh` has the same layout.
#[repr(C)]
struct SlotsArgument {
    positions: CUdeviceptr,
    starts: CUdeviceptr,
    slots: CUdeviceptr,
    sequences: u32,
    decodes: u32,
}

/// `causal_conv.cu` has the same layout.
#[repr(C)]
struct ConvArgument {
    input: CUdeviceptr,
    weights: CUdeviceptr,
    bias: CUdeviceptr,
    states: CUdeviceptr,
    output: CUdeviceptr,
    batch: SlotsArgument,
    input_width: u32,
    channels: u32,
    width: u32,
}

/// `scan.cuh` has the same layout.
#[repr(C)]
struct ScanArgument {
    qkv: CUdeviceptr,
    rates: CUdeviceptr,
    a_log: CUdeviceptr,
    dt_bias: CUdeviceptr,
    skip: CUdeviceptr,
    states: CUdeviceptr,
    scratch: CUdeviceptr,
    output: CUdeviceptr,
    batch: SlotsArgument,
    tokens: u32,
    key_heads: u32,
    group: u32,
    rates_width: u32,
    dt_limits: [f32; 2],
}

/// `gated_norm.cu` has the same layout.
#[repr(C)]
struct GatedNormArgument {
    input: CUdeviceptr,
    gates: CUdeviceptr,
    output: CUdeviceptr,
    norm: RmsArgument,
    width: u32,
    gates_width: u32,
    norm_width: u32,
    weight_width: u32,
    gates_first: u32,
    threads: u32,
    output_scale: f32,
}

/// How many numbers `StateSlots::chunk` in `state_slots.cuh` gives to the prompts' chunks.
fn chunks(batch: StateSlots) -> usize {
    (batch.positions.columns - batch.decodes) / SCAN_CHUNK + batch.prompts()
}

/// The columns of a state that a block of `scan_decode` takes. Each block reads the query and the key, so blocks are
/// narrow only where that is needed to fill the GPU.
fn decode_columns(heads: RecurrentHeads, decodes: usize) -> usize {
    let all = decodes * heads.value_heads() * heads.value_dim;
    let suits = |columns: &usize| heads.value_dim.is_multiple_of(*columns) && all / columns >= ENOUGH_BLOCKS;
    [4 * STATE_RUN, 2 * STATE_RUN].into_iter().find(suits).unwrap_or(STATE_RUN)
}

impl Cuda {
    /// The heads that the kernels were compiled for.
    fn recurrent_heads(&self) -> Result<RecurrentHeads> {
        let missing = || Error::InvalidOp("this GPU's kernels were compiled without recurrent layers".into());
        self.module.variant.mixers.recurrent.ok_or_else(missing)
    }

    fn slots_argument(&self, batch: StateSlots) -> SlotsArgument {
        let [positions, starts, slots] = batch.tensors().map(|tensor| self.arena.address(tensor));
        SlotsArgument { positions, starts, slots, sequences: batch.slots.columns as u32, decodes: batch.decodes as u32 }
    }

    pub(super) fn causal_conv(&self, op: CausalConv) -> Result<()> {
        self.recurrent_heads()?;
        let argument = ConvArgument {
            input: self.arena.address(op.input),
            weights: self.arena.address(op.weights),
            bias: op.bias.map_or(0, |bias| self.arena.address(bias)),
            states: self.arena.address(op.states),
            output: self.arena.address(op.output),
            batch: self.slots_argument(op.batch),
            input_width: op.input.columns as u32,
            channels: op.output.columns as u32,
            width: op.width() as u32,
        };
        let grid = Grid::new(op.batch.decodes + chunks(op.batch), op.output.columns.div_ceil(THREADS), THREADS);
        // SAFETY: the list follows the kernel's signature.
        unsafe { launch!(self, c"causal_conv", grid; argument) }
    }

    pub(super) fn recurrent_scan(&self, op: RecurrentScan) -> Result<()> {
        let (RecurrentScan { heads, batch, .. }, compiled) = (op, self.recurrent_heads()?);
        let sizes = |heads: RecurrentHeads| (heads.recurrence, heads.key_dim, heads.value_dim);
        if sizes(heads) != sizes(compiled) {
            return Err(Error::InvalidOp(format!("this GPU's kernels were compiled for {compiled:?}, not {heads:?}")));
        }
        let argument = ScanArgument {
            qkv: self.arena.address(op.qkv),
            rates: self.arena.address(op.rates),
            a_log: self.arena.address(op.a_log),
            dt_bias: self.arena.address(op.dt_bias),
            skip: op.skip.map_or(0, |skip| self.arena.address(skip)),
            states: self.arena.address(op.states),
            scratch: op.scratch.map_or(0, |scratch| self.arena.address(scratch)),
            output: self.arena.address(op.output),
            batch: self.slots_argument(batch),
            tokens: op.output.rows as u32,
            key_heads: heads.key_heads as u32,
            group: heads.group as u32,
            rates_width: op.rates.columns as u32,
            dt_limits: op.dt_limits,
        };
        let blocks = |sequences: usize, columns: usize| [sequences, heads.value_heads(), heads.value_dim / columns];
        // SAFETY: each list follows its kernel's signature.
        unsafe {
            if batch.decodes > 0 {
                let columns = decode_columns(heads, batch.decodes);
                let grid = Grid { blocks: blocks(batch.decodes, columns), threads: columns * QUAD, shared_bytes: 0 };
                launch!(self, c"scan_decode", grid; argument)?;
            }
            if batch.prompts() > 0 {
                launch!(self, c"scan_prepare", Grid::new(chunks(batch), heads.key_heads, SCAN_CHUNK * QUAD); argument)?;
                let (warps, shared_bytes) = (scan_warps(heads), scan_shared_bytes(heads));
                let grid =
                    Grid { blocks: blocks(batch.prompts(), warps * STATE_RUN), threads: warps * WARP, shared_bytes };
                launch!(self, c"scan_chunks", grid; argument)?;
            }
        }
        Ok(())
    }

    pub(super) fn gated_rms_norm(&self, op: GatedRmsNorm) -> Result<()> {
        self.recurrent_heads()?;
        let threads = op.norm_width.div_ceil(VEC).next_multiple_of(WARP).min(THREADS);
        let argument = GatedNormArgument {
            input: self.arena.address(op.input),
            gates: self.arena.address(op.gates) + (op.gate_column * size_of::<f32>()) as u64,
            output: self.arena.address(op.output),
            norm: self.rms_argument(Some(op.norm)),
            width: op.input.columns as u32,
            gates_width: op.gates.columns as u32,
            norm_width: op.norm_width as u32,
            weight_width: op.norm.weight.columns as u32,
            gates_first: op.gates_first.into(),
            threads: threads as u32,
            output_scale: op.output_scale,
        };
        let (norms, norms_per_block) =
            (op.input.columns / op.norm_width, if threads == WARP { THREADS / WARP } else { 1 });
        let grid = Grid::new(op.input.rows, norms.div_ceil(norms_per_block), threads * norms_per_block);
        // SAFETY: the list follows the kernel's signature.
        unsafe { launch!(self, c"gated_rms_norm", grid; argument) }
    }
}
