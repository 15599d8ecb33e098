//! Pipeline parallelism: which layers each node has, and which of the parameters around them.

use std::ops::Range;

use crate::config::ModelConfig;
use crate::task::Task;

/// A run of a model's layers. A model on one node is a single stage.
///
/// An encoder's layers come before its decoder's. The encoder's output then goes on through the decoder's stages,
/// each of which projects it for its own cross-attention.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stage {
    pub index: usize,
    /// The pipeline-parallel size.
    pub count: usize,
    /// Counted through all stacks.
    pub layers: Range<usize>,
    /// Those before the last stack.
    encoder_layers: usize,
    all_layers: usize,
}

/// What a parameter outside the layers is for, which decides the stages that hold it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Purpose {
    Embedding,
    /// The input of a stack.
    Input(usize),
    /// Every layer of a stack.
    Layers(usize),
    FinalNorm(usize),
    Head,
}

impl Stage {
    pub(crate) fn whole(model: &ModelConfig) -> Self {
        let all_layers = model.spec.stacks.iter().map(|stack| stack.layers.count()).sum();
        let encoder_layers = all_layers - model.spec.layers().count();
        Self { index: 0, count: 1, layers: 0..all_layers, encoder_layers, all_layers }
    }

    pub(super) fn part(&self, index: usize, count: usize, layers: Range<usize>) -> Self {
        Self { index, count, layers, ..*self }
    }

    /// The last stage has the head.
    pub fn is_last(&self) -> bool {
        self.layers.end == self.all_layers
    }

    /// Its own, by their numbers in that stack.
    pub(super) fn layers_of(&self, stack: usize) -> Range<usize> {
        let Range { start, end } = self.span(stack);
        self.layers.start.clamp(start, end) - start..self.layers.end.clamp(start, end) - start
    }

    /// Its own in the last stack: those that may have a KV cache or a recurrent state.
    pub(crate) fn decoder_layers(&self) -> Range<usize> {
        self.layers_of(usize::from(self.encoder_layers > 0))
    }

    /// Whether it embeds the tokens for this stack.
    pub(super) fn starts(&self, stack: usize) -> bool {
        self.layers.contains(&self.span(stack).start)
    }

    pub(super) fn holds(&self, model: &ModelConfig, purpose: Purpose) -> bool {
        let stacks = model.spec.stacks.len();
        match purpose {
            Purpose::Embedding => {
                let is_head = model.tied_embeddings && model.task == Task::Generate && self.is_last();
                is_head || (0..stacks).any(|stack| self.starts(stack))
            }
            Purpose::Input(stack) => self.starts(stack),
            Purpose::Layers(stack) => !self.layers_of(stack).is_empty(),
            Purpose::FinalNorm(stack) if stack + 1 < stacks => !self.decoder_layers().is_empty(),
            Purpose::FinalNorm(_) | Purpose::Head => self.is_last(),
        }
    }

    fn span(&self, stack: usize) -> Range<usize> {
        if stack == 0 && self.encoder_layers > 0 {
            0..self.encoder_layers
        } else {
            self.encoder_layers..self.all_layers
        }
    }
}

impl ModelConfig {
    /// The largest pipeline-parallel size. Every stage needs a layer, and one that reads another's KV cache stays with
    /// that one.
    pub(crate) fn max_stages(&self) -> usize {
        let Stage { encoder_layers, all_layers, .. } = Stage::whole(self);
        let first_source = self.kv_sources().map(|(_, source)| encoder_layers + source).min();
        first_source.map_or(all_layers, |layer| layer + 1)
    }

    /// Each layer that has no keys and values of its own, with the last before it that has, and that attends alike.
    pub(super) fn kv_sources(&self) -> impl Iterator<Item = (usize, usize)> {
        let mut last_of_type = Vec::new();
        self.spec.layers().iter().enumerate().filter_map(move |(index, layer)| {
            let own_type = (layer.mixer.sliding_window(), self.shape_of(&layer.mixer));
            if !layer.mixer.shares_kv() {
                last_of_type.retain(|(other, _)| *other != own_type);
                last_of_type.push((own_type, index));
                return None;
            }
            Some((index, last_of_type.iter().find(|(other, _)| *other == own_type).map_or(0, |(_, source)| *source)))
        })
    }
}
