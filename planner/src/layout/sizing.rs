//! Lays out a rank's arena. The workspace is sized by lowering the largest step, so no formula repeats the pass.

use std::sync::Arc;

use shardwright_ops::Bytes;

use super::forward::lower_largest_step;
use super::kv_cache::{KvCacheSpec, Place};
use super::lora::LoraSlots;
use super::rank::{RankLayout, StepLimits};
use super::shard::Shard;
use super::stage::Stage;
use super::weights::Weights;
use super::workspace::{Cursor, Workspace};
use crate::config::ModelConfig;
use crate::spec::{LayerSpec, Mixer};

impl RankLayout {
    /// The states and the KV cache start empty, since their size depends on what all the ranks have left.
    pub(crate) fn new(
        model: &Arc<ModelConfig>,
        limits: StepLimits,
        kv_spec: &Arc<KvCacheSpec>,
        stage: Stage,
        shard: Shard,
    ) -> Self {
        let row_end = |(layer, place): (&LayerSpec, &Option<Place>)| {
            let pages_before = place.map(|place| place.pages_before).or(kv_spec.has_cross.then_some(0))?;
            Some(shard.heads_of(model, &layer.mixer)?.page_elements() * (pages_before + 1))
        };
        let if_recurrent =
            |(index, layer): (usize, &LayerSpec)| matches!(layer.mixer, Mixer::Recurrent(_)).then_some(index);
        let weights = Weights::new(model, &shard, &stage);
        let layout = Self {
            kv_row: model.spec.layers().iter().zip(&kv_spec.places).filter_map(row_end).fold(0, usize::max),
            lora: LoraSlots::new(&weights),
            weights,
            recurrent_layers: model.spec.layers().within(stage.decoder_layers()).filter_map(if_recurrent).collect(),
            stage,
            shard,
            workspace: Workspace::default(),
            model: model.clone(),
            limits,
            kv_spec: kv_spec.clone(),
            workspace_end: Bytes(0),
            state_slots: 0,
            kv_blocks: 0,
        };
        let mut cursor = Cursor(layout.weights.bytes() + layout.lora.bytes());
        let workspace = lower_largest_step(&layout).allocate(&mut cursor);
        Self { workspace, workspace_end: cursor.0, ..layout }
    }
}
