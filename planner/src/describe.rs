//! Puts a plan into words.

use shardwright_ops::{BLOCK_TOKENS, Bytes};

use crate::advice::{self, Alternative, counted};
use crate::gpu::{GpuNode, Hardware};
use crate::layout::{ExpertPlacement, Shard};
use crate::plan::{Plan, RankMemory};
use crate::speculation::SpeculativeConfig;
use crate::task::Task;

/// Room for fewer full-length sequences than this is worth a warning.
const FEW_SEQUENCES: u64 = 4;

impl Plan {
    /// The next larger split of the same GPUs, if a node could have that many.
    pub fn alternatives(&self, hardware: &Hardware) -> Vec<Alternative> {
        match hardware {
            Hardware::Cpu => Vec::new(),
            Hardware::Gpus(node) => advice::next_split(self, node).into_iter().collect(),
        }
    }

    /// The verdict in a few sentences, with whatever the user would not expect.
    pub fn describe(&self, hardware: &Hardware) -> String {
        let (model, shards, context) = (self.model(), self.shards(), self.max_context_tokens());
        let rank = self.tightest_rank();
        let (on_each, nodes_of) = match self.nodes() {
            1 => Default::default(),
            nodes => (format!(" on each of {nodes} nodes"), format!("{nodes} nodes of ")),
        };
        let mut sentences = vec![match hardware {
            Hardware::Cpu => {
                format!("Runs on the CPU as {}{on_each}, in {}.", counted(shards.into(), "shard"), self.host_memory())
            }
            Hardware::Gpus(GpuNode { gpu, .. }) => format!(
                "Fits on {nodes_of}{shards} × {}: {} of {} per GPU {}.",
                gpu.product,
                rank.total(),
                rank.budget,
                breakdown(&rank)
            ),
        }];
        if self.nodes() > 1 {
            let layers = Vec::from_iter(self.stages().map(|ranks| ranks[0].stage.layers.len().to_string()));
            sentences.push(format!("The pipeline's stages have {} layers.", layers.join(" + ")));
        }
        let sequences = counted(self.full_sequences(), "sequence");
        sentences.push(match self.task() {
            Task::Generate => {
                let inputs = if model.is_encoder_decoder() { ", and as much input" } else { "" };
                format!("The KV cache holds {} tokens, or {sequences} of {context}{inputs}.", self.kv_cache_tokens())
            }
            task => format!("Its task is {task}, for inputs of up to {context} tokens, so it keeps no KV cache."),
        });
        if let Some(sliding) = model.sliding.as_ref().filter(|_| self.frees_blocks()) {
            let short = self.blocks_per_group() * BLOCK_TOKENS;
            let window = sliding.window;
            sentences
                .push(format!("In sequences shorter than the {window}-token sliding window, it holds {short} tokens."));
        }
        if self.state_slots() > 0 {
            let (batch, each) = (counted(self.max_batch_sequences(), "sequence"), self.slot_bytes());
            let is_limit = self.max_batch_sequences() < self.limits.wanted_batch_sequences;
            let batch = if is_limit {
                format!("which limits a batch to {batch}")
            } else {
                format!("and a batch has up to {batch}")
            };
            sentences.push(format!("Each sequence keeps {each} of recurrent state, {batch}."));
        }
        if let Some(lora) = self.lora() {
            let (slots, most) = (counted(lora.max_loras.into(), "LoRA adapter"), lora.max_lora_rank);
            let each = self.memory().map(|rank| rank.lora).fold(Bytes(0), Bytes::max);
            sentences.push(format!("A batch can have {slots} of rank {most} or less, in {each} per shard."));
        }
        match self.speculation() {
            Some(SpeculativeConfig { method, num_speculative_tokens: most }) => {
                let most = u64::from(most).min(self.max_batch_rows() - 1);
                sentences.push(format!("It speculates by {method}, up to {} ahead.", counted(most, "token")));
            }
            None if self.limits.wants_speculation => {
                sentences.push("It does not speculate, since pipeline stages cannot.".to_owned());
            }
            None => {}
        }
        if self.placement() == ExpertPlacement::Whole {
            sentences.push("Each rank holds whole experts (expert parallelism).".to_owned());
        }
        if !Shard::is_even(model, shards) {
            sentences.push("The heads are split unevenly.".to_owned());
        }
        if context < model.default_positions() && self.limits.context_is_open {
            let why = if self.limits.on_gpu { "the longest that fits" } else { "the default on the CPU" };
            sentences.push(format!(
                "The context is shortened from {} to {context} tokens, {why}.",
                model.default_positions()
            ));
        }
        if self.limits.batch_tokens > self.limits.least_batch_tokens {
            sentences.push(format!("A step takes up to {} tokens, to keep the experts busy.", self.max_batch_tokens()));
        }
        if let Some(short) = model.rope.short_context().filter(|short| context > *short) {
            sentences.push(format!("LongRoPE's long factors apply to all sequences, as the context is over {short}."));
        }
        if let Some(quantization) = model.quantization {
            sentences.push(format!("The weights are quantised to {quantization} while they load."));
        } else if model.stored_as_f32 {
            sentences.push(format!("The checkpoint is f32, and is planned and loaded as {}.", model.dtype.name()));
        }
        if self.task() == Task::Generate && self.full_sequences() < FEW_SEQUENCES {
            let next = self.alternatives(hardware).first().map(|next| format!("; the next split is {next}"));
            sentences.push(format!("That is room for few full-length sequences{}.", next.unwrap_or_default()));
        }
        sentences.join(" ")
    }
}

pub fn breakdown(rank: &RankMemory) -> String {
    let [weights, kv_cache, states, workspace, reserve] = [
        rank.weights - rank.lora - rank.draft_weights,
        rank.kv_cache - rank.recurrent_state - rank.draft_kv_cache,
        rank.recurrent_state,
        rank.workspace,
        rank.reserve,
    ]
    .map(Bytes::as_gib);
    // An embedder may have only some tens of MiB.
    let digits = if weights < 0.1 { 2 } else { 1 };
    let states = if states > 0.0 { format!(", recurrent state {states:.1}") } else { String::new() };
    let lora = if rank.lora.0 > 0 { format!(", LoRA slots {:.2}", rank.lora.as_gib()) } else { String::new() };
    let draft = match [rank.draft_weights, rank.draft_kv_cache].map(Bytes::as_gib) {
        [0.0, _] => String::new(),
        [weights, kv_cache] => format!(", draft weights {weights:.2}, draft KV cache {kv_cache:.2}"),
    };
    format!(
        "(weights {weights:.digits$}{lora}, KV cache {kv_cache:.1}{states}{draft}, workspace {workspace:.1}, reserve {reserve:.1})"
    )
}
