//! The part of a layer in which tokens see each other.

use std::num::NonZeroU32;

use shardwright_ops::{NewKv, RecurrentHeads};

use super::norm::{RmsNorm, SublayerNorm};
use crate::parameter::Parameter;
use crate::rope::Rope;

#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    Attention(Attention),
    Latent(Latent),
    Recurrent(Recurrent),
    None,
}

impl Mixer {
    pub fn rope(&self) -> Option<&Rope> {
        match self {
            Self::Attention(attention) => attention.rope.as_ref(),
            Self::Latent(latent) => Some(&latent.rope),
            Self::Recurrent(_) | Self::None => None,
        }
    }

    /// What multiplies the products of queries and keys. None if it does not read a KV cache.
    pub fn attention_scale(&self) -> Option<f32> {
        match self {
            Self::Attention(Attention { scale, .. }) | Self::Latent(Latent { scale, .. }) => Some(*scale),
            Self::Recurrent(_) | Self::None => None,
        }
    }

    pub fn sliding_window(&self) -> Option<NonZeroU32> {
        if let Self::Attention(attention) = self { attention.sliding_window } else { None }
    }

    /// Whether it reads the KV cache of an earlier layer.
    pub fn shares_kv(&self) -> bool {
        matches!(self, Self::Attention(Attention { new_kv: NewKv::None, .. }))
    }

    pub(super) fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let all = match self {
            Self::Attention(own) => vec![
                Some(&own.qkv_proj),
                own.qkv_bias.as_ref(),
                own.qk_norm.as_ref().map(|norm| &norm.weight),
                own.sinks.as_ref(),
                Some(&own.o_proj),
                own.o_bias.as_ref(),
            ],
            Self::Latent(own) => {
                let q_a = own.q_a.iter().flat_map(|(projection, norm)| [projection, &norm.weight]);
                let rest =
                    [&own.q_proj, &own.kv_a_proj, &own.kv_a_norm.weight, &own.k_b_proj, &own.v_b_proj, &own.o_proj];
                q_a.chain(rest).map(Some).collect()
            }
            Self::Recurrent(own) => {
                let always = [&own.in_proj, &own.conv, &own.a_log, &own.dt_bias, &own.norm.weight, &own.out_proj];
                always
                    .map(Some)
                    .into_iter()
                    .chain([&own.ba_proj, &own.conv_bias, &own.skip].map(Option::as_ref))
                    .collect()
            }
            Self::None => Vec::new(),
        };
        all.into_iter().flatten()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadShape {
    pub kv_heads: u64,
    pub head_dim: u64,
}

/// Grouped-query self-attention.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// Set if it differs from the model's.
    pub shape: Option<HeadShape>,
    /// Gives the queries, what `new_kv` says, and then the gates if there are any.
    pub qkv_proj: Parameter,
    pub qkv_bias: Option<Parameter>,
    /// A layer with none reads the cache of the last layer of its type that has its own.
    pub new_kv: NewKv,
    /// The norm of each query head, and then that of each key head.
    pub qk_norm: Option<RmsNorm>,
    /// `qk_norm` is over all heads together.
    pub normalizes_across_heads: bool,
    pub normalizes_values: bool,
    pub rope: Option<Rope>,
    /// Multiplies the products of queries and keys.
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// A query sees no token that is so many positions away, or more.
    pub sliding_window: Option<NonZeroU32>,
    pub sinks: Option<Parameter>,
    /// The sigmoid of a gate multiplies each output.
    pub is_gated: bool,
    pub o_proj: Parameter,
    pub o_bias: Option<Parameter>,
}

impl Attention {
    /// With no option, and no RoPE.
    pub fn plain(qkv_proj: Parameter, head_dim: u64, o_proj: Parameter) -> Self {
        Self {
            shape: None,
            qkv_proj,
            qkv_bias: None,
            new_kv: NewKv::KeysAndValues,
            qk_norm: None,
            normalizes_across_heads: false,
            normalizes_values: false,
            rope: None,
            scale: (head_dim as f32).sqrt().recip(),
            soft_cap: None,
            sliding_window: None,
            sinks: None,
            is_gated: false,
            o_proj,
            o_bias: None,
        }
    }
}

/// Multi-head latent attention. The model's one KV head is the latent and then the rotated part of the key.
#[derive(Clone, Debug, PartialEq)]
pub struct Latent {
    pub latent_dim: u64,
    /// The low-rank projection that comes before `q_proj`, and its norm.
    pub q_a: Option<(Parameter, RmsNorm)>,
    pub q_proj: Parameter,
    pub kv_a_proj: Parameter,
    pub kv_a_norm: RmsNorm,
    /// For each head: from the latent to its key, transposed, and to its value.
    pub k_b_proj: Parameter,
    pub v_b_proj: Parameter,
    pub rope: Rope,
    pub is_interleaved: bool,
    pub scale: f32,
    pub o_proj: Parameter,
}

/// Gated delta-net or Mamba-2.
#[derive(Clone, Debug, PartialEq)]
pub struct Recurrent {
    /// Of all ranks together.
    pub heads: RecurrentHeads,
    /// Gives the queries, keys and values, then the gates, and without `ba_proj` each head's `a`.
    pub in_proj: Parameter,
    pub ba_proj: Option<Parameter>,
    pub conv: Parameter,
    pub conv_bias: Option<Parameter>,
    pub a_log: Parameter,
    pub dt_bias: Parameter,
    pub dt_limits: [f32; 2],
    pub skip: Option<Parameter>,
    pub norm: RmsNorm,
    pub out_proj: Parameter,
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

impl CrossAttention {
    pub(super) fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let Self { norm, q_proj, q_bias, kv_proj, kv_bias, o_proj, o_bias } = self;
        norm.parameters().chain([q_proj, kv_proj, o_proj]).chain([q_bias, kv_bias, o_bias].into_iter().flatten())
    }
}
