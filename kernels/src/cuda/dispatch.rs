//! Turns each op into launches. The ops with one simple kernel are launched here.

use cudarc::driver::sys::CUdeviceptr;

use super::launch::{CacheArgument, MAX_THREADS, THREADS, VEC, launch};
use super::module::Grid;
use super::norm::RmsArgument;
use super::state::Cuda;
use super::variant::WARP;
use crate::{
    Activate, AddBias, ApplyPenalties, ApplyTokenBitmask, CopyBlocks, Embedding, GatheredSamples, Op, Pool, Result,
    RopeAndCache, Sample, Sum, SummarizeLogits, Tensor, TopLogits, TopP,
};

/// `draws.cuh` has the same layout.
#[repr(C)]
#[derive(Default)]
struct SamplesArgument {
    results: CUdeviceptr,
    ranks: u32,
    rank_stride: u32,
    parts: u32,
}

/// `activate.cu` has the same layout.
#[repr(C)]
struct ActivateArgument {
    input: CUdeviceptr,
    bias: CUdeviceptr,
    output: CUdeviceptr,
    width: u32,
    is_gated: u32,
    activation: u32,
    scale: f32,
}

/// `rotate.cu` has the same layout.
#[repr(C)]
struct RopeArgument {
    cache: CacheArgument,
    qkv: CUdeviceptr,
    bias: CUdeviceptr,
    frequencies: CUdeviceptr,
    qk_norm: RmsArgument,
    magnitude: f32,
    heads: u32,
    pairs: u32,
    head_lanes: u32,
}

impl Cuda {
    /// `op` must have been validated.
    #[rustfmt::skip]
    pub(super) fn launch(&self, op: Op) -> Result<()> {
        let at = |tensor: Tensor| self.arena.address(tensor);
        let floats = |tensor: Tensor| self.f32_or_half_argument(tensor);
        let width = |tensor: Tensor| tensor.columns as u32;
        let a_block_per_row = |tensor: Tensor| Grid::new(tensor.rows, 1, THREADS);
        let covering = |rows: usize, columns: usize| Grid::new(rows, columns.div_ceil(THREADS), THREADS);
        // SAFETY: each list follows its kernel's signature, and the values live to the end of their statement.
        unsafe {
            match op {
                Op::Pack(_) => Ok(()),
                Op::MatMul(op) => self.multiply(op),
                Op::PagedAttention(op) => self.paged_attention(op),
                Op::TopkSoftmax(op) => self.topk_softmax(op),
                Op::ExpertMatMul(op) => self.multiply_by_experts(op),
                Op::MoeSum(op) => self.moe_sum(op),
                Op::Embedding(op) => self.embed(op, None),
                Op::EmbeddingOfSampled(op, draws) => self.embed(op, Some(draws)),
                Op::FusedAddRmsNorm(op) => self.rms_norm(op),
                Op::FusedAddLayerNorm(op) => self.layer_norm(op),
                Op::RopeAndCache(op) => {
                    let head_lanes = op.cache.head_dim.div_ceil(2 * VEC).next_power_of_two();
                    launch!(self, c"rotate", covering(op.qkv.rows, op.qkv.columns / op.cache.head_dim * head_lanes);
                        self.rope_argument(op, head_lanes))
                }
                Op::CopyBlocks(CopyBlocks { blocks, pairs }) =>
                    launch!(self, c"copy_blocks", a_block_per_row(pairs); 
                        at(blocks), (blocks.columns * blocks.element.bytes() / 16) as u32, at(pairs)),
                Op::Activate(op @ Activate { output, .. }) =>
                    launch!(self, c"activate", covering(output.rows, output.columns.div_ceil(VEC));
                        self.activate_argument(op)),
                Op::AddBias(AddBias { values, bias }) =>
                    launch!(self, c"add_bias", covering(values.rows, values.columns);
                        at(values), width(values), at(bias)),
                Op::Pool(Pool { hidden, ranges, takes_max, output }) =>
                    launch!(self, c"pool", covering(output.rows, output.columns);
                        at(hidden), width(hidden), at(ranges), u32::from(takes_max), floats(output)),
                Op::Sum(Sum { parts, output }) =>
                    launch!(self, c"sum", Grid::new(parts.columns.div_ceil(THREADS), 1, THREADS);
                        floats(parts), parts.rows as u32, width(parts), floats(output)),
                Op::ApplyPenalties(ApplyPenalties { logits, first_token, edits }) =>
                    launch!(self, c"edit_logits", Grid::new(edits.rows.div_ceil(THREADS), 1, THREADS);
                        at(logits), width(logits), first_token, at(edits), edits.rows as u32),
                Op::ApplyTokenBitmask(ApplyTokenBitmask { logits, allowed }) =>
                    launch!(self, c"mask_logits", covering(logits.rows, logits.columns);
                        at(logits), width(logits), at(allowed)),
                Op::TopLogits(TopLogits { logits, first_token, output }) =>
                    launch!(self, c"top_logits", Grid::new(logits.rows, 1, MAX_THREADS);
                        at(logits), width(logits), first_token, width(output) / 2, at(output)),
                Op::Sample(op @ Sample { logits, first_token, requests, results }) =>
                    launch!(self, c"sample", Grid::new(logits.rows, op.parts_each(), THREADS);
                        at(logits), width(logits), first_token, at(requests), at(results)),
                Op::TopP(TopP { requests, draws }) =>
                    launch!(self, c"nucleus", Grid::new(requests.rows.div_ceil(WARP), 1, WARP);
                        at(requests), requests.rows as u32, self.samples_argument(Some(draws))),
                Op::SummarizeLogits(SummarizeLogits { logits, first_token, ranges, summaries }) =>
                    launch!(self, c"summarize_logits", Grid::new(ranges.rows, 1, MAX_THREADS);
                        at(logits), width(logits), first_token, at(ranges), at(summaries)),
            }
        }
    }

