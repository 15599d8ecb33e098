//! Shares a step's attention out among a GPU's blocks, by splitting long runs of keys (flash-decoding's split-KV).
//!
//! A tile is some queries of one sequence. Each is split by its own length, into work items of about equal size, so
//! the time follows the step's total keys and not its longest sequence. The lists are data, which a graph can replay.

use std::cmp::Reverse;
use std::num::NonZeroU32;
use std::ops::Range;

use crate::Region;
use bytemuck::{Pod, Zeroable};

use crate::Element::F32;
use crate::op::BLOCK;
use crate::{Device, Result, Tensor};

/// A partial result is a head's weighted values, and then its softmax's maximum and total, in a sector of their own.
const SOFTMAX_FLOATS: usize = 8;
/// The bytes that a GPU reads or writes at a time.
const SECTOR: usize = 32;
/// The slot of a tile that is not split, and so writes its output itself.
const WHOLE: u32 = u32::MAX;
/// Merging takes a query's splits in turn, so more would cost more than they save.
const MAX_SPLITS: usize = 128;
/// A decode block is one warp, and a large GPU runs about this many at once.
const DECODE: Goal = Goal { blocks: 2048, least_keys: 64 };
const PREFILL: Goal = Goal { blocks: 256, least_keys: 256 };

#[derive(Clone, Copy)]
struct Goal {
    blocks: usize,
    /// A shorter split would spend more on its partial results than on its keys.
    least_keys: usize,
}

/// The shape of attention on one rank.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub kv_heads: usize,
    pub group: usize,
    pub head_dim: usize,
}

/// A step's tokens, as [`KvCache`](crate::KvCache) lists them.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    pub heads: Heads,
    pub positions: &'a [u32],
    pub table_starts: &'a [u32],
    /// The first so many tokens are each the only one of their sequence. This changes the speed, not the result.
    pub decoding: usize,
}

/// Where the lists for one window lie. If all tokens decode, that depends only on their number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SplitKv {
    pub decode: WorkLists,
    pub prefill: WorkLists,
    /// A row, or slot, has one token's partial results for every head. Prefill reuses those of decoding.
    pub partials: Tensor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WorkLists {
    pub items: Tensor,
    pub merges: Tensor,
    /// The most tokens that a merge has.
    pub merged_tokens: usize,
}

/// A tile and some of its keys. One with no tokens is padding. `flash.cu` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct WorkItem {
    first_token: u32,
    tokens: u32,
    first_key: u32,
    end_key: u32,
    first_slot: u32,
}

/// A tile that is split. Its slots go by split, and then by token. `flash.cu` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Merge {
    first_token: u32,
    tokens: u32,
    first_slot: u32,
    splits: u32,
}

/// The tiles of one kernel.
struct Tiles {
    tokens: Vec<Range<usize>>,
    least_keys: usize,
    /// How many work items splitting may add.
    extra: usize,
}

impl Queries<'_> {
    /// Writes lists for each of `windows` into `room`. Partial results go into the rest of it, or into `spare` if
    /// that is larger. There are none if the device has no kernel that works from them.
    pub fn split(
        self,
        device: &mut dyn Device,
        windows: &[Option<NonZeroU32>],
        room: Region,
        spare: Region,
    ) -> Result<Vec<SplitKv>> {
        let Some(tile_tokens) = device.attention_tile(self.heads) else { return Ok(Vec::new()) };
        let (decode, prefill) = self.tiles(tile_tokens);
        let each = decode.list_bytes() + prefill.list_bytes();
        // Only tens of thousands of sequences fill the room with lists, and those fill a GPU without splitting.
        let Some(left) = room.bytes.checked_sub((windows.len() * each) as u64) else { return Ok(Vec::new()) };
        let scratch = if spare.bytes > left { spare } else { Region { offset: room.end() - left, bytes: left } };
        let slot_floats = self.heads.kv_heads * self.heads.group * (self.heads.head_dim + SOFTMAX_FLOATS);
        let partials = Tensor::new(scratch, scratch.bytes as usize / F32.bytes() / slot_floats, slot_floats, F32)?;

        let mut bytes = Vec::new();
        let mut place = |tiles: &Tiles, window, is_padded: bool| {
            let (mut items, mut merges) = tiles.split(self.positions, window, partials.rows);
            let merged_tokens = merges.iter().map(|merge| merge.tokens as usize).fold(1, usize::max);
            if is_padded {
                items.resize(tiles.most_items(), WorkItem::zeroed());
                merges.resize(tiles.most_merges(), Merge::zeroed());
            }
            let (items, merges) = (append(&mut bytes, room, &items)?, append(&mut bytes, room, &merges)?);
            Ok::<_, crate::Error>(WorkLists { items, merges, merged_tokens })
        };
        let mut splits = Vec::new();
        for &window in windows {
            let (decode, prefill) = (place(&decode, window, true)?, place(&prefill, window, false)?);
            splits.push(SplitKv { decode, prefill, partials });
        }
        device.write(room.offset, &bytes).map(|()| splits)
    }

    fn tiles(self, tile_tokens: usize) -> (Tiles, Tiles) {
        let (mut prefill, mut start) = (Vec::new(), self.decoding);
        for sequence in self.table_starts[self.decoding..].chunk_by(|a, b| a == b) {
            let end = start + sequence.len();
            prefill.extend((start..end).step_by(tile_tokens).map(|first| first..end.min(first + tile_tokens)));
            start = end;
        }
        let with = |tokens: Vec<Range<usize>>, Goal { blocks, least_keys }| Tiles {
            extra: blocks.div_ceil(self.heads.kv_heads).min(MAX_SPLITS * tokens.len()),
            least_keys,
            tokens,
        };
        (with((0..self.decoding).map(|token| token..token + 1).collect(), DECODE), with(prefill, PREFILL))
    }
}

