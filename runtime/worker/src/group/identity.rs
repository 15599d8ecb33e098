//! What the members of a group must agree on.

use std::fmt::Display;

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use shardwright_planner::{PLAN_VERSION, Plan, Request};

/// Goes up whenever a message or a command changes.
const PROTOCOL_VERSION: u32 = 3;

/// Names with their values, as text, so that any two versions can compare theirs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity(Vec<(String, String)>);

impl Identity {
    /// What follows from a GPU's size is left out: all members take the leader's plan, and refit it together.
    pub fn new(
        commit: Option<&str>,
        config: &str,
        request: &Request,
        plan: &Plan,
        enforce_eager: bool,
        random_weights: bool,
    ) -> Self {
        let Request {
            memory_fraction, max_context_tokens, min_concurrent_sequences, quantization, kv_cache_dtype, ..
        } = *request;
        let config = String::from_iter(
            digest(&SHA256, config.as_bytes()).as_ref()[..8].iter().map(|byte| format!("{byte:02x}")),
        );
        let entries = [
            (
                "version",
                format!("{} (plan version {PLAN_VERSION}, protocol {PROTOCOL_VERSION})", env!("CARGO_PKG_VERSION")),
            ),
            ("commit", commit.unwrap_or("none").to_owned()),
            ("model to plan (the hash of config.json)", config),
            ("plan (--task)", plan.task().to_string()),
            ("plan (--nnodes)", plan.nodes().to_string()),
            ("plan (--device)", if plan.is_on_gpus() { "cuda" } else { "cpu" }.to_owned()),
            ("plan (--shards)", plan.shards().to_string()),
            ("plan (--dtype)", plan.model().dtype.name().to_owned()),
            ("plan (--quantization)", or_unset(quantization)),
            ("plan (--kv-cache-dtype)", kv_cache_dtype.to_string()),
            ("plan (--memory-fraction)", or_unset(memory_fraction)),
            ("plan (--max-context)", or_unset(max_context_tokens)),
            ("plan (--min-concurrent-sequences)", or_unset(min_concurrent_sequences)),
            ("plan (--max-batch-tokens)", or_unset(request.max_batch_tokens)),
            ("plan (--max-batch-sequences)", or_unset(request.max_batch_sequences)),
            ("plan (--max-loras)", or_unset(plan.lora().map(|lora| lora.max_loras))),
            ("plan (--max-lora-rank)", or_unset(plan.lora().map(|lora| lora.max_lora_rank))),
            // A graph pads its batch, and so the activations that pass between stages.
            ("plan (--enforce-eager)", enforce_eager.to_string()),
            ("plan (--random-weights)", random_weights.to_string()),
        ];
        Self(entries.map(|(name, value)| (name.to_owned(), value)).into())
    }

    /// The first thing in which `member` differs from this, which is the leader's.
    pub(super) fn difference(&self, member: &Self) -> Option<String> {
        self.0.iter().find_map(|(name, ours)| {
            let theirs = member.0.iter().find(|(other, _)| other == name).map_or("unset", |(_, value)| value);
            (theirs != ours).then(|| format!("it has another {name}: {theirs:?}, where the leader has {ours:?}"))
        })
    }
}

fn or_unset(value: Option<impl Display>) -> String {
    value.map_or_else(|| "unset".to_owned(), |value| value.to_string())
}
