//! The forward pass: lowers a model's layers to one rank's list of ops, for every model and device.
//!
//! Tensor parallelism is Megatron's. A sublayer starts with a column-parallel product and ends with a row-parallel
//! one, whose partial outputs an all-reduce sums. The residual add is fused into the next sublayer's norm.
//!
//! A pipeline stage's list has only its own layers. Between two stages, the residual stream is all there is of a step.
//!
//! The list depends on a step's shape and not on its tokens, so a GPU can record it as a graph and replay it.

mod attention;
mod draft_head;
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
use self::lowering::{LayerChoice, Lowering, NormOutput, stack_of};
use super::rank::{BatchShape, IntermediateTensors, RankLayout};
use super::workspace::{Buffer, Views};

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

    /// False for a step of the decoder, in a stage that has only the encoder's layers.
    pub fn takes_part_in(&self, shape: BatchShape) -> bool {
        shape.is_encoder || !self.stage.decoder_layers().is_empty()
    }

    /// What must be received before the ops of a step, and sent after them.
    pub fn intermediate_tensors(&self, shape: BatchShape) -> Result<IntermediateTensors> {
        let views = self.workspace.views();
        let tensors = self.intermediate_tensors_in(&views, shape);
        views.check().map(|()| tensors)
    }

    fn intermediate_tensors_in(&self, views: &Views, shape: BatchShape) -> IntermediateTensors {
        let (stack, ranks) = (stack_of(self, shape), self.shard.world_size);
        let per_layer = self.model.spec.stacks[stack].per_layer_width();
        let all = |is_needed: bool| {
            let widths = [(Buffer::Residual, self.model.hidden), (Buffer::PerLayerInputs, per_layer)].into_iter();
            let needed = widths.filter(|(_, width)| *width > 0 && is_needed && self.takes_part_in(shape));
            let rows =
                |(buffer, width)| views.tensor(buffer, ranks, (shape.tokens * width as usize).div_ceil(ranks), F32);
            needed.map(rows).collect()
        };
        IntermediateTensors { received: all(!self.stage.starts(stack)), sent: all(!self.stage.is_last()) }
    }

    fn lower_checked(&self, pass: Pass, layers: LayerChoice) -> Result<Vec<Instruction>> {
        let is_narrow = self.shard.world_size > 1 && pass.shape.tokens >= LEAST_TOKENS_SUMMED_AT_16_BITS;
        let views = self.workspace.views();
        let instructions = self.lower_into(&views, pass, layers, if is_narrow { self.activations() } else { F32 });
        views.check().map(|()| instructions)
    }

    fn lower_into(&self, views: &Views, pass: Pass, layers: LayerChoice, summed_as: Element) -> Vec<Instruction> {
        let mut lowering = Lowering::new(self, views, pass, layers, summed_as);
        if !self.takes_part_in(pass.shape) {
            return Vec::new();
        }
        let output = lowering.stack();
        let has_decoder = self.has_cross_attention() && !self.stage.decoder_layers().is_empty();
        match self.pooling() {
            None if pass.shape.is_encoder && has_decoder => lowering.cache_for_cross_attention(output),
            _ if !self.stage.is_last() => _ = lowering.add_and_norm(Role::InputNorm, output, None, NormOutput::ALL),
            Some(pooling) => lowering.pooler(output, pooling),
            None => {
                let output = lowering.keep_hidden_states(output);
                lowering.lm_head(output);
            }
        }
        lowering.instructions
    }
}

/// Notes what the largest steps need of each buffer. Layers of one kind need the same, and f32 sums need the most.
pub(super) fn lower_largest_step(layout: &RankLayout) -> Views<'_> {
    let plain = BatchShape::prefill(layout.limits.tokens as usize, layout.limits.sequences as usize);
    let largest = BatchShape { has_lora: layout.model.lora.is_some(), ..plain };
    let of_encoder = layout.has_cross_attention().then_some(BatchShape { logits: 0, is_encoder: true, ..largest });
    let views = layout.workspace.views();
    for shape in of_encoder.into_iter().chain([largest]) {
        layout.lower_into(&views, Pass::of_shape(shape), LayerChoice::OneOfEachKind, F32);
        layout.intermediate_tensors_in(&views, shape);
    }
    if let Some(draft) = &layout.draft {
        draft.lower_into(&views, Pass::of_shape(plain), LayerChoice::OneOfEachKind, F32);
    }
    views
}
