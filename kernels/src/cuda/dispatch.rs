//! Turns each op into launches. The ops with one simple kernel are launched here.

use cudarc::driver::sys::CUdeviceptr;

use super::launch::{MAX_THREADS, THREADS, launch};
use super::module::Grid;
use super::state::Cuda;
use super::variant::WARP;
use crate::{
    ApplyPenalties, ApplyTokenBitmask, CopyColumns, Embedding, GatheredSamples, Op, Pool, Result, Sample, Sum,
    SummarizeLogits, Tensor, TopLogits, TopP,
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

impl Cuda {
    /// `op` must have been validated.
    #[rustfmt::skip]
    pub(super) fn launch(&self, op: Op) -> Result<()> {
        let at = |tensor: Tensor| self.arena.address(tensor);
        let floats = |tensor: Tensor| self.f32_or_half_argument(tensor);
        let width = |tensor: Tensor| tensor.columns as u32;
        let covering = |rows: usize, columns: usize| Grid::new(rows, columns.div_ceil(THREADS), THREADS);
        // SAFETY: each list follows its kernel's signature, and the values live to the end of their statement.
        unsafe {
            match op {
                Op::Pack(_) => Ok(()),
                Op::MatMul(op) => self.multiply(op),
                Op::AddLora(op) => self.add_lora(op),
                Op::PagedAttention(op) => self.paged_attention(op),
                Op::SelectExperts(op) => self.select_experts(op),
                Op::ExpertMatMul(op) => self.multiply_by_experts(op),
                Op::MoeSum(op) => self.moe_sum(op),
                Op::Embedding(op) => self.embed(op, None),
                Op::EmbeddingOfSampled(op, draws) => self.embed(op, Some(draws)),
                Op::FusedAddRmsNorm(op) => self.rms_norm(op),
                Op::FusedAddLayerNorm(op) => self.layer_norm(op),
                Op::RopeAndCache(op) => self.rope_and_cache(op),
                Op::QkSquares(op) => self.qk_squares(op),
                Op::LatentRopeAndCache(op) => self.latent_rope_and_cache(op),
                Op::BatchedMatMul(op) => self.batched_matmul(op),
                Op::CausalConv(op) => self.causal_conv(op),
                Op::RecurrentScan(op) => self.recurrent_scan(op),
                Op::GatedRmsNorm(op) => self.gated_rms_norm(op),
                Op::SoftCap(op) => self.soft_cap(op),
                Op::CopyBlocks(op) => self.copy_blocks(op),
                Op::Activate(op) => self.activate(op),
                Op::AddBias(op) => self.add_bias(op),
                Op::CopyColumns(CopyColumns { input, rows, first_column, output }) =>
                    launch!(self, c"copy_columns", covering(output.rows, input.columns);
                        floats(input), width(input), rows.map_or(0, at), floats(output), width(output),
                        first_column as u32),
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
}
