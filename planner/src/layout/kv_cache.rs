//! The KV cache as a set of groups, in the manner of vLLM's hybrid KV cache manager.
//!
//! A group is some layers that keep the same tokens, and a sequence has a block table for each group. All groups have
//! blocks of one size, which come from one pool. What a sliding-window group frees, any group can take. Cross-attention
//! keeps the encoder's keys and values in blocks of the same pool.
//!
//! All stages of a pipeline have the same groups and block numbers. A stage keeps only its own layers' pages of a block.

use std::num::NonZeroU32;

use shardwright_ops::{BLOCK, BLOCK_TOKENS};

use super::shard::{ExpertPlacement, Shard};
use super::stage::Stage;
use crate::config::ModelConfig;
use crate::spec::LayerSpec;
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

/// Which tokens the sliding layers of a model keep.
#[derive(Clone, Copy)]
pub(crate) enum Retention {
    /// Those of their window, unless that covers the context.
    Windows,
    Everything,
}

/// Where a layer's page of a block is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub group: usize,
    /// Which of the cache's tensors has it.
    pub tensor: u64,
    /// The pages before it in that tensor's row.
    pub pages_before: usize,
}

/// Which group each layer is in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KvCacheSpec {
    /// Full groups come first.
    pub groups: Vec<KvCacheGroup>,
    /// If all layers have pages of one size, each layer of a group has a tensor to itself. Otherwise there is one
    /// tensor, and a group's pages lie side by side in it.
    pub tensors: u64,
    /// For each layer, if it is the stage's and reads the cache.
    pub places: Vec<Option<Place>>,
    /// Whether a request also has blocks for cross-attention. Its layers have the same places.
    pub has_cross: bool,
}

/// The layers that can share a group.
struct Alike {
    group: KvCacheGroup,
    page: usize,
    layers: Vec<usize>,
}

impl KvCacheSpec {
    /// There are no groups unless the model generates.
    pub(crate) fn new(model: &ModelConfig, shards: u32, stage: &Stage, retention: Retention, context: u64) -> Self {
        // A draft keeps its keys by the block table of a full group.
        let keeps_all =
            |layer: &LayerSpec| layer.mixer.attention_scale().is_some() && layer.mixer.sliding_window().is_none();
        let blocks = match retention {
            Retention::Windows if model.draft.is_none() || model.spec.layer_kinds().any(keeps_all) => {
                context.div_ceil(BLOCK_TOKENS) as usize
            }
            // No window frees anything of a sequence of one block.
            Retention::Windows | Retention::Everything => 1,
        };
        let group_of = |window: Option<NonZeroU32>| {
            let sliding = window.map(|window| KvCacheGroup::SlidingWindow { window });
            sliding.filter(|group| group.kept_blocks(blocks) < blocks).unwrap_or(KvCacheGroup::Full)
        };
        if model.task != Task::Generate {
            return Self::default();
        }
        let (layers, last_rank) = (model.spec.layers(), Shard::new(model, shards - 1, shards, ExpertPlacement::Sliced));
        let mut all: Vec<Alike> = Vec::new();
        for (index, layer) in layers.iter().enumerate().filter(|(_, layer)| !layer.mixer.shares_kv()) {
            let Some(heads) = last_rank.heads_of(model, &layer.mixer) else { continue };
            let (group, page) = (group_of(layer.mixer.sliding_window()), heads.page_elements());
            match all.iter_mut().find(|alike| (alike.group, alike.page) == (group, page)) {
                Some(alike) => alike.layers.push(index),
                None => all.push(Alike { group, page, layers: vec![index] }),
            }
        }
        all.sort_by_key(|alike| alike.group != KvCacheGroup::Full);

        let has_one_page_size = all.iter().all(|alike| alike.page == all[0].page);
        let is_rarest = |full: &&Alike| {
            full.group == KvCacheGroup::Full && all.iter().all(|other| full.layers.len() <= other.layers.len())
        };
        let block = match all.first().filter(is_rarest) {
            // Full layers take most of the cache. In several groups, each stage would be padded to a layer in each.
            Some(full) if has_one_page_size && stage.count > 1 => full.layers.len() * full.page,
            _ if has_one_page_size => block_of_equal_pages(&all),
            _ => block_of_unequal_pages(&all, blocks),
        };
        let (mut groups, mut places) = (Vec::new(), vec![None; layers.count()]);
        let own_layers = stage.decoder_layers();
        for alike in &all {
            let count = alike.layers.len().div_ceil(block / alike.page);
            let own = Vec::from_iter(alike.layers.iter().filter(|layer| own_layers.contains(layer)));
            // A stage spreads its layers over all of these groups, since its fullest group sizes its blocks.
            let each = if stage.count == 1 { block / alike.page } else { own.len().div_ceil(count).max(1) };
            for (group, members) in (groups.len()..).zip(own.chunks(each)) {
                for (index, layer) in members.iter().enumerate() {
                    let (tensor, pages_before) = if has_one_page_size { (index as u64, 0) } else { (0, index) };
                    places[**layer] = Some(Place { group, tensor, pages_before });
                }
            }
            groups.resize(groups.len() + count, alike.group);
        }
        model.kv_sources().for_each(|(layer, source)| places[layer] = places[source]);
        // An encoder works in the first tensor, even in a stage that has none of the decoder's layers.
        let has_cross = model.is_encoder_decoder();
        let tensors = places.iter().flatten().map(|place| place.tensor + 1).fold(has_cross.into(), u64::max);
        Self { groups, tensors, places, has_cross }
    }

    /// One group that keeps every token, so that it can follow the block table of its target's first group.
    pub(super) fn of_draft(draft: &ModelConfig) -> Self {
        let mut tensors = 0;
        let place = |layer: &LayerSpec| {
            let has_keys = layer.mixer.attention_scale().is_some() && !layer.mixer.shares_kv();
            tensors += u64::from(has_keys);
            has_keys.then(|| Place { group: 0, tensor: tensors - 1, pages_before: 0 })
        };
        let mut places = Vec::from_iter(draft.spec.layers().iter().map(place));
        draft.kv_sources().for_each(|(layer, source)| places[layer] = places[source]);
        Self { groups: vec![KvCacheGroup::Full], tensors, places, has_cross: false }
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

/// The elements of a block. Larger groups mean fewer block tables to keep and to upload.
fn block_of_equal_pages(all: &[Alike]) -> usize {
    let counts = || all.iter().map(|alike| alike.layers.len());
    let suits =
        |size: &usize| counts().all(|count| count.next_multiple_of(*size) - count <= count / LAYERS_PER_PADDING);
    (1..=counts().fold(1, usize::max)).rfind(suits).unwrap_or(1) * all.first().map_or(1, |alike| alike.page)
}

/// The largest block with which a sequence that fills `blocks` takes little more memory than with the best.
fn block_of_unequal_pages(all: &[Alike], blocks: usize) -> usize {
    let largest_page = all.iter().map(|alike| alike.page).fold(1, usize::max);
    let sizes = all.iter().flat_map(|alike| (1..=alike.layers.len()).map(|pages| pages * alike.page));
    let sizes = sizes.filter(|size| *size >= largest_page);
    let memory = |size: usize| {
        let held = |alike: &Alike| alike.layers.len().div_ceil(size / alike.page) * alike.group.kept_blocks(blocks);
        size as u128 * all.iter().map(held).sum::<usize>() as u128
    };
    let least = sizes.clone().map(memory).min().unwrap_or(0);
    sizes.filter(|size| memory(*size) <= least + least / LAYERS_PER_PADDING as u128).fold(largest_page, usize::max)
}
