//! The forward pass: lowers a model's layers to one rank's list of ops, for every model and device.
//!
//! Tensor parallelism is Megatron's. A sublayer starts with a column-parallel product and ends with a row-parallel
//! one, whose partial outputs an all-reduce sums. The residual add is fused into the next sublayer's norm.
//!
//! The list depends on a step's shape and not on its tokens, so a GPU can record it as a graph and replay it.

mod attention;
mod ffn;
mod heads;
mod instruction;
mod layers;
mod lowering;
mod recurrent;
mod stack;

use shardwright_ops::Element::F32;
use shardwright_ops::{AttentionMask, Element, Heads, Result};

pub use self::instruction::{Action, Instruction, Pass, Role};
use self::lowering::{LayerChoice, Lowering};
use super::rank::{BatchShape, RankLayout};
use super::workspace::Views;

/// From this size, an all-reduce's time goes in moving bytes rather than in waiting, so it sums at 16 bits.
const LEAST_TOKENS_SUMMED_AT_16_BITS: usize = 64;

impl RankLayout {
    /// The ops of one step, in order. Fails if the step is larger than the plan allows.
    pub fn lower(&self, pass: Pass) -> Result<Vec<Instruction>> {
        self.lower_checked(pass, LayerChoice::All)
    }

    /// For a look at the ops of every layer: to time them, or to choose how they run.
    pub fn lower_to_inspect(&self, shape: BatchShape) -> Result<Vec<Instruction>> {
        self.lower(Pass::of_shape(shape))
    }

    /// The same, with only the first layer of each kind. That has every shape of op.
    pub fn lower_each_kind_of_layer(&self, shape: BatchShape) -> Result<Vec<Instruction>> {
        self.lower_checked(Pass::of_shape(shape), LayerChoice::OneOfEachKind)
    }

    /// Each distinct kind of attention in a step of this shape.
    pub fn attention_kinds(&self, shape: BatchShape) -> Vec<(Heads, AttentionMask)> {
        attention::attention_kinds(self, shape)
    }

    fn lower_checked(&self, pass: Pass, layers: LayerChoice) -> Result<Vec<Instruction>> {
        let is_narrow = self.shard.world_size > 1 && pass.shape.tokens >= LEAST_TOKENS_SUMMED_AT_16_BITS;
        let views = self.workspace.views();
        let instructions = self.lower_into(&views, pass, layers, if is_narrow { self.activations() } else { F32 });
        views.check().map(|()| instructions)
    }

    fn lower_into(&self, views: &Views, pass: Pass, layers: LayerChoice, summed_as: Element) -> Vec<Instruction> {
        let mut lowering = Lowering::new(self, views, pass, layers, summed_as);
        let output = lowering.stack();
        match self.pooling() {
            Some(pooling) => lowering.pooler(output, pooling),
            None if pass.shape.is_encoder => lowering.cache_for_cross_attention(output),
            None => lowering.lm_head(output),
        }
        lowering.instructions
    }
}

/// Notes what the largest steps need of each buffer. Layers of one kind need the same, and f32 sums need the most.
pub(super) fn lower_largest_step(layout: &RankLayout) -> Views<'_> {
    let largest = BatchShape::prefill(layout.limits.tokens as usize, layout.limits.sequences as usize);
    let of_encoder = layout.has_cross_attention().then_some(BatchShape { logits: 0, is_encoder: true, ..largest });
    let views = layout.workspace.views();
    for shape in of_encoder.into_iter().chain([largest]) {
        layout.lower_into(&views, Pass::of_shape(shape), LayerChoice::OneOfEachKind, F32);
    }
    views
}