    fn embed(
        &self,
        Embedding { tokens, table, first_token, scale, accumulates, output }: Embedding,
        drawn: Option<GatheredSamples>,
    ) -> Result<()> {
        let (grid, tokens) = (Grid::new(output.rows, 1, THREADS), self.arena.address(tokens));
        let (drawn, table, output) =
            (self.samples_argument(drawn), self.weights_argument(table), self.f32_or_half_argument(output));
        // SAFETY: the list follows the kernel's signature.
        unsafe {
            launch!(self, c"embed", grid; tokens, drawn, table, first_token, scale, u32::from(accumulates), output)
        }
    }

    fn samples_argument(&self, draws: Option<GatheredSamples>) -> SamplesArgument {
        let argument = |draws: GatheredSamples| SamplesArgument {
            results: self.arena.address(draws.results),
            ranks: draws.results.rows as u32,
            rank_stride: draws.rank_stride() as u32,
            parts: draws.parts as u32,
        };
        draws.map(argument).unwrap_or_default()
    }

    fn activate_argument(&self, op: Activate) -> ActivateArgument {
        let at = |tensor: Tensor| self.arena.address(tensor);
        ActivateArgument {
            input: at(op.input),
            bias: op.bias.map_or(0, at),
            output: at(op.output),
            width: op.output.columns as u32,
            is_gated: op.is_gated().into(),
            activation: op.activation as u32,
            scale: op.output_scale,
        }
    }

    fn rope_argument(&self, op: RopeAndCache, head_lanes: usize) -> RopeArgument {
        let at = |tensor: Tensor| self.arena.address(tensor);
        RopeArgument {
            cache: self.cache_argument(op.cache),
            qkv: at(op.qkv),
            bias: op.bias.map_or(0, at),
            frequencies: op.frequencies.map_or(0, at),
            qk_norm: self.rms_argument(op.qk_norm),
            magnitude: op.magnitude,
            heads: op.cache.heads(op.qkv) as u32,
            pairs: op.frequencies.map_or(0, |frequencies| frequencies.columns as u32),
            head_lanes: head_lanes as u32,
        }
    }
}
