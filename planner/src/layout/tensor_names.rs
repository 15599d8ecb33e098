//! What a checkpoint's tensors are to one rank, by their names.

use super::stage::Purpose;
use super::weights::{Scope, Weights, outside_layers};
use crate::task::Task;

impl Weights {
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

    /// Of an EAGLE-3 head that scores only some tokens: the tensor that says which, and their number.
    pub fn draft_vocabulary(&self) -> Option<(&'static str, u64)> {
        Some(("d2t", self.model.scored_vocab())).filter(|(_, scored)| *scored < self.model.vocab)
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
        let (index, rest) = in_layer(name, &format!("{}{}.", self.base_prefix(), stack.layers_name))?;
        let is_of_kv = ["self_attn.k_", "self_attn.v_"].iter().any(|start| rest.starts_with(start));
        let layer = stack.layers.iter().nth(index);
        Some(layer.map_or(index < stack.layers.count() + mtp_layers, |layer| layer.mixer.shares_kv() && is_of_kv))
    }

    /// Whether the model has this tensor, and only other pipeline stages load it.
    pub fn is_of_another_stage(&self, name: &str) -> bool {
        if self.embedding_names().iter().any(|each| each == name) {
            return !self.stage.holds(&self.model, Purpose::Embedding);
        }
        // These come first, since T5 keeps the position bias of all layers under the name of the first.
        let mut outside = outside_layers(&self.model).filter(|(scope, _, parameter)| {
            // A quantised module has other tensors than `weight`.
            name.strip_prefix(&self.prefix(*scope))
                .is_some_and(|rest| rest.starts_with(parameter.name().trim_end_matches("weight")))
        });
        if let Some((_, purpose, _)) = outside.next() {
            return !self.stage.holds(&self.model, purpose);
        }
        self.model.spec.stacks.iter().enumerate().any(|(number, stack)| {
            let layers = format!("{}{}.", self.prefix(Scope::Stack(number)), stack.layers_name);
            let is_of_others = |index| index < stack.layers.count() && !self.stage.layers_of(number).contains(&index);
            in_layer(name, &layers).is_some_and(|(index, _)| is_of_others(index))
        })
    }
}

/// The layer's number, and the rest of the name.
fn in_layer<'a>(name: &'a str, layers: &str) -> Option<(usize, &'a str)> {
    let (index, rest) = name.strip_prefix(layers)?.split_once('.')?;
    Some((index.parse().ok()?, rest))
}
