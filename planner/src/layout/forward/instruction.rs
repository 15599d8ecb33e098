//! What a lowering takes, and what it gives.

use shardwright_ops::{MatMul, Op, Region, SplitKv, Tensor};

use crate::layout::rank::BatchShape;

/// One entry of a lowered pass.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub role: Role,
    pub action: Action,
}

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly all are ops")]
pub enum Action {
    Run(Op),
    AllReduce { values: Tensor, exchange: Region },
    AllGather(Tensor),
}

/// What an instruction is for, by the names that transformers and vLLM give the modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    EmbedTokens,
    InputNorm,
    QkvProj,
    RotaryEmb,
    /// The products of latent attention that have weights for each head.
    Absorb,
    Attention,
    Conv,
    Scan,
    GatedNorm,
    OProj,
    PreFfnNorm,
    Router,
    SelectExperts,
    GateUpProj,
    ActFn,
    DownProj,
    /// The first product of the shared expert, and its second.
    SharedExpert,
    SharedDownProj,
    MoeSum,
    /// Into and out of the space of latent experts, and to the rates of a delta-net.
    OtherProj,
    /// Those for a layer's own input. No all-reduce follows, so all ranks must compute them alike.
    PerLayerProj,
    /// Makes the hidden states that a draft head reads, or its input. All ranks must compute these alike too.
    DraftHead,
    /// What adapters add to the product before it.
    Lora,
    AllReduce,
    FinalNorm,
    LmHead,
    Pooler,
    Sampler,
}

impl Instruction {
    pub fn matmul(&self) -> Option<MatMul> {
        if let Action::Run(Op::MatMul(product)) = self.action { Some(product) } else { None }
    }
}

/// What the lowering needs to know of one step, and of the device that will run it.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub shape: BatchShape,
    /// The work lists for each of [`RankLayout::attention_kinds`], if the device uses any.
    pub split_kv: &'a [SplitKv],
    /// The step may take its tokens from the last step's samples, and leaves its own on every rank.
    pub is_async: bool,
    /// As [`Device::all_reduce_output`](shardwright_ops::Device::all_reduce_output).
    pub all_reduce_output: &'a dyn Fn(Tensor, Region) -> Tensor,
}

impl Pass<'_> {
    /// For ops that will not be run as a whole.
    pub(super) fn of_shape(shape: BatchShape) -> Self {
        Self { shape, split_kv: &[], is_async: false, all_reduce_output: &|values, _| values }
    }
}
