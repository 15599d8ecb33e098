//! The model that is served, as an adapter must fit it: its linear layers, their shapes, and the plan's highest rank.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, bail, ensure};
use shardwright_planner::layout::Weights;
use shardwright_planner::{Dtype, ModelConfig, Plan};

use super::config::PeftConfig;
use crate::names;
use crate::stored_tensor::{RemainingTensors, StoredTensor};

const ANOTHER_BASE: &str = "it is for another base model";
/// A module goes to another node in one message, which has a limit.
const MAX_MODULE_BYTES: u64 = 192 << 20;
/// Copies of one model may have a few more tokens, or pad their vocabulary.
const VOCABULARY_TOLERANCE: u64 = 1024;

pub struct LoraBase {
    /// As the MODEL of `shardwright serve`.
    pub(super) name: String,
    model: ModelConfig,
    max_rank: u32,
    max_module_bytes: u64,
    weights: Weights,
    /// The outputs and inputs of each linear layer, in all stages.
    shapes: HashMap<String, [u64; 2]>,
}

/// One module of an adapter, which fits the base.
pub(super) struct StoredModule {
    /// The base's.
    pub name: String,
    pub scaling: f32,
    /// `A` and `B`.
    pub matrices: [StoredTensor; 2],
}

impl LoraBase {
    /// None if the plan has no room for adapters.
    pub fn new(name: &str, plan: &Plan) -> Option<Self> {
        let slices = plan.ranks().iter().step_by(plan.shards() as usize).flat_map(|rank| rank.lora_slices());
        Some(Self {
            max_rank: plan.lora()?.max_lora_rank,
            name: name.to_owned(),
            model: plan.model().clone(),
            max_module_bytes: if plan.nodes() > 1 { MAX_MODULE_BYTES } else { u64::MAX },
            weights: plan.ranks()[0].weights.clone(),
            shapes: slices.map(|slice| (slice.module, slice.shape)).collect(),
        })
    }

    pub(super) fn dtype(&self) -> Dtype {
        self.model.dtype
    }

    pub(super) fn check_rank(&self, rank: u32) -> Result<()> {
        let most = self.max_rank;
        ensure!(
            rank <= most,
            "its rank is {rank}, and the plan has room for {most}; raise --max-lora-rank (maxLoraRank)"
        );
        Ok(())
    }

    /// Every layer at the highest rank, and PEFT's copy of the head, in f32. It is doubled, for parts that are not served.
    pub(super) fn max_file_bytes(&self) -> u64 {
        let matrices: u64 =
            self.shapes.values().map(|[outputs, inputs]| u64::from(self.max_rank) * (outputs + inputs)).sum();
        2 * 4 * (matrices + self.model.vocab * self.model.hidden)
    }

    /// `other` is the config of the model that an adapter names as its base. Quantising or renaming changes none of this.
    pub(super) fn check_is_like(&self, name: &str, other: &ModelConfig) -> Result<()> {
        let sizes = |model: &ModelConfig| [model.layers, model.hidden, model.heads, model.kv_heads, model.vocab];
        let kinds =
            [("layers", 0), ("hidden units", 0), ("heads", 0), ("KV heads", 0), ("tokens", VOCABULARY_TOLERANCE)];
        for ((what, tolerance), (theirs, ours)) in
            kinds.into_iter().zip(sizes(other).into_iter().zip(sizes(&self.model)))
        {
            ensure!(
                theirs.abs_diff(ours) <= tolerance,
                "{ANOTHER_BASE}: its `base_model_name_or_path` is {name}, which has {theirs} {what}, and the served model has {ours}"
            );
        }
        Ok(())
    }

