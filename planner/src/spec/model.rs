//! What lies around a model's layers.

use shardwright_ops::Activation;

use super::draft_head::DraftHead;
use super::layer::{LayerSpec, Layers};
use super::norm::{LayerNorm, Norm, RmsNorm};
use crate::parameter::Parameter;
use crate::pooler::Pooling;
use crate::positions::{Positions, RelativeBias};

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub dimensions: Dimensions,
    pub embedding: Parameter,
    /// Multiplies the embeddings.
    pub embedding_scale: f32,
    /// An encoder, a decoder, or both in that order.
    pub stacks: Vec<Stack>,
    /// The task decides which head is loaded. Embedding needs none.
    pub lm_head: Option<LmHead>,
    pub score_head: Option<ScoreHead>,
    pub names: TensorNames,
}

impl ModelSpec {
    /// The stack that a head follows.
    pub fn last_stack(&self) -> &Stack {
        &self.stacks[self.stacks.len() - 1]
    }

    /// Those of the last stack.
    pub fn layers(&self) -> &Layers {
        &self.last_stack().layers
    }

    /// The distinct layers of every stack.
    pub fn layer_kinds(&self) -> impl Iterator<Item = &LayerSpec> {
        self.stacks.iter().flat_map(|stack| &stack.layers.kinds)
    }

    /// What starts the names of a stack's own tensors, after [`TensorNames::prefix`].
    pub fn stack_module(&self, stack: usize) -> String {
        match &self.stacks[stack] {
            Stack { draft_head: Some(head), .. } => head.module.clone(),
            Stack { prefix, .. } => format!("{}{prefix}", self.names.base),
        }
    }

    /// The same for one of its layers.
    pub fn layer_module(&self, stack: usize, index: usize) -> String {
        match &self.stacks[stack] {
            Stack { draft_head: Some(head), .. } => head.layer_modules[index].clone(),
            Stack { layers_name, .. } => format!("{}{layers_name}.{index}.", self.stack_module(stack)),
        }
    }

    /// Its layers for multi-token prediction, as a model of their own.
    pub fn mtp_head(&self) -> Option<Self> {
        let stack = self.last_stack().mtp.as_deref()?.clone();
        let dimensions = Dimensions { layers: stack.layers.count() as u64, ..self.dimensions };
        Some(Self { dimensions, stacks: vec![stack], ..self.clone() })
    }
}

/// The sizes that layers have, unless they say otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Dimensions {
    pub hidden: u64,
    /// Of the last stack.
    pub layers: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    pub vocab: u64,
    pub max_positions: u64,
    /// The row of position 0 in a table of positions. Models from fairseq leave some out, for padding.
    pub first_position: u64,
    /// Whether the token with the id `first_position - 1` has that row in an encoder's input, and takes up no position.
    pub skips_padding: bool,
    pub token_types: u64,
    /// Of a relative position bias.
    pub buckets: u64,
}

impl Dimensions {
    /// The rows that a table needs for so many positions.
    pub fn position_rows(&self, count: u64) -> std::ops::Range<u64> {
        self.first_position - u64::from(self.skips_padding)..self.first_position + count
    }
}

/// How a checkpoint's tensor names are made from those of the parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TensorNames {
    /// Starts every name.
    pub prefix: &'static str,
    /// Comes next in all names but a head's: transformers' `base_model_prefix`. A model without a head may lack it.
    pub base: &'static str,
    /// Further names of the embedding, after `base`.
    pub embedding_copies: &'static [&'static str],
    /// Parts of the names of tensors that are not loaded, and at most how many parameters those hold.
    pub unused: &'static [&'static str],
    pub unused_parameters: u64,
    /// The layers for multi-token prediction, of which only speculation loads the first. They are numbered after the
    /// last layer, or are among the `unused`.
    pub mtp_layers: u64,
    pub stacked_experts: StackedExperts,
}

