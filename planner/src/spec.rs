//! A model as data: an embedding, a list of layers and a head.
//!
//! Each file in `models/` reads its `config.json` into a [`ModelSpec`]. `layout/forward.rs` lowers that to ops.

use std::num::NonZeroU32;

use shardwright_ops::Activation;

use crate::parameter::Parameter;
use crate::rope::Rope;

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub dimensions: Dimensions,
    pub embedding: Parameter,
    /// Multiplies the embeddings.
    pub embedding_scale: f32,
    pub layers: Layers,
    pub final_norm: RmsNorm,
    /// Not loaded if the config ties it to the embedding.
    pub lm_head: Parameter,
    pub names: TensorNames,
}

/// The sizes that all layers share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dimensions {
    pub hidden: u64,
    pub layers: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    pub vocab: u64,
    pub max_positions: u64,
}

/// How a checkpoint's tensor names are made from those of the parameters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TensorNames {
    /// Starts every name.
    pub prefix: &'static str,
    /// A layer's names follow this and the layer's number.
    pub layers: &'static str,
    /// The starts of the names of tensors that are not loaded, and at most how many parameters those hold.
    pub unused: &'static [&'static str],
    pub unused_parameters: u64,
}

/// `x += post_mixer_norm(mixer(input_norm(x)))`, and then `x += post_ffn_norm(ffn(pre_ffn_norm(x)))`.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerSpec {
    pub input_norm: RmsNorm,
    pub mixer: Mixer,
    pub post_mixer_norm: Option<RmsNorm>,
    pub pre_ffn_norm: RmsNorm,
    pub ffn: Ffn,
    pub post_ffn_norm: Option<RmsNorm>,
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

/// Causal grouped-query attention.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub qkv_proj: Parameter,
    pub qkv_bias: Option<Parameter>,
    /// The norm of each query head, and then that of each key head.
    pub qk_norm: Option<RmsNorm>,
    pub rope: Rope,
    /// Multiplies the products of queries and keys.
    pub scale: f32,
    /// How many tokens a query sees, itself included, if not all.
    pub sliding_window: Option<NonZeroU32>,
    pub o_proj: Parameter,
}

/// `down(activation(gate(x)) × up(x))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mlp {
    pub width: u64,
    pub gate_up_proj: Parameter,
    pub activation: Activation,
    pub down_proj: Parameter,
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
pub struct RmsNorm {
    pub weight: Parameter,
    /// Added to the weights.
    pub offset: f32,
    pub epsilon: f32,
}

/// A model's layers. Equal ones are stored once, so planning a deep model costs little more than a shallow one.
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
        fn weight(norm: &Option<RmsNorm>) -> Option<&Parameter> {
            norm.as_ref().map(|norm| &norm.weight)
        }
        let Attention { qkv_proj, qkv_bias, qk_norm, o_proj, .. } = self.attention();
        let router = if let Ffn::Moe { router, .. } = &self.ffn { Some(router) } else { None };
        let Mlp { gate_up_proj, down_proj, .. } = self.ffn.mlp();
        let mixer = [Some(&self.input_norm.weight), Some(qkv_proj), qkv_bias.as_ref(), weight(qk_norm), Some(o_proj)];
        let ffn = [Some(&self.pre_ffn_norm.weight), router, Some(gate_up_proj), Some(down_proj)];
        mixer
            .into_iter()
            .chain([weight(&self.post_mixer_norm)])
            .chain(ffn)
            .chain([weight(&self.post_ffn_norm)])
            .flatten()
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
