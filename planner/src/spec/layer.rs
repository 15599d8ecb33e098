//! A layer, and a stack's list of them.

use std::ops::Range;

use shardwright_ops::Activation;

use super::ffn::Ffn;
use super::mixer::{Attention, CrossAttention, Mixer};
use super::norm::{RmsNorm, SublayerNorm};
use crate::format::Formats;
use crate::parameter::Parameter;

/// The sublayers in order: the mixer, cross-attention, the feed-forward part, and that of the layer's own input.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerSpec {
    pub mixer_norm: SublayerNorm,
    pub mixer: Mixer,
    pub cross: Option<CrossAttention>,
    pub ffn_norm: SublayerNorm,
    pub ffn: Ffn,
    pub per_layer_input: Option<PerLayerInput>,
    /// One number, which multiplies the residual after the layer.
    pub output_scale: Option<Parameter>,
}

impl LayerSpec {
    pub fn new(mixer_norm: SublayerNorm, mixer: Mixer, ffn_norm: SublayerNorm, ffn: Ffn) -> Self {
        Self { mixer_norm, mixer, cross: None, ffn_norm, ffn, per_layer_input: None, output_scale: None }
    }

    pub fn attention(&self) -> Option<&Attention> {
        if let Mixer::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }

    /// In the order in which they lie in the arena.
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let mixer = self.mixer_norm.parameters().chain(self.mixer.parameters());
        let ffn = self.ffn_norm.parameters().chain(self.ffn.parameters());
        let per_layer = self.per_layer_input.iter().flat_map(|each| [&each.gate, &each.projection, &each.norm.weight]);
        let cross = self.cross.iter().flat_map(CrossAttention::parameters);
        mixer.chain(cross).chain(ffn).chain(per_layer).chain(&self.output_scale)
    }

    /// Those that go through a plain matrix product. Routed experts and latent attention's `kv_b_proj` do not.
    pub fn linear_layers(&self) -> Vec<&Parameter> {
        let mut all = match &self.mixer {
            Mixer::Attention(own) => vec![&own.qkv_proj, &own.o_proj],
            Mixer::Latent(own) => {
                own.q_a.iter().map(|(q_a, _)| q_a).chain([&own.q_proj, &own.kv_a_proj, &own.o_proj]).collect()
            }
            Mixer::Recurrent(own) => own.ba_proj.iter().chain([&own.in_proj, &own.out_proj]).collect(),
            Mixer::None => Vec::new(),
        };
        all.extend(self.cross.iter().flat_map(|own| [&own.q_proj, &own.kv_proj, &own.o_proj]));
        all.extend(self.ffn.moe().iter().flat_map(|moe| moe.latent.iter().flatten().chain([&moe.router.weight])));
        all.extend(self.ffn.dense().iter().flat_map(|mlp| [&mlp.gate_up_proj, &mlp.down_proj]));
        all.extend(self.per_layer_input.iter().flat_map(|own| [&own.gate, &own.projection]));
        all
    }
}

/// `x + norm(projection(activation(gate(x)) × the layer's own input))`. Every rank has all of it.
#[derive(Clone, Debug, PartialEq)]
pub struct PerLayerInput {
    pub gate: Parameter,
    pub activation: Activation,
    pub projection: Parameter,
    pub norm: RmsNorm,
}

/// A stack's layers. Equal ones are stored once, so planning a deep model costs little more than a shallow one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layers {
    /// The distinct layers.
    pub kinds: Vec<LayerSpec>,
    /// For each kind, how the checkpoint stores its matrices. Two kinds may differ in nothing else.
    pub formats: Vec<Formats>,
    /// For each layer, its index in `kinds`.
    pub kind_of: Vec<usize>,
}

impl Layers {
    pub fn iter(&self) -> impl Iterator<Item = &LayerSpec> {
        self.kind_of.iter().map(|kind| &self.kinds[*kind])
    }

    /// Those with these numbers.
    pub fn within(&self, numbers: Range<usize>) -> impl Iterator<Item = (usize, &LayerSpec)> {
        numbers.map(|index| (index, &self.kinds[self.kind_of[index]]))
    }

    /// So many that are all alike.
    pub fn repeat(layer: LayerSpec, count: u64) -> Self {
        Self { kinds: vec![layer], formats: vec![Formats::default()], kind_of: vec![0; count as usize] }
    }

    pub fn count(&self) -> usize {
        self.kind_of.len()
    }

    pub fn one_of_each_kind(&self) -> Self {
        Self { kind_of: (0..self.kinds.len()).collect(), ..self.clone() }
    }

    /// Of the layers with these numbers, the first of each kind.
    pub fn first_of_each_kind(&self, numbers: Range<usize>) -> impl Iterator<Item = (usize, &LayerSpec)> {
        let first = move |(kind, layer)| Some((numbers.clone().find(|index| self.kind_of[*index] == kind)?, layer));
        self.kinds.iter().enumerate().filter_map(first)
    }
}

impl FromIterator<LayerSpec> for Layers {
    fn from_iter<I: IntoIterator<Item = LayerSpec>>(layers: I) -> Self {
        layers.into_iter().map(|layer| (layer, Formats::default())).collect()
    }
}

impl FromIterator<(LayerSpec, Formats)> for Layers {
    fn from_iter<I: IntoIterator<Item = (LayerSpec, Formats)>>(layers: I) -> Self {
        let Self { mut kinds, mut formats, mut kind_of } = Self::default();
        for (layer, own_formats) in layers {
            let known = kinds.iter().zip(&formats).position(|kind| kind == (&layer, &own_formats));
            kind_of.push(known.unwrap_or(kinds.len()));
            if known.is_none() {
                kinds.push(layer);
                formats.push(own_formats);
            }
        }
        Self { kinds, formats, kind_of }
    }
}
