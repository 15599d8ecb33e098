//! Where one rank's LoRA slots lie in its arena, and which part of an adapter fills each.
//!
//! Every linear layer has room in every slot, since an adapter that comes later may change any of them.

use std::ops::Range;

use shardwright_ops::{Bytes, Element, LoraShape, LoraWeights, MAX_LORA_SLICES, PANEL, Tensor};

use super::shard::width;
use super::slices::TensorSlice;
use super::stage::Purpose;
use super::weights::{Scope, Weights};
use super::workspace::Cursor;
use crate::lora::LoraConfig;
use crate::parameter::{Parameter, Part};
use crate::spec::LayerSpec;
use crate::task::Task;

/// Some linear layers by their keys, with offsets from the start of the first.
type Placed = Vec<((&'static str, Part), LoraWeights)>;

/// They follow the weights. A linear layer's slots lie together.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoraSlots {
    /// The layers outside the stacks' own, and then one for each kind of layer.
    placed: Vec<Placed>,
    /// Each scope of the stage, in order, with its start and its index in `placed`.
    scopes: Vec<(Scope, Bytes, usize)>,
    bytes: Bytes,
}

/// One rank's part of a module that an adapter may change.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraSlice {
    /// As the checkpoint has it, without `.weight`.
    pub module: String,
    /// The whole module's outputs and inputs.
    pub shape: [u64; 2],
    /// Its rows of `B`, in order.
    pub rows: Vec<Range<u64>>,
    /// Its columns of `A`.
    pub columns: Range<u64>,
    pub weights: LoraWeights,
    /// Among the slices of `weights`.
    pub index: usize,
}

impl LoraSlots {
    pub(super) fn new(weights: &Weights) -> Self {
        let (Some(config), mut slots) = (weights.model.lora, Self::default()) else { return Self::default() };
        // Layers of one kind are alike, so only the first is laid out.
        let mut kinds: Vec<(Option<&LayerSpec>, Bytes)> = Vec::new();
        for (scope, layer) in scopes(weights) {
            let is_alike = |other: &Option<&LayerSpec>| other.zip(layer).is_some_and(|(a, b)| std::ptr::eq(a, b));
            let kind = kinds.iter().position(|(other, _)| is_alike(other)).unwrap_or_else(|| {
                let mut cursor = Cursor(Bytes(0));
                let place = |each: &Parameter| (each.key(), place(weights, config, &mut cursor, scope, layer, each));
                slots.placed.push(linear_layers(weights, scope, layer).into_iter().map(place).collect());
                kinds.push((layer, cursor.0));
                kinds.len() - 1
            });
            slots.scopes.push((scope, weights.bytes() + slots.bytes, kind));
            slots.bytes = slots.bytes + kinds[kind].1;
        }
        slots
    }

    /// Of all slots together.
    pub fn bytes(&self) -> Bytes {
        self.bytes
    }

    /// The inputs and outputs of its largest slice.
    pub(crate) fn most_features(&self) -> u64 {
        let shapes = self.placed.iter().flatten().map(|(_, weights)| weights.shape);
        shapes.flat_map(|shape| shape.widths.map(|width| (shape.in_features + width) as u64)).fold(0, u64::max)
    }

    /// `parameter` must be a linear layer of `scope`.
    pub(super) fn weights(&self, scope: Scope, parameter: &Parameter) -> LoraWeights {
        let own = self.scopes.binary_search_by_key(&scope, |(scope, ..)| *scope).expect("the stage has the scope");
        let (_, start, kind) = self.scopes[own];
        let found = self.placed[kind].iter().find(|(key, _)| *key == parameter.key());
        let (_, mut weights) = *found.expect("every linear layer has been placed");
        weights.slots.offset = (Bytes(weights.slots.offset) + start).0;
        weights
    }

    pub(super) fn slices<'a>(&'a self, weights: &'a Weights) -> impl Iterator<Item = LoraSlice> {
        let of_scope = move |(scope, layer)| {
            linear_layers(weights, scope, layer).into_iter().flat_map(move |parameter| {
                let (all, own) = (weights.slices_of(scope, layer, parameter), self.weights(scope, parameter));
                let slice = |(index, runs): (usize, &[TensorSlice])| LoraSlice {
                    module: runs[0].name.trim_end_matches(".weight").to_owned(),
                    shape: [runs[0].shape[0], runs[0].shape[1]],
                    rows: runs.iter().map(|run| run.rows.clone()).collect(),
                    columns: runs[0].columns.clone(),
                    weights: own,
                    index,
                };
                Vec::from_iter(by_module(&all).enumerate().map(slice))
            })
        };
        scopes(weights).filter(|_| !self.scopes.is_empty()).flat_map(of_scope)
    }
}

fn place(
    weights: &Weights,
    config: LoraConfig,
    cursor: &mut Cursor,
    scope: Scope,
    layer: Option<&LayerSpec>,
    parameter: &Parameter,
) -> LoraWeights {
    let (all, mut widths) = (weights.slices_of(scope, layer, parameter), [0; MAX_LORA_SLICES]);
    for (index, runs) in by_module(&all).enumerate() {
        widths[index] = runs.iter().map(|run| width(&run.rows) as usize).sum();
    }
    let max_rank = (config.max_lora_rank as usize).next_multiple_of(PANEL);
    let shape = LoraShape { max_rank, in_features: width(&all[0].columns) as usize, widths };
    let (rows, columns, element) =
        (config.max_loras as usize, shape.slot_elements(), Element::Half(weights.model.dtype));
    let offset = cursor.take(Bytes(element.bytes() as u64) * rows as u64 * columns as u64).offset;
    LoraWeights { slots: Tensor { offset, rows, columns, element, packing: None }, shape }
}

/// Adjacent runs of one module share its `A`, so they are one slice.
fn by_module(runs: &[TensorSlice]) -> impl Iterator<Item = &[TensorSlice]> {
    runs.chunk_by(|a, b| a.name == b.name)
}

/// Those of the stage that may have linear layers, in ascending order.
fn scopes(weights: &Weights) -> impl Iterator<Item = (Scope, Option<&LayerSpec>)> {
    let (model, stage) = (&weights.model, &weights.stage);
    let head = stage.holds(model, Purpose::Head).then_some(Scope::Head);
    let inputs = (0..model.spec.stacks.len()).filter(|stack| stage.starts(*stack)).map(Scope::Stack);
    let layers = model.spec.stacks.iter().enumerate().flat_map(move |(stack, spec)| {
        let own = spec.layers.within(stage.layers_of(stack));
        own.map(move |(index, layer)| (Scope::Layer { stack, index }, Some(layer)))
    });
    head.into_iter().chain(inputs).map(|scope| (scope, None)).chain(layers)
}

/// The parameters that go through a `MatMul`. A tied head counts, since an adapter changes it and not the embedding.
fn linear_layers<'a>(weights: &'a Weights, scope: Scope, layer: Option<&'a LayerSpec>) -> Vec<&'a Parameter> {
    let spec = &weights.model.spec;
    match (scope, weights.model.task) {
        (Scope::Head, Task::Generate) => spec.lm_head.iter().map(|head| &head.weight).collect(),
        (Scope::Head, Task::Rerank) => {
            spec.score_head.iter().flat_map(|head| [&head.dense, &head.classifier]).collect()
        }
        (Scope::Stack(stack), _) => spec.stacks[stack].per_layer_embedding.iter().map(|own| &own.projection).collect(),
        _ => layer.map(LayerSpec::linear_layers).unwrap_or_default(),
    }
}
