//! Plans a step's attention for a GPU, on the host: flash-decoding's split-KV.
//!
//! A tile is some adjacent tokens of one sequence: of a prompt, or a decoding token with any drafts after it. Its keys
//! are split into work items of about equal size, and a GPU block takes one item for one KV head. So the time depends
//! on the step's total number of keys, and not on its longest sequence. The kernels read the lists from memory, so a
//! CUDA graph can be replayed with new ones.

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::attention::{AttentionMask, Heads, SOFTMAX_FLOATS, SplitKv, WorkLists};
use crate::bytes::Region;
use crate::device::Device;
use crate::element::Element::F32;
use crate::error::{Error, Result};
use crate::kv_cache::{BLOCK, KvCache};
use crate::tensor::Tensor;

/// The bytes that a GPU reads or writes at a time.
const SECTOR: usize = 32;
/// The `first_slot` of a tile that is not split, and so writes its output directly.
const WHOLE: u32 = u32::MAX;
/// The merge reads a query's splits one after another, so more than this would cost more than they save.
const MAX_SPLITS: usize = 128;
/// A decode block is one warp, and a large GPU runs about this many at once.
const DECODE: SplitTarget = SplitTarget { blocks: 2048, min_keys: 64 };
const PREFILL: SplitTarget = SplitTarget { blocks: 256, min_keys: 256 };
/// Above either of these, a decode block has several warps and a large partial result, as in prefill.
const ONE_WARP_HEAD_DIM: usize = 256;
const ONE_WARP_GROUP: usize = 16;

#[derive(Clone, Copy)]
struct SplitTarget {
    /// How many GPU blocks to aim for.
    blocks: usize,
    /// A shorter split would spend more time on its partial result than on its keys.
    min_keys: usize,
}

/// A step's tokens, as [`KvCache`] lists them.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    pub positions: &'a [u32],
    pub table_starts: &'a [u32],
    /// As [`PagedAttention::key_counts`](crate::PagedAttention::key_counts). It may be empty if all masks are causal.
    pub key_counts: &'a [u32],
    /// How many tokens at the start of the step are decoding, or are drafts. This affects speed only.
    pub decoding: usize,
}

/// A tile with a range of its keys. An item with no tokens is padding. `flash.cu` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct WorkItem {
    first_token: u32,
    tokens: u32,
    first_key: u32,
    end_key: u32,
    first_slot: u32,
}

/// A tile that is split. From `first_slot` on, its partial results are `[splits, tokens]`. `flash.cu` has the same
/// layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Merge {
    first_token: u32,
    tokens: u32,
    first_slot: u32,
    splits: u32,
}

impl Merge {
    /// For a launch that merges only the first token of each, so that its grid does not depend on the tiles.
    fn by_token(&self) -> impl Iterator<Item = Self> {
        (0..self.tokens).map(|at| Self {
            first_token: self.first_token + at,
            first_slot: self.first_slot + at,
            ..*self
        })
    }
}

/// The tiles of one kernel.
struct Tiles {
    tokens: Vec<Range<usize>>,
    /// The tiles that the lists have room for. A graph's lists must hold a tile for each token.
    most: usize,
    min_keys: usize,
    /// How many work items splitting may add.
    extra: usize,
}

