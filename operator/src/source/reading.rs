//! What a checkpoint is read for, which decides the files and the fields that count.

use clap::Args;
use serde::Serialize;
use shardwright_planner::{ConfigError, ModelConfig};

/// The default is for a model that does not speculate, and whose task is left to its checkpoint.
#[derive(Args, Clone, Copy, Default, Serialize)]
pub struct Reading {
    /// Leave sentence-transformers' files unread
    #[arg(long)]
    pub no_pooler: bool,
    /// Keep the fields that size the layer for multi-token prediction
    #[arg(long)]
    pub mtp: bool,
    /// It is a draft model, or an EAGLE-3 head
    #[arg(long)]
    pub draft: bool,
}

impl Reading {
    pub const DRAFT: Self = Self { no_pooler: true, mtp: false, draft: true };

    /// For the inspection Job.
    pub fn flags(self) -> impl Iterator<Item = String> {
        let flags = [("--no-pooler", self.no_pooler), ("--mtp", self.mtp), ("--draft", self.draft)];
        flags.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag.to_owned())
    }

    /// The one of the spec that names the source.
    pub const fn field(self) -> &'static str {
        if self.draft { "speculation.model" } else { "model" }
    }

    pub(super) fn prune(self, json: &str) -> Result<String, ConfigError> {
        match self {
            Self { draft: true, .. } => ModelConfig::prune_draft_json(json),
            Self { mtp: true, .. } => ModelConfig::prune_json_with_mtp(json),
            _ => ModelConfig::prune_json(json),
        }
    }
}
