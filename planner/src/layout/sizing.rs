//! Lays out a rank's arena. The workspace is sized by lowering the largest step, so no formula repeats the pass.

use std::sync::Arc;

use shardwright_ops::Bytes;

use super::forward::lower_largest_step;
use super::kv_cache::KvCacheSpec;
use super::rank::{RankLayout, StepLimits};
use super::shard::Shard;
use super::weights::Weights;
use super::workspace::{Cursor, Workspace};
use crate::config::ModelConfig;

impl RankLayout {
    /// The KV cache starts empty, since its size depends on what all the ranks have left.
    pub(crate) fn new(model: &Arc<ModelConfig>, limits: StepLimits, kv_spec: &Arc<KvCacheSpec>, shard: Shard) -> Self {
        let layout = Self {
            weights: Weights::new(model, &shard),
            shard,
            workspace: Workspace::default(),
            model: model.clone(),
            limits,
            kv_spec: kv_spec.clone(),
            kv_start: Bytes(0),
            kv_blocks: 0,
        };
        let mut cursor = Cursor(layout.weights.bytes());
        let workspace = lower_largest_step(&layout).allocate(&mut cursor);
        Self { workspace, kv_start: cursor.0, ..layout }
    }
}