impl Queries<'_> {
    /// Plans the step for each of `kinds`, and uploads the lists to `room`. Partial results go in the rest of `room`,
    /// or in `spare` if that is larger. The result is empty if the device does not use split-KV for all of them, or if
    /// the lists do not fit.
    pub fn split(
        self,
        device: &mut dyn Device,
        kinds: &[(Heads, AttentionMask)],
        room: Region,
        spare: Region,
    ) -> Result<Vec<SplitKv>> {
        let tiles = kinds.iter().map(|(heads, _)| Some(self.tiles(*heads, device.attention_tile(*heads)?)));
        let Some(tiles) = tiles.collect::<Option<Vec<_>>>().filter(|tiles| !tiles.is_empty()) else {
            return Ok(Vec::new());
        };
        let list_bytes: usize = tiles.iter().map(|(decode, prefill)| decode.list_bytes() + prefill.list_bytes()).sum();
        // It takes tens of thousands of sequences for the lists not to fit, and those fill a GPU without any splitting.
        let Some(left) = room.bytes.checked_sub(list_bytes as u64) else { return Ok(Vec::new()) };
        let scratch = if spare.bytes > left { spare } else { Region { offset: room.end() - left, bytes: left } };

        let mut bytes = Vec::new();
        let mut place = |tiles: &Tiles, mask, slots: usize, is_padded: bool| {
            let (mut items, mut merges) = tiles.split(self, mask, slots);
            let mut merged_tokens = merges.iter().map(|merge| merge.tokens as usize).fold(1, usize::max);
            if is_padded {
                (merges, merged_tokens) = (merges.iter().flat_map(Merge::by_token).collect(), 1);
                items.resize(tiles.max_items(), WorkItem::zeroed());
                merges.resize(tiles.most, Merge::zeroed());
            }
            let (items, merges) = (append(&mut bytes, room, &items)?, append(&mut bytes, room, &merges)?);
            Ok::<_, Error>(WorkLists { items, merges, merged_tokens })
        };
        let mut splits = Vec::new();
        for (&(heads, mask), (decode, prefill)) in kinds.iter().zip(&tiles) {
            let slot_floats = heads.kv_heads * heads.group * (heads.value_dim() + SOFTMAX_FLOATS);
            let slots = scratch.bytes as usize / F32.bytes() / slot_floats;
            let (decode, prefill) = (place(decode, mask, slots, true)?, place(prefill, mask, slots, false)?);
            let partials = Tensor::new(scratch, slots, slot_floats, F32)?;
            splits.push(SplitKv { decode, prefill, partials });
        }
        device.write(room.offset, &bytes).map(|()| splits)
    }

    fn tiles(self, heads: Heads, [decode_tile, prefill_tile]: [usize; 2]) -> (Tiles, Tiles) {
        let with = |tokens, most: usize, SplitTarget { blocks, min_keys }| Tiles {
            extra: blocks.div_ceil(heads.kv_heads).min(MAX_SPLITS * most),
            min_keys,
            most,
            tokens,
        };
        let target =
            if heads.head_dim <= ONE_WARP_HEAD_DIM && heads.group <= ONE_WARP_GROUP { DECODE } else { PREFILL };
        let prefill = self.cut(self.decoding..self.positions.len(), prefill_tile);
        let prefill_tiles = prefill.len();
        (with(self.cut(0..self.decoding, decode_tile), self.decoding, target), with(prefill, prefill_tiles, PREFILL))
    }

    /// Cuts `tokens` where a sequence ends, and after every `tile` tokens of one.
    fn cut(self, tokens: Range<usize>, tile: usize) -> Vec<Range<usize>> {
        let mut tiles = Vec::new();
        for sequence in KvCache::sequences(&self.positions[tokens.clone()], &self.table_starts[tokens.clone()]) {
            let (start, end) = (tokens.start + sequence.start, tokens.start + sequence.end);
            tiles.extend((start..end).step_by(tile).map(|first| first..end.min(first + tile)));
        }
        tiles
    }
}

impl Tiles {
    fn max_items(&self) -> usize {
        self.most + self.extra
    }

    fn list_bytes(&self) -> usize {
        (self.max_items() * size_of::<WorkItem>() + self.most * size_of::<Merge>()).next_multiple_of(SECTOR)
    }

    /// Splits the tiles so that their partial results fit `slots`. The longest items come first, so that none of them
    /// starts when the rest are nearly done.
    fn split(&self, queries: Queries, mask: AttentionMask, slots: usize) -> (Vec<WorkItem>, Vec<Merge>) {
        let visible = |tokens: &Range<usize>| {
            let [first, last] =
                [tokens.start, tokens.end - 1].map(|token| mask.visible(token, queries.positions, queries.key_counts));
            first.start / BLOCK * BLOCK..last.end
        };
        let tiles = || self.tokens.iter().map(|tokens| (tokens, visible(tokens)));
        let splits = |keys: &Range<usize>, size: usize| ((keys.len() + size / 2) / size).clamp(1, MAX_SPLITS);
        let slots_at = |size| {
            let counts = tiles().map(|(tokens, keys)| (tokens.len(), splits(&keys, size)));
            counts.filter(|(_, splits)| *splits > 1).map(|(tokens, splits)| tokens * splits).sum::<usize>()
        };
        let total: usize = tiles().map(|(_, keys)| keys.len()).sum();
        let mut size = self.min_keys.max(total.div_ceil(self.extra.max(1)));
        while slots_at(size) > slots {
            size += size / 8;
        }

        let (mut items, mut merges, mut next_slot) = (Vec::new(), Vec::new(), 0);
        for (tokens, keys) in tiles() {
            let (first_token, tokens) = (tokens.start as u32, tokens.len() as u32);
            let each = keys.len().div_ceil(splits(&keys, size)).next_multiple_of(BLOCK);
            let splits = keys.len().div_ceil(each) as u32;
            for (split, first) in (0..).zip(keys.clone().step_by(each)) {
                let first_slot = if splits > 1 { next_slot + split * tokens } else { WHOLE };
                let (first_key, end_key) = (first as u32, keys.end.min(first + each) as u32);
                items.push(WorkItem { first_token, tokens, first_key, end_key, first_slot });
            }
            if splits > 1 {
                merges.push(Merge { first_token, tokens, first_slot: next_slot, splits });
                next_slot += splits * tokens;
            }
        }
        items.sort_by_key(|item| Reverse(item.end_key - item.first_key));
        (items, merges)
    }
}