impl SplitKv {
    pub fn tensors(&self) -> impl Iterator<Item = Tensor> {
        let lists = [self.decode, self.prefill].into_iter().flat_map(|lists| [lists.items, lists.merges]);
        lists.chain([self.partials]).filter(|tensor| tensor.count() > 0)
    }

    pub fn suits(&self, heads: usize, head_dim: usize) -> bool {
        self.partials.columns == heads * (head_dim + SOFTMAX_FLOATS) && self.partials.is_aligned()
    }
}

impl Tiles {
    fn most_items(&self) -> usize {
        self.tokens.len() + self.extra
    }

    fn most_merges(&self) -> usize {
        self.tokens.len().min(self.extra)
    }

    fn list_bytes(&self) -> usize {
        (self.most_items() * size_of::<WorkItem>() + self.most_merges() * size_of::<Merge>()).next_multiple_of(SECTOR)
    }

    /// The longest items come first, so that none of them starts when the GPU is nearly done.
    fn split(&self, positions: &[u32], window: Option<NonZeroU32>, slots: usize) -> (Vec<WorkItem>, Vec<Merge>) {
        let visible = |tokens: &Range<usize>| {
            let [first, last] = [tokens.start, tokens.end - 1].map(|token| positions[token] as usize + 1);
            window.map_or(0, |window| first.saturating_sub(window.get() as usize)) / BLOCK * BLOCK..last
        };
        let tiles = || self.tokens.iter().map(|tokens| (tokens, visible(tokens)));
        let splits = |keys: &Range<usize>, size: usize| ((keys.len() + size / 2) / size).clamp(1, MAX_SPLITS);
        let slots_at = |size| {
            let counts = tiles().map(|(tokens, keys)| (tokens.len(), splits(&keys, size)));
            counts.filter(|(_, splits)| *splits > 1).map(|(tokens, splits)| tokens * splits).sum::<usize>()
        };
        let total: usize = tiles().map(|(_, keys)| keys.len()).sum();
        let mut size = self.least_keys.max(total.div_ceil(self.extra.max(1)));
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

/// Adds `records` to the `bytes` that will go to the start of `room`, and says where they will lie.
fn append<T: Pod>(bytes: &mut Vec<u8>, room: Region, records: &[T]) -> Result<Tensor> {
    let used = bytes.len() as u64;
    bytes.extend(bytemuck::cast_slice(records));
    Tensor::records::<T>(Region { offset: room.offset + used, bytes: room.bytes.saturating_sub(used) }, records.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(contexts: &[(u32, u32)], window: u32, slots: usize) -> [(Tiles, Vec<WorkItem>, Vec<Merge>); 2] {
        let positions: Vec<u32> = contexts.iter().flat_map(|(cached, tokens)| *cached..cached + tokens).collect();
        let starts = (0..).zip(contexts).flat_map(|(start, (_, tokens))| vec![start; *tokens as usize]);
        let decoding = contexts.iter().take_while(|(_, tokens)| *tokens == 1).count();
        let heads = Heads { kv_heads: 8, group: 4, head_dim: 128 };
        let queries = Queries { heads, positions: &positions, table_starts: &starts.collect::<Vec<_>>(), decoding };
        <[Tiles; 2]>::from(queries.tiles(32)).map(|tiles| {
            let (items, merges) = tiles.split(&positions, NonZeroU32::new(window), slots);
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
                assert!(items.len() <= tiles.most_items() && merges.len() <= tiles.most_merges());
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
