//! Gives a checkpoint's tensors the names that the plan has for them, as transformers does when it loads them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use shardwright_planner::ModelConfig;
use shardwright_planner::layout::{Weights, our_name};

use crate::stacked_experts;
use crate::stored_tensor::{RemainingTensors, StoredTensor};

/// Further starts of names, each with ours.
const OTHER_SPELLINGS: [(&str, &str); 3] = [
    // EAGLE-3's own name for its layer.
    ("midlayer.", "layers.0."),
    // Transformers 5.27 gives Kimi-K2.5's text layers the name of its vision layers.
    ("model.blocks.", "model.layers."),
    // Early Nemotron-H checkpoints.
    ("model.embedding.", "model.embeddings."),
];

/// Afterwards each expert has tensors of its own, the embedding is there once, and other stages' tensors are gone.
pub fn use_ours(stored: &mut RemainingTensors, weights: &Weights, model: &ModelConfig) -> Result<()> {
    rename(stored, weights)?;
    tie_embeddings(stored, weights, model)?;
    stored.0.retain(|name, _| !weights.is_of_another_stage(name));
    stacked_experts::split(stored, weights.stacked_experts(), model.hidden)
}

/// The files that a pipeline stage needs. `index` has the file of each tensor.
pub fn files_of_stage(index: BTreeMap<String, String>, weights: &Weights) -> BTreeSet<String> {
    let ours = our_names(index.keys(), weights);
    let index = BTreeMap::from_iter(ours.into_iter().zip(index.into_values()));
    // One copy of the embedding will do. It also stands in for a head that is absent.
    let copies = weights.embedding_names();
    let is_absent = |head: &String| !index.keys().any(|name| name.starts_with(head.trim_end_matches("weight")));
    let lacks_head =
        weights.possibly_tied_name().is_some_and(|head| !weights.is_of_another_stage(&head) && is_absent(&head));
    let embedding = copies
        .iter()
        .find_map(|name| index.get(name))
        .filter(|_| lacks_head || !weights.is_of_another_stage(&copies[0]));
    // A tensor that the model has no place for is kept, so that the checkpoint is refused as it is on one node.
    let is_spare =
        |name: &String| copies.contains(name) || weights.is_of_another_stage(name) || weights.leaves_out(name);
    let loaded = BTreeSet::from_iter(weights.slices().map(|slice| slice.name));
    let is_own = |name: &String| loaded.contains(name) || !is_spare(name);
    index.iter().filter(|(name, _)| is_own(name)).map(|(_, file)| file).chain(embedding).cloned().collect()
}

/// Our name for an adapter's module if it is a head's, and if it is not. An adapter of a bare model lacks the base's prefix.
pub fn of_module(theirs: &str, weights: &Weights) -> [String; 2] {
    let (whole_base, name) = (weights.base_prefix(), respelled(theirs));
    let base = our_name(&whole_base);
    let prefix = whole_base.strip_suffix(&base).unwrap_or_default();
    [format!("{prefix}{name}"), format!("{whole_base}{}", name.strip_prefix(&base).unwrap_or(&name))]
}

fn our_names<'a>(theirs: impl Iterator<Item = &'a String>, weights: &Weights) -> Vec<String> {
    let whole_base = weights.base_prefix();
    let base = our_name(&whole_base);
    // Gemma 3's names keep the prefix with which it was published.
    let prefix = whole_base.strip_suffix(&base).unwrap_or_default();
    let names = Vec::from_iter(theirs.map(|name| respelled(name)));
    let missing = if names.iter().any(|name| name.starts_with(&base)) { "" } else { &base };
    names.iter().map(|name| format!("{prefix}{missing}{name}")).collect()
}

fn rename(RemainingTensors(stored): &mut RemainingTensors, weights: &Weights) -> Result<()> {
    for (name, tensor) in our_names(stored.keys(), weights).into_iter().zip(std::mem::take(stored).into_values()) {
        let second = tensor.name.clone();
        if let Some(first) = stored.insert(name, tensor) {
            bail!("tensors {} and {second} are two names for the same weights", first.name);
        }
    }
    Ok(())
}

fn respelled(name: &str) -> String {
    let name = OTHER_SPELLINGS.iter().fold(our_name(name), |name, (theirs, ours)| match name.strip_prefix(theirs) {
        Some(rest) => format!("{ours}{rest}"),
        None => name,
    });
    name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
}

/// Keeps one of the embedding's copies. A checkpoint may have it under any of its names, or under all.
fn tie_embeddings(
    RemainingTensors(stored): &mut RemainingTensors,
    weights: &Weights,
    model: &ModelConfig,
) -> Result<()> {
    let names = weights.embedding_names();
    let copies = Vec::from_iter(names.iter().filter_map(|name| stored.remove(name)));
    let Some((embedding, others)) = copies.split_first() else { return Ok(()) };
    // Untied, an encoder and a decoder may have been trained apart, which would show in their first rows too.
    let start = |tensor: &StoredTensor| {
        tensor.clone().with_shape(&[model.vocab, model.hidden])?.read(0..model.vocab.min(256), 0..model.hidden)
    };
    for other in others {
        let (first, second) = (&embedding.name, &other.name);
        if !model.tied_embeddings {
            ensure!(
                start(embedding)? == start(other)?,
                "tensors {first} and {second} differ, and only a shared embedding is supported"
            );
        } else if start(embedding).ok() != start(other).ok() {
            tracing::warn!("{second} differs from {first}, but is not used, as config.json has `tie_word_embeddings`");
        }
    }
    // A quantised head has other tensors than `weight`.
    let is_absent = |head: &String| !stored.keys().any(|name| name.starts_with(head.trim_end_matches("weight")));
    if let Some(head) = weights.possibly_tied_name().filter(is_absent) {
        stored.insert(head, embedding.clone());
    }
    stored.insert(names[0].clone(), embedding.clone());
    Ok(())
}