/// Appends `records` to `bytes`, which will be uploaded to the start of `room`, and returns where they will be.
fn append<T: Pod>(bytes: &mut Vec<u8>, room: Region, records: &[T]) -> Result<Tensor> {
    let used = bytes.len() as u64;
    bytes.extend(bytemuck::cast_slice(records));
    Tensor::records::<T>(Region { offset: room.offset + used, bytes: room.bytes.saturating_sub(used) }, records.len())
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use super::*;

    fn split(contexts: &[(u32, u32)], window: u32, slots: usize) -> [(Tiles, Vec<WorkItem>, Vec<Merge>); 2] {
        let positions: Vec<u32> = contexts.iter().flat_map(|(cached, tokens)| *cached..cached + tokens).collect();
        let starts = (0..).zip(contexts).flat_map(|(start, (_, tokens))| vec![start; *tokens as usize]);
        let decoding = contexts.iter().take_while(|(_, tokens)| *tokens == 1).count();
        let heads = Heads::new(8, 4, 128);
        let queries =
            Queries { positions: &positions, table_starts: &starts.collect::<Vec<_>>(), key_counts: &[], decoding };
        <[Tiles; 2]>::from(queries.tiles(heads, [4, 32])).map(|tiles| {
            let (items, merges) = tiles.split(queries, AttentionMask::causal(NonZeroU32::new(window)), slots);
            (tiles, items, merges)
        })
    }

    #[test]
    fn every_query_meets_each_of_its_keys_once_within_the_lists_and_the_slots() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut upto = |most: u32| {
                let bits = random.u32(0..=most.ilog2());
                random.u32(1..=1 << bits)
            };
            let (decoding, prefilling) = (upto(512) - 1, upto(16) - 1);
            let contexts =
                (0..decoding + prefilling).map(|at| (upto(1 << 17) - 1, if at < decoding { 1 } else { upto(256) }));
            let contexts: Vec<_> = contexts.collect();
            let (window, slots) = (upto(1 << 14) - 1, upto(4096) as usize - 1);
            let mut ends = Vec::from_iter(contexts.iter().flat_map(|(cached, tokens)| cached + 1..=cached + tokens));
            let mut met = vec![0; ends.len()];
            for (tiles, items, merges) in split(&contexts, window, slots) {
                assert!(items.len() <= tiles.max_items() && merges.len() <= tiles.most);
                let mut owners = vec![None; slots];
                for item in &items {
                    assert!(item.first_key % 16 == 0 && item.first_key < item.end_key, "{item:?}");
                    for (at, token) in (item.first_token as usize..).take(item.tokens as usize).enumerate() {
                        let begin = if window > 0 { ends[token].saturating_sub(window) } else { 0 };
                        met[token] += ends[token].min(item.end_key).saturating_sub(begin.max(item.first_key));
                        if item.first_slot != WHOLE {
                            assert_eq!(owners[item.first_slot as usize + at].replace(token as u32), None);
                        }
                    }
                }
                let merged = merges.iter().flat_map(|merge| {
                    (0..merge.splits * merge.tokens)
                        .map(|at| (merge.first_slot + at, merge.first_token + at % merge.tokens))
                });
                merged.for_each(|(slot, token)| assert_eq!(owners[slot as usize].take(), Some(token)));
                assert!(owners.iter().all(Option::is_none));
            }
            ends.iter_mut().filter(|_| window > 0).for_each(|end| *end = window.min(*end));
            assert_eq!(met, ends);
        }
    }

    #[test]
    fn drafts_share_a_tile_and_leave_the_size_of_a_graph_s_lists_as_it_is() {
        let decode = |positions: &[u32], table_starts: &[u32]| {
            let queries = Queries { positions, table_starts, key_counts: &[], decoding: positions.len() };
            queries.tiles(Heads::new(8, 4, 128), [4, 32]).0
        };
        let (drafts, plain) = (decode(&[900, 901, 902, 903, 904, 7], &[0, 0, 0, 0, 0, 57]), decode(&[7; 6], &[0; 6]));
        assert_eq!(drafts.tokens, [0..4, 4..5, 5..6]);
        assert_eq!((drafts.max_items(), drafts.list_bytes()), (plain.max_items(), plain.list_bytes()));
    }

    #[test]
    fn a_long_context_is_split_whatever_shares_its_step_and_a_fresh_prompt_is_not() {
        let longest = |items: &[WorkItem]| items[0].end_key - items[0].first_key;
        let [(_, decode, _), _] = split(&[vec![(499, 1); 255], vec![(32_767, 1)]].concat(), 0, 1900);
        assert!(longest(&decode) < 700);
        let [_, (_, prefill, _)] = split(&[(0, 2000), (32_768, 24)], 0, 1900);
        assert!(longest(&prefill) < 3300);
        let [_, (_, _, merges)] = split(&[(0, 2048)], 0, 1900);
        assert!(merges.is_empty());
    }
}
