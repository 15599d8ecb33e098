//! Where one rank's weights lie in its arena, and which part of the checkpoint fills each.

use std::sync::Arc;

use shardwright_ops::{Bytes, Dtype};

use super::shard::{ExpertPlacement, Shard};
use super::slices::{Axes, Matrix, TensorSlice};
use super::workspace::Cursor;
use crate::config::ModelConfig;
use crate::format::{Format, Formats};
use crate::parameter::{Parameter, Part};
use crate::spec::{LayerSpec, ScoreHead, StackedExperts, TensorNames};
use crate::task::Task;

/// The part of a model that a parameter belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scope {
    Embedding,
    Head,
    Stack(usize),
    Layer { stack: usize, index: usize },
}

/// Some parameters by their keys, with offsets from the start of the first.
type Placed = Vec<((&'static str, Part), Matrix)>;

/// One rank's weights. They start the arena: the embedding, the head, and then each stack.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    model: Arc<ModelConfig>,
    shard: Shard,
    embedding: Placed,
    head: (Bytes, Placed),
    stacks: Vec<StackWeights>,
    bytes: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
struct StackWeights {
    outer: (Bytes, Placed),
    /// For each kind of layer.
    kinds: Vec<Placed>,
    layer_starts: Vec<Bytes>,
}

impl Weights {
    pub(crate) fn new(model: &Arc<ModelConfig>, shard: &Shard) -> Self {
        let place_all = |layer, formats, parameters: &mut dyn Iterator<Item = &Parameter>| {
            let (axes, mut cursor) = (Axes { model, shard, layer, formats }, Cursor(Bytes(0)));
            (Vec::from_iter(parameters.map(|each| (each.key(), axes.place(&mut cursor, each)))), cursor.0)
        };
        let outside = &model.quantized.head;
        let (embedding, mut bytes) = place_all(None, outside, &mut [&model.spec.embedding].into_iter());
        let mut take = |size: Bytes| {
            let start = bytes;
            bytes = bytes + size;
            start
        };
        let (head, size) = place_all(None, outside, &mut head_parameters(model));
        let head = (take(size), head);
        let mut stacks = Vec::new();
        for stack in &model.spec.stacks {
            let (outer, size) = place_all(None, outside, &mut stack.parameters());
            let kinds = stack.layers.kinds.iter().zip(&stack.layers.formats);
            let (kinds, sizes): (Vec<_>, Vec<_>) =
                kinds.map(|(layer, formats)| place_all(Some(layer), formats, &mut layer.parameters())).unzip();
            let outer = (take(size), outer);
            let layer_starts = stack.layers.kind_of.iter().map(|kind| take(sizes[*kind])).collect();
            stacks.push(StackWeights { outer, kinds, layer_starts });
        }
        Self { model: model.clone(), shard: shard.clone(), embedding, head, stacks, bytes }
    }

    pub fn bytes(&self) -> Bytes {
        self.bytes
    }

    /// Every matrix and vector, once.
    pub fn matrices(&self) -> impl Iterator<Item = Matrix> {
        self.parameters().map(|(scope, _, parameter)| self.matrix(scope, parameter))
    }

    /// All that this rank reads from the checkpoint. A fused tensor has a slice for each of its parts.
    pub fn slices(&self) -> impl Iterator<Item = TensorSlice> {
        self.parameters().flat_map(move |(scope, layer, parameter)| {
            let axes = Axes { model: &self.model, shard: &self.shard, layer, formats: self.formats(scope) };
            axes.slices(&self.prefix(scope), parameter, self.matrix(scope, parameter))
        })
    }

    /// Every format that the checkpoint's matrices have. One that is loaded at 16 bits may be stored in any of them.
    pub fn checkpoint_formats(&self) -> Vec<Format> {
        self.model.checkpoint_formats()
    }

    pub fn stacked_experts(&self) -> StackedExperts {
        self.model.spec.names.stacked_experts
    }

    /// What starts the names of all tensors but a head's. A checkpoint without a head may lack it.
    pub fn base_prefix(&self) -> String {
        self.prefix(Scope::Embedding)
    }

    /// The name of the embedding, and then those under which a checkpoint may have the same tensor.
    pub fn embedding_names(&self) -> Vec<String> {
        let spec = &self.model.spec;
        let own = [spec.embedding.name()].into_iter().chain(spec.names.embedding_copies.iter().copied());
        let head = spec.lm_head.iter().filter(|_| self.model.tied_embeddings);
        let head = head.map(|head| self.prefix(Scope::Head) + head.weight.name());
        own.map(|name| self.base_prefix() + name).chain(head).collect()
    }

    /// The head, if its config cannot say whether it is tied. It then is, unless the checkpoint has it.
    pub fn possibly_tied_name(&self) -> Option<String> {
        let head = self.model.spec.lm_head.as_ref().filter(|head| head.is_tied_if_absent)?;
        Some(self.prefix(Scope::Head) + head.weight.name())
    }

    /// The tensor that is all zeros if a checkpoint lacks it.
    pub fn optional_name(&self) -> Option<String> {
        Some(self.prefix(Scope::Head) + self.model.spec.lm_head.as_ref()?.bias.as_ref()?.name())
    }

    /// Whether a checkpoint may hold this tensor although it is not loaded.
    pub fn leaves_out(&self, name: &str) -> bool {
        let is_of_a_head = !name.starts_with(&self.base_prefix()) || name.ends_with("lm_head.weight");
        // Old checkpoints store RoPE's frequencies, which the config determines.
        name.ends_with("rotary_emb.inv_freq")
            || self.model.spec.names.unused.iter().any(|part| name.contains(part))
            || (self.model.task == Task::Embed && is_of_a_head)
            || self.layer_leaves_out(name).unwrap_or(false)
    }

    /// Covers the layers for multi-token prediction, and the keys and values of a layer that reads another's cache.
    fn layer_leaves_out(&self, name: &str) -> Option<bool> {
        let (stack, mtp_layers) = (self.model.spec.last_stack(), self.model.spec.names.mtp_layers as usize);
        let (index, rest) =
            name.strip_prefix(&format!("{}{}.", self.base_prefix(), stack.layers_name))?.split_once('.')?;
        let index: usize = index.parse().ok()?;
        let is_of_kv = ["self_attn.k_", "self_attn.v_"].iter().any(|start| rest.starts_with(start));
        let layer = stack.layers.iter().nth(index);
        Some(layer.map_or(index < stack.layers.count() + mtp_layers, |layer| layer.mixer.shares_kv() && is_of_kv))
    }

    /// `parameter` must be one of `scope`.
    pub(super) fn matrix(&self, scope: Scope, parameter: &Parameter) -> Matrix {
        let (start, placed) = match scope {
            Scope::Embedding => (Bytes(0), &self.embedding),
            Scope::Head => (self.head.0, &self.head.1),
            Scope::Stack(stack) => (self.stacks[stack].outer.0, &self.stacks[stack].outer.1),
            Scope::Layer { stack, index } => {
                let kind = self.model.spec.stacks[stack].layers.kind_of[index];
                (self.stacks[stack].layer_starts[index], &self.stacks[stack].kinds[kind])
            }
        };
        let found = placed.iter().find(|(key, _)| *key == parameter.key());
        let (_, mut matrix) = *found.expect("every parameter has been placed");
        matrix.tensor.offset += start.0;
        matrix
    }

    fn formats(&self, scope: Scope) -> &Formats {
        let Scope::Layer { stack, index } = scope else { return &self.model.quantized.head };
        let layers = &self.model.spec.stacks[stack].layers;
        &layers.formats[layers.kind_of[index]]
    }

    fn prefix(&self, scope: Scope) -> String {
        let (TensorNames { prefix, base, .. }, stacks) = (self.model.spec.names, &self.model.spec.stacks);
        match scope {
            Scope::Embedding => format!("{prefix}{base}"),
            Scope::Head => prefix.to_owned(),
            Scope::Stack(stack) => format!("{prefix}{base}{}", stacks[stack].prefix),
            Scope::Layer { stack, index } => {
                format!("{}{}.{index}.", self.prefix(Scope::Stack(stack)), stacks[stack].layers_name)
            }
        }
    }

    fn parameters(&self) -> impl Iterator<Item = (Scope, Option<&LayerSpec>, &Parameter)> {
        let stacks = self.model.spec.stacks.iter().enumerate().flat_map(|(stack, spec)| {
            let layers = spec.layers.iter().enumerate().flat_map(move |(index, layer)| {
                layer.parameters().map(move |parameter| (Scope::Layer { stack, index }, Some(layer), parameter))
            });
            spec.parameters().map(move |parameter| (Scope::Stack(stack), None, parameter)).chain(layers)
        });
        let head = head_parameters(&self.model).map(|parameter| (Scope::Head, None, parameter));
        [(Scope::Embedding, None, &self.model.spec.embedding)].into_iter().chain(head).chain(stacks)
    }
}

/// Those of the head that the task needs.
fn head_parameters(model: &ModelConfig) -> impl Iterator<Item = &Parameter> {
    let lm_head = model.spec.lm_head.iter().filter(|_| model.task == Task::Generate);
    let lm_head =
        lm_head.flat_map(|head| (!model.tied_embeddings).then_some(&head.weight).into_iter().chain(&head.bias));
    lm_head.chain(model.spec.score_head.iter().filter(|_| model.task == Task::Rerank).flat_map(ScoreHead::parameters))
}

impl ModelConfig {
    /// Those that are served, which leaves out a vision tower.
    pub fn parameters(&self) -> u64 {
        self.unsplit().matrices().map(|matrix| matrix.tensor.count() as u64).sum()
    }

    /// The size of the weight files, which is what a download needs on disk.
    pub fn checkpoint_bytes(&self) -> Bytes {
        let float = Bytes(if self.stored_as_f32 { 4 } else { Dtype::BYTES });
        let stored = |Matrix { tensor, .. }| match tensor.packing.filter(|_| self.is_prequantized()) {
            // Our scales and zero points take about as much as the file's. A little is added for its other lists.
            Some(_) => Bytes((tensor.bytes() + tensor.bytes() / 64) as u64),
            None => float * tensor.count() as u64,
        };
        // The files have the head even if the task does not load it.
        let task = if self.spec.lm_head.is_some() { Task::Generate } else { Task::Rerank };
        let weights = Self { task, ..self.clone() }.unsplit();
        // A layer for multi-token prediction is about as large as the last, and may have an embedding and a head.
        let last = Scope::Layer { stack: self.spec.stacks.len() - 1, index: self.layers.max(1) as usize - 1 };
        let of_mtp = weights.parameters().filter(|(scope, ..)| [Scope::Embedding, Scope::Head, last].contains(scope));
        let mtp_layer: Bytes = of_mtp.map(|(scope, _, parameter)| stored(weights.matrix(scope, parameter))).sum();
        let TensorNames { unused_parameters, mtp_layers, .. } = self.spec.names;
        float * unused_parameters + mtp_layer * mtp_layers + weights.matrices().map(stored).sum()
    }

    fn unsplit(&self) -> Weights {
        Weights::new(&Arc::new(self.with_edits()), &Shard::new(self, 0, 1, ExpertPlacement::Sliced))
    }
}
