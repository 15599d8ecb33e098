//! A model as data: an embedding, one or two stacks of layers, and its heads.
//!
//! Each file in `models/` reads its `config.json` into a [`ModelSpec`]. `layout/forward/` lowers that to ops.

use std::num::NonZeroU32;

use shardwright_ops::Activation;

use crate::parameter::Parameter;
use crate::pooler::Pooling;
use crate::positions::{Positions, RelativeBias};
use crate::rope::Rope;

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
}

/// The sizes that all layers share.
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
    pub layers: Layers,
    pub final_norm: Option<Norm>,
}

impl Stack {
    /// Those outside its layers.
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let positions = match &self.positions {
            Some(Positions::Learned(table) | Positions::LearnedAfterNorm(table)) => Some(table),
            _ => None,
        };
        let tables = [positions, self.token_types.as_ref(), self.position_bias.as_ref().map(|bias| &bias.weights)];
        let embedding_norm = self.embedding_norm.iter().flat_map(LayerNorm::parameters);
        tables.into_iter().flatten().chain(embedding_norm).chain(self.final_norm.iter().flat_map(Norm::parameters))
    }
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

/// The sublayers in order: the mixer, cross-attention if there is any, and the feed-forward part.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerSpec {
    pub mixer_norm: SublayerNorm,
    pub mixer: Mixer,
    pub cross: Option<CrossAttention>,
    pub ffn_norm: SublayerNorm,
    pub ffn: Ffn,
}

/// Where a sublayer `f` is normalised.
#[derive(Clone, Debug, PartialEq)]
pub enum SublayerNorm {
    /// `x + f(x)`
    None,
    /// `x + f(norm(x))`
    Pre(Norm),
    /// `x + second(f(first(x)))`
    Sandwich(Norm, RmsNorm),
    /// `norm(x + f(x))`
    Post(LayerNorm),
}

impl SublayerNorm {
    /// The norm of the sublayer's input.
    pub fn before(&self) -> Option<&Norm> {
        if let Self::Pre(norm) | Self::Sandwich(norm, _) = self { Some(norm) } else { None }
    }

    fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let after = match self {
            Self::Sandwich(_, norm) => [Some(&norm.weight), None],
            Self::Post(norm) => [Some(&norm.weight), norm.bias.as_ref()],
            Self::None | Self::Pre(_) => [None; 2],
        };
        self.before().into_iter().flat_map(Norm::parameters).chain(after.into_iter().flatten())
    }
}

/// The part of a layer in which tokens see each other.
#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    Attention(Attention),
}

/// The feed-forward part of a layer.
#[derive(Clone, Debug, PartialEq)]
pub enum Ffn {
    Dense(Mlp),
    /// A mixture of experts. Each expert is an `mlp`, whose tensor names have a `*` for its number.
    Moe {
        router: Parameter,
        experts: Experts,
        mlp: Mlp,
    },
}

/// Grouped-query self-attention.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub qkv_proj: Parameter,
    pub qkv_bias: Option<Parameter>,
    /// The norm of each query head, and then that of each key head.
    pub qk_norm: Option<RmsNorm>,
    pub rope: Option<Rope>,
    /// Multiplies the products of queries and keys.
    pub scale: f32,
    /// A query sees no token that is so many positions away, or more.
    pub sliding_window: Option<NonZeroU32>,
    pub o_proj: Parameter,
    pub o_bias: Option<Parameter>,
}

/// A decoder's attention over the encoder's output. Its scale is that of the layer's self-attention.
#[derive(Clone, Debug, PartialEq)]
pub struct CrossAttention {
    pub norm: SublayerNorm,
    pub q_proj: Parameter,
    pub q_bias: Option<Parameter>,
    pub kv_proj: Parameter,
    pub kv_bias: Option<Parameter>,
    pub o_proj: Parameter,
    pub o_bias: Option<Parameter>,
}

/// `down(activation(gate(x)) × up(x))`, or without a gate `down(activation(up(x)))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mlp {
    pub width: u64,
    pub gate_up_proj: Parameter,
    pub activation: Activation,
    pub down_proj: Parameter,
    /// Those of the up and the down projection. Not with a gate.
    pub biases: Option<[Parameter; 2]>,
}