    /// Pairs an adapter's tensors, and finds the base's module for each pair. `config` has passed [`Self::check_rank`].
    pub(super) fn modules(&self, config: &PeftConfig, tensors: RemainingTensors) -> Result<Vec<StoredModule>> {
        let (mut modules, mut untargeted) = (BTreeMap::new(), None);
        for (theirs, pair) in self.pairs(tensors)? {
            // This comes first, since a config names routed experts by their parameters, and not by this module.
            let Some((name, &[outputs, inputs])) = self.find(&theirs)? else { continue };
            if !config.targets(&theirs)? {
                untargeted = untargeted.or(Some(theirs));
                continue;
            }
            let [Some(a), Some(b)] = pair else { bail!("it has only one of lora_A and lora_B for {theirs}") };
            let (rank, scaling) = config.rank_and_scaling(&theirs)?;
            let (&[rank_of_a, own_inputs], &[own_outputs, rank_of_b]) = (&a.shape[..], &b.shape[..]) else {
                bail!("lora_A and lora_B of {theirs} have shapes {:?} and {:?}, and must be matrices", a.shape, b.shape)
            };
            ensure!(
                [own_outputs, own_inputs] == [outputs, inputs],
                "{ANOTHER_BASE}: its {theirs} has shape [{own_outputs}, {own_inputs}], and the served model's has [{outputs}, {inputs}]"
            );
            ensure!(
                [rank_of_a, rank_of_b] == [u64::from(rank); 2],
                "its config gives {theirs} rank {rank}, and lora_A and lora_B have ranks {rank_of_a} and {rank_of_b}"
            );
            ensure!(
                Dtype::BYTES * rank_of_a * (inputs + outputs) <= self.max_module_bytes,
                "its {theirs} takes over {} MiB, which is the most that can be sent to another node",
                MAX_MODULE_BYTES >> 20
            );
            let module = StoredModule { name: name.clone(), scaling, matrices: [a, b] };
            ensure!(modules.insert(name, module).is_none(), "it has {name} under two names");
        }
        if let Some(module) = untargeted {
            tracing::warn!(
                "as in PEFT, modules that an adapter's config does not target are left out, such as {module}"
            );
        }
        ensure!(!modules.is_empty(), "it has no weights for any layer that is served, so it would change nothing");
        Ok(modules.into_values().collect())
    }

    /// `A` and `B`, by the adapter's name for their module.
    fn pairs(&self, tensors: RemainingTensors) -> Result<BTreeMap<String, [Option<StoredTensor>; 2]>> {
        let mut pairs = BTreeMap::<String, [Option<StoredTensor>; 2]>::new();
        for (key, tensor) in tensors.0 {
            let name = key.strip_prefix("base_model.model.").unwrap_or(&key);
            let side = |(side, end)| Some((side, name.strip_suffix(end)?));
            if let Some((side, module)) = [".lora_A.weight", ".lora_B.weight"].into_iter().enumerate().find_map(side) {
                let first = pairs.entry(module.to_owned()).or_default()[side].replace(tensor);
                ensure!(first.is_none(), "it has {name} under two names");
            } else if let Some(module) = name.strip_suffix(".base_layer.weight").filter(|own| own.ends_with("lm_head"))
            {
                // PEFT saves the frozen head beside its adapter, in case the vocabulary has been resized.
                let ours = self.find(module)?.map(|(_, shape)| shape).filter(|shape| shape[..] != tensor.shape);
                if let Some(ours) = ours {
                    bail!(
                        "{ANOTHER_BASE}: its {module} has shape {:?}, and the served model's has {ours:?}",
                        tensor.shape
                    );
                }
                tracing::info!("an adapter's copy of the base's {module} is not read");
            } else if name.contains("lora_embedding_") || name.ends_with(".base_layer.weight") {
                bail!("it changes an embedding, which is not supported: it has {name}");
            } else {
                bail!("it has {name}, and only the lora_A and lora_B of linear layers are supported");
            }
        }
        Ok(pairs)
    }

    /// None for a part of the checkpoint that is not served, such as a vision tower.
    fn find(&self, theirs: &str) -> Result<Option<(&String, &[u64; 2])>> {
        let [as_it_is, in_base] = names::of_module(theirs, &self.weights);
        // Transformers 5 has one name for the experts and the router of every family.
        let as_published = in_base.replace(".mlp.", ".block_sparse_moe.");
        let found = [&as_it_is, &in_base, &as_published].into_iter().find_map(|name| self.shapes.get_key_value(name));
        if found.is_some() || self.weights.leaves_out(&format!("{in_base}.weight")) {
            return Ok(found);
        }
        let has = |word: &str| theirs.split('.').any(|own| own == word);
        if has("experts") && self.model.experts.is_some() {
            bail!("it changes routed experts, which is not supported: it has {theirs}");
        }
        ensure!(!has("kv_b_proj"), "it changes latent attention's kv_b_proj, which is not supported: it has {theirs}");
        bail!("{ANOTHER_BASE}: the served model has no linear layer {theirs}")
    }
}
