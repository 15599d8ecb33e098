//! The room that a plan keeps for LoRA adapters.

use serde::{Deserialize, Serialize};

/// The slots and the rank for adapters that are not known when the plan is made.
pub const DEFAULT_MAX_LORAS: u32 = 4;
pub const DEFAULT_MAX_LORA_RANK: u32 = 64;
/// Adapters that are known get a slot each, up to so many.
pub const DEFAULT_MAX_KNOWN_LORAS: u32 = 8;
/// The most slots, and the highest rank, that a plan can have.
pub const MAX_LORAS: u32 = 256;
pub const MAX_LORA_RANK: u32 = 512;

/// vLLM's `--max-loras` and `--max-lora-rank`. Set it as [`ModelConfig::lora`](crate::ModelConfig::lora).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct LoraConfig {
    /// The slots on the device: how many adapters one batch can have. Any more take turns.
    pub max_loras: u32,
    pub max_lora_rank: u32,
}

impl Default for LoraConfig {
    fn default() -> Self {
        Self::new(DEFAULT_MAX_LORAS, DEFAULT_MAX_LORA_RANK)
    }
}

impl LoraConfig {
    pub fn new(max_loras: u32, max_lora_rank: u32) -> Self {
        Self { max_loras, max_lora_rank }
    }

    pub(crate) fn check(self) -> Result<(), String> {
        let limits = [("maxLoras", self.max_loras, MAX_LORAS), ("maxLoraRank", self.max_lora_rank, MAX_LORA_RANK)];
        match limits.into_iter().find(|(_, value, most)| !(1..=*most).contains(value)) {
            Some((field, value, most)) => Err(format!("{field} must be from 1 to {most}, not {value}")),
            None => Ok(()),
        }
    }
}
