//! The KV cache as a set of groups, in the manner of vLLM's hybrid KV cache manager.
//!
//! A group is some layers that keep the same tokens, and a sequence has a block table for each group. All groups have
//! the same number of layers, so their blocks have one size and come from one pool. What a sliding-window group frees,
//! any group can take. Cross-attention keeps the encoder's keys and values in blocks of the same pool.

use std::num::NonZeroU32;

use shardwright_ops::{BLOCK, BLOCK_TOKENS};

use crate::config::ModelConfig;
use crate::task::Task;

/// To make groups equal, padding may add at most one layer for every 16 of a kind.
const LAYERS_PER_PADDING: usize = 16;

/// Which tokens a group's layers keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvCacheGroup {
    Full,
    /// Only the last `window`.
    SlidingWindow {
        window: NonZeroU32,
    },
}

impl KvCacheGroup {
    /// The first block that the token at `position` attends to. Earlier ones can be freed.
    pub fn first_block(self, position: usize) -> usize {
        match self {
            Self::Full => 0,
            Self::SlidingWindow { window } => (position + 1).saturating_sub(window.get() as usize) / BLOCK,
        }
    }

    /// The most blocks that a decoding sequence holds, if its tokens would fill `blocks`.
    pub fn kept_blocks(self, blocks: usize) -> usize {
        match self {
            Self::Full => blocks,
            // A window seldom starts where a block does.
            Self::SlidingWindow { window } => blocks.min((window.get() as usize - 1).div_ceil(BLOCK) + 1),
        }
    }
}

/// Which group each layer is in.
#[derive(Clone, Debug, PartialEq)]
pub struct KvCacheSpec {
    /// Full groups come first.
    pub groups: Vec<KvCacheGroup>,
    pub layers_per_group: u64,
    /// For each layer: its group, and its place within the group.
    pub places: Vec<(usize, u64)>,
    /// Whether a request also has blocks for cross-attention. Its layers have the same places.
    pub has_cross: bool,
}

impl KvCacheSpec {
    /// Sliding layers free what leaves their window, unless the window covers the `context`.
    pub(crate) fn hybrid(model: &ModelConfig, context: u64) -> Self {
        let blocks = context.div_ceil(BLOCK_TOKENS) as usize;
        let group = |window: Option<NonZeroU32>| {
            let sliding = window.map(|window| KvCacheGroup::SlidingWindow { window });
            sliding.filter(|group| group.kept_blocks(blocks) < blocks).unwrap_or(KvCacheGroup::Full)
        };
        Self::of(model, group)
    }

    /// One group, in which every layer keeps every token.
    pub(crate) fn uniform(model: &ModelConfig) -> Self {
        Self::of(model, |_| KvCacheGroup::Full)
    }

    /// There are no groups unless the model generates.
    fn of(model: &ModelConfig, group_of: impl Fn(Option<NonZeroU32>) -> KvCacheGroup) -> Self {
        if model.task != Task::Generate {
            return Self { groups: Vec::new(), layers_per_group: 0, places: Vec::new(), has_cross: false };
        }
        let layers = Vec::from_iter(model.spec.layers().iter().map(|layer| group_of(layer.attention().sliding_window)));
        let mut kinds = vec![KvCacheGroup::Full];
        for layer in &layers {
            if !kinds.contains(layer) {
                kinds.push(*layer);
            }
        }
        let counts = Vec::from_iter(kinds.iter().map(|kind| layers.iter().filter(|layer| *layer == kind).count()));
        // Larger groups mean fewer block tables to keep and to upload.
        let suits =
            |size: usize| counts.iter().all(|count| count.next_multiple_of(size) - count <= count / LAYERS_PER_PADDING);
        let largest = counts.iter().copied().fold(1, usize::max);
        let size = (1..=largest).rfind(|size| suits(*size)).unwrap_or(1);

        let (mut groups, mut places) = (Vec::new(), vec![(0, 0); layers.len()]);
        for kind in kinds {
            let members = (0..layers.len()).filter(|layer| layers[*layer] == kind);
            for (index, layer) in members.enumerate() {
                groups.extend((index % size == 0).then_some(kind));
                places[layer] = (groups.len() - 1, (index % size) as u64);
            }
        }
        Self { groups, layers_per_group: size as u64, places, has_cross: model.is_encoder_decoder() }
    }

    pub fn tables_per_sequence(&self) -> usize {
        self.groups.len() + usize::from(self.has_cross)
    }

    /// Counts an encoder input of the same length as one more full group.
    fn sized_groups(&self) -> impl Iterator<Item = &KvCacheGroup> {
        self.groups.iter().chain(self.has_cross.then_some(&KvCacheGroup::Full))
    }

    /// The blocks that hold `token_blocks` × 16 tokens, divided into sequences of the whole context and one remainder.
    /// A sliding group also needs room for a step's `step_tokens`, since it frees blocks only after the step.
    pub fn blocks_for(&self, token_blocks: u64, context_blocks: u64, step_tokens: u64) -> u64 {
        let (whole, rest) = (token_blocks / context_blocks, token_blocks % context_blocks);
        let in_group = |group: &KvCacheGroup| {
            let kept = |blocks: u64| group.kept_blocks(blocks as usize) as u64;
            token_blocks.min(whole * kept(context_blocks) + kept(rest) + step_tokens.div_ceil(BLOCK_TOKENS))
        };
        self.sized_groups().map(in_group).sum()
    }

    /// The most entries that the block tables of one step have together.
    pub fn table_entries(&self, context_blocks: u64, sequences: u64, step_tokens: u64) -> u64 {
        let in_group = |group: &KvCacheGroup| match group {
            KvCacheGroup::Full => sequences * context_blocks,
            // A chunk may straddle one block more. Zeros stand for the first table's freed blocks: at most a context.
            sliding => {
                let each = sliding.kept_blocks(context_blocks as usize) as u64 + 1;
                sequences * each + step_tokens.div_ceil(BLOCK_TOKENS) + context_blocks
            }
        };
        self.sized_groups().map(in_group).sum()
    }
}
