//! Lays out a rank's arena. The workspace is sized by lowering the largest step, so no formula repeats the pass.

use std::sync::Arc;

use shardwright_ops::Bytes;

use super::forward::lower_largest_step;
use super::kv_cache::{KvCacheSpec, Place};
use super::lora::LoraSlots;
use super::rank::{RankLayout, StepLimits};
use super::shard::{ExpertPlacement, Shard};
use super::stage::Stage;
use super::weights::Weights;
use super::workspace::{Cursor, Workspace};
use crate::config::ModelConfig;
use crate::spec::{LayerSpec, Mixer};

/// A recurrent draft model follows at most so many sequences. With more, speculation seldom pays.
const RECURRENT_DRAFTS: u64 = 8;

impl RankLayout {
    /// The states and the KV cache start empty, since their size depends on what all the ranks have left.
    pub(crate) fn new(
        model: &Arc<ModelConfig>,
        limits: StepLimits,
        kv_spec: &Arc<KvCacheSpec>,
        stage: Stage,
        shard: Shard,
    ) -> Self {
        let mut layout = Self::with_weights_at(Bytes(0), model, limits, kv_spec, stage, shard);
        let mut cursor = Cursor(layout.weights.bytes() + layout.lora.bytes());
        if let Some(draft) = &model.draft {
            let draft = layout.draft_at(cursor.0, draft);
            cursor.take(draft.weights.bytes());
            layout.draft = Some(Box::new(draft));
        }
        layout.workspace = lower_largest_step(&layout).allocate(&mut cursor);
        layout.states_start = cursor.0;
        layout.draft.iter_mut().for_each(|draft| draft.workspace = layout.workspace.clone());
        layout
    }

    /// A draft's caches follow the model's, and have as many blocks.
    pub(crate) fn resize_caches(&mut self, state_slots: u64, kv_blocks: u64) {
        (self.state_slots, self.kv_blocks) = (state_slots, kv_blocks);
        let end = self.caches_end();
        self.draft.iter_mut().for_each(|draft| (draft.states_start, draft.kv_blocks) = (end, kv_blocks));
    }

    fn draft_at(&self, start: Bytes, draft: &Arc<ModelConfig>) -> Self {
        let (rank, shards) = (self.shard.rank as u32, self.shard.world_size as u32);
        let shard = Shard::new(draft, rank, shards, ExpertPlacement::candidates(draft, shards)[0]);
        let kv_spec = Arc::new(KvCacheSpec::of_draft(draft));
        let layout = Self::with_weights_at(start, draft, self.limits, &kv_spec, Stage::whole(draft), shard);
        // Each sequence has a state for its accepted tokens, and one that runs ahead.
        let state_slots = if layout.is_recurrent() { 2 * RECURRENT_DRAFTS.min(self.limits.sequences) } else { 0 };
        Self { target_vocabulary: Some(self.vocabulary_weights()), state_slots, ..layout }
    }

    /// With no workspace yet.
    fn with_weights_at(
        start: Bytes,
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
        let weights = Weights::at(start, model, &shard, &stage);
        Self {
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
            states_start: Bytes(0),
            state_slots: 0,
            kv_blocks: 0,
            draft: None,
            target_vocabulary: None,
        }
    }
}
