//! The list of all ops. Each is described, with its shapes, in the file of its kind.

use crate::activation::{Activate, AddBias, SoftCap};
use crate::attention::PagedAttention;
use crate::copy_columns::CopyColumns;
use crate::embedding::Embedding;
use crate::experts::{ExpertMatMul, MoeSum, SelectExperts};
use crate::kv_cache::{CopyBlocks, QkSquares, RopeAndCache};
use crate::latent::{BatchedMatMul, LatentRopeAndCache};
use crate::logit_range::SummarizeLogits;
use crate::logits::{ApplyPenalties, ApplyTokenBitmask, TopLogits};
use crate::lora::AddLora;
use crate::matmul::MatMul;
use crate::norm::{FusedAddLayerNorm, FusedAddRmsNorm};
use crate::pool::Pool;
use crate::recurrent::{CausalConv, GatedRmsNorm, RecurrentScan};
use crate::sampling::{GatheredSamples, Sample, TopP};
use crate::sum::Sum;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "ops are plain data, and are copied")]
pub enum Op {
    /// Reorders freshly loaded 16-bit weights in place, into the layout in which this device's [`Embedding`] and
    /// [`MatMul`] read them. On a GPU it does nothing.
    Pack(Tensor),
    Embedding(Embedding),
    /// An embedding whose tokens may be [`FUTURE_TOKEN`](crate::FUTURE_TOKEN)s, which are looked up in these samples.
    EmbeddingOfSampled(Embedding, GatheredSamples),
    FusedAddRmsNorm(FusedAddRmsNorm),
    FusedAddLayerNorm(FusedAddLayerNorm),
    MatMul(MatMul),
    AddLora(AddLora),
    RopeAndCache(RopeAndCache),
    PagedAttention(PagedAttention),
    QkSquares(QkSquares),
    LatentRopeAndCache(LatentRopeAndCache),
    BatchedMatMul(BatchedMatMul),
    CausalConv(CausalConv),
    RecurrentScan(RecurrentScan),
    GatedRmsNorm(GatedRmsNorm),
    SoftCap(SoftCap),
    CopyBlocks(CopyBlocks),
    CopyColumns(CopyColumns),
    Activate(Activate),
    AddBias(AddBias),
    Pool(Pool),
    SelectExperts(SelectExperts),
    ExpertMatMul(ExpertMatMul),
    MoeSum(MoeSum),
    Sum(Sum),
    ApplyPenalties(ApplyPenalties),
    ApplyTokenBitmask(ApplyTokenBitmask),
    TopLogits(TopLogits),
    Sample(Sample),
    TopP(TopP),
    SummarizeLogits(SummarizeLogits),
}

impl Validate for Op {
    fn tensors(&self) -> Vec<Tensor> {
        match self {
            Self::Pack(weights) => vec![*weights],
            Self::Embedding(op) => op.tensors(),
            Self::EmbeddingOfSampled(op, sampled) => [op.tensors(), vec![sampled.results]].concat(),
            Self::FusedAddRmsNorm(op) => op.tensors(),
            Self::FusedAddLayerNorm(op) => op.tensors(),
            Self::MatMul(op) => op.tensors(),
            Self::AddLora(op) => op.tensors(),
            Self::RopeAndCache(op) => op.tensors(),
            Self::PagedAttention(op) => op.tensors(),
            Self::QkSquares(op) => op.tensors(),
            Self::LatentRopeAndCache(op) => op.tensors(),
            Self::BatchedMatMul(op) => op.tensors(),
            Self::CausalConv(op) => op.tensors(),
            Self::RecurrentScan(op) => op.tensors(),
            Self::GatedRmsNorm(op) => op.tensors(),
            Self::SoftCap(op) => op.tensors(),
            Self::CopyBlocks(op) => op.tensors(),
            Self::CopyColumns(op) => op.tensors(),
            Self::Activate(op) => op.tensors(),
            Self::AddBias(op) => op.tensors(),
            Self::Pool(op) => op.tensors(),
            Self::SelectExperts(op) => op.tensors(),
            Self::ExpertMatMul(op) => op.tensors(),
            Self::MoeSum(op) => op.tensors(),
            Self::Sum(op) => op.tensors(),
            Self::ApplyPenalties(op) => op.tensors(),
            Self::ApplyTokenBitmask(op) => op.tensors(),
            Self::TopLogits(op) => op.tensors(),
            Self::Sample(op) => op.tensors(),
            Self::TopP(op) => op.tensors(),
            Self::SummarizeLogits(op) => op.tensors(),
        }
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        match self {
            Self::Pack(weights) => weights.element == formats.half(),
            Self::Embedding(op) => op.shapes_agree(formats),
            Self::EmbeddingOfSampled(op, sampled) => op.shapes_agree(formats) && sampled.hold(1),
            Self::FusedAddRmsNorm(op) => op.shapes_agree(formats),
            Self::FusedAddLayerNorm(op) => op.shapes_agree(formats),
            Self::MatMul(op) => op.shapes_agree(formats),
            Self::AddLora(op) => op.shapes_agree(formats),
            Self::RopeAndCache(op) => op.shapes_agree(formats),
            Self::PagedAttention(op) => op.shapes_agree(formats),
            Self::QkSquares(op) => op.shapes_agree(formats),
            Self::LatentRopeAndCache(op) => op.shapes_agree(formats),
            Self::BatchedMatMul(op) => op.shapes_agree(formats),
            Self::CausalConv(op) => op.shapes_agree(formats),
            Self::RecurrentScan(op) => op.shapes_agree(formats),
            Self::GatedRmsNorm(op) => op.shapes_agree(formats),
            Self::SoftCap(op) => op.shapes_agree(formats),
            Self::CopyBlocks(op) => op.shapes_agree(formats),
            Self::CopyColumns(op) => op.shapes_agree(formats),
            Self::Activate(op) => op.shapes_agree(formats),
            Self::AddBias(op) => op.shapes_agree(formats),
            Self::Pool(op) => op.shapes_agree(formats),
            Self::SelectExperts(op) => op.shapes_agree(formats),
            Self::ExpertMatMul(op) => op.shapes_agree(formats),
            Self::MoeSum(op) => op.shapes_agree(formats),
            Self::Sum(op) => op.shapes_agree(formats),
            Self::ApplyPenalties(op) => op.shapes_agree(formats),
            Self::ApplyTokenBitmask(op) => op.shapes_agree(formats),
            Self::TopLogits(op) => op.shapes_agree(formats),
            Self::Sample(op) => op.shapes_agree(formats),
            Self::TopP(op) => op.shapes_agree(formats),
            Self::SummarizeLogits(op) => op.shapes_agree(formats),
        }
    }
}