/// How a checkpoint lays out `experts.gate_up_proj` and `experts.down_proj`, if it has one tensor for all experts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum StackedExperts {
    /// `[experts, outputs, inputs]`, with the gate's outputs first.
    #[default]
    Plain,
    /// `[experts, inputs, outputs]`, as Qwen3-VL was published.
    Transposed,
    /// Transposed too, and the gate has every other output, as in gpt-oss.
    Interleaved,
}

/// An encoder or a decoder.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stack {
    /// Starts the names of its tensors.
    pub prefix: &'static str,
    /// A layer's names follow this and the layer's number.
    pub layers_name: &'static str,
    pub is_causal: bool,
    pub positions: Option<Positions>,
    /// Embeddings that tell the two texts of a pair apart.
    pub token_types: Option<Parameter>,
    pub embedding_norm: Option<LayerNorm>,
    pub position_bias: Option<RelativeBias>,
    pub per_layer_embedding: Option<PerLayerEmbedding>,
    pub layers: Layers,
    /// Multiplies each sublayer's output, in Granite.
    pub residual_multiplier: Option<f32>,
    pub final_norm: Option<Norm>,
    /// What the checkpoint has for multi-token prediction.
    pub mtp: Option<Box<Stack>>,
    /// Set if this stack is such a head, or EAGLE-3's.
    pub draft_head: Option<DraftHead>,
}

impl Stack {
    /// Of a token's inputs for all layers together.
    pub fn per_layer_width(&self) -> u64 {
        self.per_layer_embedding.as_ref().map_or(0, |own| own.layers * own.width)
    }

    /// Those that make the first layer's input of the tokens' embeddings.
    pub fn input_parameters(&self) -> impl Iterator<Item = &Parameter> {
        let positions = match &self.positions {
            Some(Positions::Learned(table) | Positions::LearnedAfterNorm(table)) => Some(table),
            _ => None,
        };
        let tables = [positions, self.token_types.as_ref()];
        let embedding_norm = self.embedding_norm.iter().flat_map(LayerNorm::parameters);
        let per_layer =
            self.per_layer_embedding.iter().flat_map(|each| [&each.table, &each.projection, &each.norm.weight]);
        let of_head = self.draft_head.iter().flat_map(DraftHead::parameters);
        tables.into_iter().flatten().chain(embedding_norm).chain(per_layer).chain(of_head)
    }
}

/// Gives each layer of Gemma 4's small models an input of its own, `width` wide:
/// `(sqrt(width) × table[token] + norm(projection · embedding / sqrt(hidden))) / sqrt(2)`.
#[derive(Clone, Debug, PartialEq)]
pub struct PerLayerEmbedding {
    pub layers: u64,
    pub width: u64,
    /// `[vocab, layers × width]`
    pub table: Parameter,
    /// `[layers × width, hidden]`
    pub projection: Parameter,
    pub norm: RmsNorm,
}

/// `logits = weight · (input_scale × hidden) + bias`
#[derive(Clone, Debug, PartialEq)]
pub struct LmHead {
    /// Not loaded if it is tied to the embedding.
    pub weight: Parameter,
    /// The config's `tie_word_embeddings` does not count: the head has room of its own, and a checkpoint without it
    /// fills that with the embedding.
    pub is_tied_if_absent: bool,
    pub input_scale: f32,
    /// Zeros, if the checkpoint lacks it.
    pub bias: Option<Parameter>,
    pub soft_cap: Option<f32>,
}

/// `score = classifier(norm(activation(dense(pooled))))`. Every rank has all of it.
#[derive(Clone, Debug, PartialEq)]
pub struct ScoreHead {
    pub pooling: Pooling,
    pub dense: Parameter,
    pub dense_bias: Option<Parameter>,
    pub activation: Activation,
    pub norm: Option<LayerNorm>,
    pub classifier: Parameter,
    pub classifier_bias: Parameter,
}

impl ScoreHead {
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let always = [&self.dense, &self.classifier, &self.classifier_bias];
        always.into_iter().chain(&self.dense_bias).chain(self.norm.iter().flat_map(LayerNorm::parameters))
    }
}