impl Mlp {
    pub fn is_gated(&self) -> bool {
        self.gate_up_proj.0.iter().flat_map(|tensor| tensor.rows).count() == 2
    }
}

/// How a mixture of experts routes its tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Experts {
    pub count: u64,
    /// How many each token goes through: the router's top-k.
    pub chosen: u64,
    /// The routing weights of the chosen are scaled to add up to one.
    pub renormalises: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Norm {
    Rms(RmsNorm),
    Layer(LayerNorm),
}

impl Norm {
    fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let (weight, bias) = match self {
            Self::Rms(norm) => (&norm.weight, None),
            Self::Layer(norm) => (&norm.weight, norm.bias.as_ref()),
        };
        [weight].into_iter().chain(bias)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct LayerNorm {
    pub weight: Parameter,
    pub bias: Option<Parameter>,
    pub epsilon: f32,
}

impl LayerNorm {
    fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        [&self.weight].into_iter().chain(&self.bias)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RmsNorm {
    pub weight: Parameter,
    /// Added to the weights.
    pub offset: f32,
    pub epsilon: f32,
}

/// A stack's layers. Equal ones are stored once, so planning a deep model costs little more than a shallow one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layers {
    /// The distinct layers.
    pub kinds: Vec<LayerSpec>,
    /// For each layer, its index in `kinds`.
    pub kind_of: Vec<usize>,
}

impl Layers {
    pub fn iter(&self) -> impl Iterator<Item = &LayerSpec> {
        self.kind_of.iter().map(|kind| &self.kinds[*kind])
    }

    /// So many that are all alike.
    pub fn repeat(layer: LayerSpec, count: u64) -> Self {
        Self { kinds: vec![layer], kind_of: vec![0; count as usize] }
    }

    pub fn count(&self) -> usize {
        self.kind_of.len()
    }

    /// The number of the first layer of each kind.
    pub fn first_of_each_kind(&self) -> impl Iterator<Item = usize> {
        (0..self.kinds.len()).filter_map(|kind| self.kind_of.iter().position(|each| *each == kind))
    }
}

impl FromIterator<LayerSpec> for Layers {
    fn from_iter<I: IntoIterator<Item = LayerSpec>>(layers: I) -> Self {
        let Self { mut kinds, mut kind_of } = Self::default();
        for layer in layers {
            let known = kinds.iter().position(|kind| *kind == layer);
            kind_of.push(known.unwrap_or(kinds.len()));
            kinds.extend(known.is_none().then_some(layer));
        }
        Self { kinds, kind_of }
    }
}

impl LayerSpec {
    pub fn attention(&self) -> &Attention {
        let Mixer::Attention(attention) = &self.mixer;
        attention
    }

    /// In the order in which they lie in the arena.
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let Attention { qkv_proj, qkv_bias, qk_norm, o_proj, o_bias, .. } = self.attention();
        let attention = [
            Some(qkv_proj),
            qkv_bias.as_ref(),
            qk_norm.as_ref().map(|norm| &norm.weight),
            Some(o_proj),
            o_bias.as_ref(),
        ];
        let cross =
            self.cross.iter().flat_map(|CrossAttention { norm, q_proj, q_bias, kv_proj, kv_bias, o_proj, o_bias }| {
                norm.parameters()
                    .chain([q_proj, kv_proj, o_proj])
                    .chain([q_bias, kv_bias, o_bias].into_iter().flatten())
            });
        let router = if let Ffn::Moe { router, .. } = &self.ffn { Some(router) } else { None };
        let Mlp { gate_up_proj, down_proj, biases, .. } = self.ffn.mlp();
        let ffn = router.into_iter().chain([gate_up_proj, down_proj]).chain(biases.iter().flatten());
        let mixer = self.mixer_norm.parameters().chain(attention.into_iter().flatten());
        mixer.chain(cross).chain(self.ffn_norm.parameters()).chain(ffn)
    }
}

impl Ffn {
    /// The dense MLP, or the shape of each expert.
    pub fn mlp(&self) -> &Mlp {
        let (Self::Dense(mlp) | Self::Moe { mlp, .. }) = self;
        mlp
    }

    pub fn experts(&self) -> Option<Experts> {
        if let Self::Moe { experts, .. } = self { Some(*experts) } else { None }
    }
}
