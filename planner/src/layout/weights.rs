//! Where one rank's weights lie in its arena, and which part of the checkpoint fills each.

use std::sync::Arc;

use shardwright_ops::{Bytes, Dtype};

use super::shard::{ExpertPlacement, Shard};
use super::slices::{Axes, Matrix, TensorSlice};
use super::stage::{Purpose, Stage};
use super::workspace::Cursor;
use crate::config::ModelConfig;
use crate::format::{Format, Formats};
use crate::parameter::{Parameter, Part};
use crate::spec::{DraftHead, LayerSpec, Norm, ScoreHead, StackedExperts, TensorNames};
use crate::task::Task;

/// The part of a model that a parameter belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    Embedding,
    Head,
    Stack(usize),
    Layer { stack: usize, index: usize },
}

/// Some parameters by their keys, with offsets from the start of the first.
type Placed = Vec<((&'static str, Part), Matrix)>;

/// One rank's weights: the embedding, the head, and then each stack.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    pub(super) model: Arc<ModelConfig>,
    shard: Shard,
    pub(super) stage: Stage,
    embedding: (Bytes, Placed),
    head: (Bytes, Placed),
    stacks: Vec<StackWeights>,
    bytes: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
struct StackWeights {
    outer: (Bytes, Placed),
    /// For each kind of layer.
    kinds: Vec<Placed>,
    kind_bytes: Vec<Bytes>,
    /// Of the stage's own layers.
    layer_starts: Vec<Bytes>,
}

impl Weights {
    /// At the start of the arena.
    pub(crate) fn new(model: &Arc<ModelConfig>, shard: &Shard, stage: &Stage) -> Self {
        Self::at(Bytes(0), model, shard, stage)
    }

    pub(super) fn at(first: Bytes, model: &Arc<ModelConfig>, shard: &Shard, stage: &Stage) -> Self {
        let place_all = |layer, formats, parameters: &mut dyn Iterator<Item = &Parameter>| {
            let (axes, mut cursor) = (Axes { model, shard, layer, formats }, Cursor(Bytes(0)));
            (Vec::from_iter(parameters.map(|each| (each.key(), axes.place(&mut cursor, each)))), cursor.0)
        };
        let place_outside = |own: Scope| {
            let held = held_outside_layers(model, stage).filter(|(scope, ..)| *scope == own);
            place_all(None, &model.quantized.head, &mut held.map(|(_, _, parameter)| parameter))
        };
        let (embedding, mut bytes) = place_outside(Scope::Embedding);
        let embedding = (first, embedding);
        let mut take = |size: Bytes| {
            let start = first + bytes;
            bytes = bytes + size;
            start
        };
        let (head, size) = place_outside(Scope::Head);
        let head = (take(size), head);
        let mut stacks = Vec::new();
        for (number, stack) in model.spec.stacks.iter().enumerate() {
            let (outer, size) = place_outside(Scope::Stack(number));
            let kinds = stack.layers.kinds.iter().zip(&stack.layers.formats);
            let (kinds, kind_bytes): (Vec<_>, Vec<_>) =
                kinds.map(|(layer, formats)| place_all(Some(layer), formats, &mut layer.parameters())).unzip();
            let (outer, own) = ((take(size), outer), &stack.layers.kind_of[stage.layers_of(number)]);
            let layer_starts = own.iter().map(|kind| take(kind_bytes[*kind])).collect();
            stacks.push(StackWeights { outer, kinds, kind_bytes, layer_starts });
        }
        Self { model: model.clone(), shard: shard.clone(), stage: stage.clone(), embedding, head, stacks, bytes }
    }

    /// Of each layer of the model, stack after stack.
    pub(super) fn layer_bytes(&self) -> impl Iterator<Item = Bytes> {
        let stacks = self.model.spec.stacks.iter().zip(&self.stacks);
        stacks.flat_map(|(spec, stack)| spec.layers.kind_of.iter().map(|kind| stack.kind_bytes[*kind]))
    }

    /// Of each parameter that it holds outside the layers.
    pub(super) fn bytes_by_purpose(&self) -> impl Iterator<Item = (Purpose, Bytes)> {
        let held = held_outside_layers(&self.model, &self.stage);
        held.map(|(scope, purpose, parameter)| (purpose, Bytes(self.matrix(scope, parameter).region().bytes)))
    }

    pub fn model(&self) -> &ModelConfig {
        &self.model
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

    /// The rectangles of any parameter, whether or not it is loaded. Their offsets start at zero.
    pub(super) fn slices_of(&self, scope: Scope, layer: Option<&LayerSpec>, parameter: &Parameter) -> Vec<TensorSlice> {
        let axes = Axes { model: &self.model, shard: &self.shard, layer, formats: self.formats(scope) };
        axes.slices(&self.prefix(scope), parameter, axes.place(&mut Cursor(Bytes(0)), parameter))
    }

    /// Every format that the checkpoint's matrices have. One that is loaded at 16 bits may be stored in any of them.
    pub fn checkpoint_formats(&self) -> Vec<Format> {
        self.model.checkpoint_formats()
    }

    pub fn stacked_experts(&self) -> StackedExperts {
        self.model.spec.names.stacked_experts
    }

    /// `parameter` must be one of `scope`.
    pub(super) fn matrix(&self, scope: Scope, parameter: &Parameter) -> Matrix {
        let (start, placed) = match scope {
            Scope::Embedding => (self.embedding.0, &self.embedding.1),
            Scope::Head => (self.head.0, &self.head.1),
            Scope::Stack(stack) => (self.stacks[stack].outer.0, &self.stacks[stack].outer.1),
            Scope::Layer { stack, index } => {
                let kind = self.model.spec.stacks[stack].layers.kind_of[index];
                let start = self.stacks[stack].layer_starts[index - self.stage.layers_of(stack).start];
                (start, &self.stacks[stack].kinds[kind])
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

    pub(super) fn prefix(&self, scope: Scope) -> String {
        let (TensorNames { prefix, base, .. }, spec) = (self.model.spec.names, &self.model.spec);
        match scope {
            Scope::Embedding => format!("{prefix}{base}"),
            Scope::Head => prefix.to_owned(),
            Scope::Stack(stack) => format!("{prefix}{}", spec.stack_module(stack)),
            Scope::Layer { stack, index } => format!("{prefix}{}", spec.layer_module(stack, index)),
        }
    }

    /// In the order in which they lie.
    fn parameters(&self) -> impl Iterator<Item = (Scope, Option<&LayerSpec>, &Parameter)> {
        let outside = move |own: Scope| {
            let held = held_outside_layers(&self.model, &self.stage).filter(move |(scope, ..)| *scope == own);
            held.map(|(scope, _, parameter)| (scope, None, parameter))
        };
        let stacks = self.model.spec.stacks.iter().enumerate().flat_map(move |(stack, spec)| {
            let layers = spec.layers.within(self.stage.layers_of(stack)).flat_map(move |(index, layer)| {
                layer.parameters().map(move |parameter| (Scope::Layer { stack, index }, Some(layer), parameter))
            });
            outside(Scope::Stack(stack)).chain(layers)
        });
        outside(Scope::Embedding).chain(outside(Scope::Head)).chain(stacks)
    }
}

/// All the parameters that are not a layer's.
pub(super) fn outside_layers(model: &ModelConfig) -> impl Iterator<Item = (Scope, Purpose, &Parameter)> {
    let stacks = model.spec.stacks.iter().enumerate().flat_map(|(number, stack)| {
        let input = stack.input_parameters().map(move |each| (Purpose::Input(number), each));
        let bias = stack.position_bias.iter().map(move |bias| (Purpose::Layers(number), &bias.weights));
        let norm =
            stack.final_norm.iter().flat_map(Norm::parameters).map(move |each| (Purpose::FinalNorm(number), each));
        input.chain(bias).chain(norm).map(move |(purpose, each)| (Scope::Stack(number), purpose, each))
    });
    let head = head_parameters(model).map(|each| (Scope::Head, Purpose::Head, each));
    let embedding = (Scope::Embedding, Purpose::Embedding, &model.spec.embedding);
    model.draft_head().is_none_or(DraftHead::has_embedding).then_some(embedding).into_iter().chain(head).chain(stacks)
}

fn held_outside_layers<'a>(
    model: &'a ModelConfig,
    stage: &Stage,
) -> impl Iterator<Item = (Scope, Purpose, &'a Parameter)> {
    outside_layers(model).filter(move |(_, purpose, _)| stage.holds(model, *purpose))
}

/// Those of the head that the task needs.
fn head_parameters(model: &ModelConfig) -> impl Iterator<Item = &Parameter> {
    let has_lm_head = model.task == Task::Generate && model.draft_head().is_none_or(DraftHead::has_lm_head);
    let lm_head = model.spec.lm_head.iter().filter(move |_| has_lm_head);
    let lm_head =
        lm_head.flat_map(|head| (!model.tied_embeddings).then_some(&head.weight).into_iter().chain(&head.bias));
    lm_head.chain(model.spec.score_head.iter().filter(|_| model.task == Task::Rerank).flat_map(ScoreHead::parameters))
}

impl ModelConfig {
    /// Those that are served, which leaves out a vision tower.
    pub fn parameters(&self) -> u64 {
        self.unsplit().matrices().map(|matrix| matrix.tensor.count() as u64).sum()
    }

    /// The size of the weight files, which is what a download needs on disk. A draft model's are counted too.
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
        let own = float * unused_parameters + mtp_layer * mtp_layers + weights.matrices().map(stored).sum();
        own + self.draft_checkpoint_bytes()
    }

    /// The part of [`Self::checkpoint_bytes`] that is in the files of a draft model.
    pub fn draft_checkpoint_bytes(&self) -> Bytes {
        let draft = self.draft.as_ref().filter(|_| self.speculation.is_some_and(|it| it.method.has_draft_model()));
        // An EAGLE-3 head may come with a copy of the embedding.
        let copies = draft.and_then(|draft| draft.draft_head()).map_or(0, |_| self.vocab * self.hidden);
        draft.map_or(Bytes(0), |draft| draft.checkpoint_bytes() + Bytes(4) * copies)
    }

    pub(crate) fn unsplit(&self) -> Weights {
        let model = Arc::new(self.with_edits());
        Weights::new(&model, &Shard::new(self, 0, 1, ExpertPlacement::Sliced), &Stage::whole(&model))
    }
}
