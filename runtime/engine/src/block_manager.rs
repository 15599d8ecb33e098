//! The block manager: gives each sequence its blocks of the paged KV cache, in every KV cache group.
//!
//! It also finds prefix-cache hits, and frees the blocks that have left a sliding window.

use std::ops::Range;

use shardwright_kernels::BLOCK;
use shardwright_planner::layout::KvCacheGroup;

use crate::block_pool::{BlockHash, BlockPool};

/// One sequence's blocks in one group.
#[derive(Clone, Debug, Default)]
pub struct BlockTable {
    /// How many blocks at the start have been freed, or were skipped by a prefix-cache hit.
    pub first: usize,
    /// The blocks from `first` on.
    pub blocks: Vec<u32>,
}

impl BlockTable {
    fn end(&self) -> usize {
        self.first + self.blocks.len()
    }
}

pub struct BlockManager {
    pub pool: BlockPool,
    groups: Vec<KvCacheGroup>,
    /// Full groups come before these.
    sliding: Range<usize>,
}

impl BlockManager {
    pub fn new(blocks: u32, groups: &[KvCacheGroup]) -> Self {
        let sliding = groups.partition_point(|group| *group == KvCacheGroup::Full)..groups.len();
        Self { pool: BlockPool::new(blocks), groups: groups.to_vec(), sliding }
    }

    /// The most blocks at the start of `hashes` that need not be computed. Full groups must have all of them cached,
    /// and sliding groups those that the next token attends to.
    pub fn longest_cache_hit(&self, hashes: &[BlockHash]) -> usize {
        let first_miss = |hit: usize| {
            self.sliding.clone().find_map(|group| {
                let mut window = self.groups[group].first_block(hit * BLOCK)..hit;
                window.find(|block| self.pool.cached(group, hashes[*block]).is_none())
            })
        };
        let mut hit = self.hit_in_full_groups(hashes);
        while let Some(miss) = first_miss(hit) {
            hit = miss;
        }
        hit
    }

    fn hit_in_full_groups(&self, hashes: &[BlockHash]) -> usize {
        let is_cached =
            |hash: &&BlockHash| (0..self.sliding.start).all(|group| self.pool.cached(group, **hash).is_some());
        hashes.iter().take_while(is_cached).count()
    }

    /// How many blocks at the start of `hashes` earlier sequences had too. The full groups show that even if a hit
    /// falls short of it.
    pub fn shared_prefix(&self, hashes: &[BlockHash]) -> usize {
        if self.sliding.start == 0 { self.longest_cache_hit(hashes) } else { self.hit_in_full_groups(hashes) }
    }

    /// Pins the last window of the [shared prefix](Self::shared_prefix), and returns what it pinned.
    ///
    /// A sequence soon frees that window, and the next one with the same system prompt gets no hit without it.
    pub fn pin_shared_window(&mut self, hashes: &[BlockHash]) -> Vec<BlockHash> {
        let end = self.shared_prefix(hashes);
        let starts = self.groups[self.sliding.clone()].iter().map(|group| group.first_block(end * BLOCK));
        let window = &hashes[starts.min().unwrap_or(end)..end];
        window.iter().for_each(|hash| self.pool.pin(*hash));
        window.to_vec()
    }

    pub fn unpin(&mut self, hashes: &mut Vec<BlockHash>) {
        hashes.drain(..).for_each(|hash| self.pool.unpin(hash, self.sliding.clone()));
    }

    /// The tables of a cache hit, which [`longest_cache_hit`](Self::longest_cache_hit) has just found. They do not
    /// hold their blocks until they are [shared](Self::share).
    pub fn cached_tables(&self, hit: &[BlockHash]) -> Vec<BlockTable> {
        let table = |(index, group): (usize, &KvCacheGroup)| {
            let first = group.first_block(hit.len() * BLOCK);
            BlockTable {
                first,
                blocks: hit[first..].iter().filter_map(|hash| self.pool.cached(index, *hash)).collect(),
            }
        };
        self.groups.iter().enumerate().map(table).collect()
    }

    /// A second set of tables over the same blocks.
    pub fn share(&mut self, tables: &[BlockTable]) -> Vec<BlockTable> {
        tables.iter().flat_map(|table| &table.blocks).for_each(|block| self.pool.hold(*block));
        tables.to_vec()
    }

    /// How many more blocks `tables` need, to reach `tokens` tokens.
    pub fn missing(tables: &[BlockTable], tokens: usize) -> usize {
        tables.iter().map(|table| tokens.div_ceil(BLOCK).saturating_sub(table.end())).sum()
    }

    /// Gives each of `positions` a slot that only these tables hold. With too few free blocks, it does nothing and
    /// returns false. A block that beams share is copied first, by a pair in `copies`.
    pub fn allocate_slots(
        &mut self,
        tables: &mut [BlockTable],
        positions: Range<usize>,
        copies: &mut Vec<[u32; 2]>,
    ) -> bool {
        let written = positions.start / BLOCK;
        let is_shared = |table: &&BlockTable| {
            table.blocks.get(written - table.first).is_some_and(|block| self.pool.holders(*block) > 1)
        };
        if Self::missing(tables, positions.end) + tables.iter().filter(is_shared).count() > self.pool.free() {
            return false;
        }
        for table in tables {
            let missing = positions.end.div_ceil(BLOCK).saturating_sub(table.end());
            table.blocks.extend(std::iter::from_fn(|| self.pool.take()).take(missing));
            copies.extend(self.pool.copy_on_write(&mut table.blocks[written - table.first]));
        }
        true
    }

    /// Notes that `positions` are computed. The blocks that they fill go into the prefix cache, and those that no
    /// later token attends to are freed.
    pub fn commit(&mut self, tables: &mut [BlockTable], positions: Range<usize>, hashes: &[BlockHash]) {
        for (index, (table, group)) in tables.iter_mut().zip(&self.groups).enumerate() {
            let filled = positions.start / BLOCK..positions.end / BLOCK;
            for (entry, hash) in table.blocks[filled.start - table.first..].iter_mut().zip(&hashes[filled]) {
                self.pool.cache(entry, index, *hash);
            }
            let first = group.first_block(positions.end);
            table.blocks.drain(..first - table.first).for_each(|block| self.pool.release(block));
            table.first = first;
        }
    }

    /// Frees the blocks that only rejected draft tokens had, past the first `tokens`.
    pub fn truncate(&mut self, tables: &mut [BlockTable], tokens: usize) {
        for table in tables {
            table.blocks.drain(tokens.div_ceil(BLOCK) - table.first..).for_each(|block| self.pool.release(block));
        }
    }

    /// How many tokens at the start a draft model has its keys for. It goes by the first table, which is a full group's.
    pub fn draft_keys(&self, tables: &[BlockTable]) -> usize {
        let blocks = &tables[0].blocks;
        let whole = blocks.iter().take_while(|block| self.pool.draft_keys(**block) == BLOCK).count();
        whole * BLOCK + blocks.get(whole).map_or(0, |block| self.pool.draft_keys(*block))
    }

    /// Notes that a draft model has its keys for `positions`, and for those before them.
    pub fn set_draft_keys(&mut self, tables: &[BlockTable], positions: Range<usize>) {
        let table = &tables[0];
        for index in positions.start / BLOCK..positions.end.div_ceil(BLOCK) {
            self.pool.set_draft_keys(table.blocks[index - table.first], BLOCK.min(positions.end - index * BLOCK));
        }
    }

    /// The ends go first, so that a prefix stays cached longer than its continuations.
    pub fn free(&mut self, tables: &mut Vec<BlockTable>) {
        while tables.iter().any(|table| !table.blocks.is_empty()) {
            tables.iter_mut().filter_map(|table| table.blocks.pop()).for_each(|block| self.pool.release(block));
        }
        tables.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: KvCacheGroup = KvCacheGroup::SlidingWindow { window: std::num::NonZeroU32::new(33).unwrap() };

    /// Computes a sequence a block at a time, and frees it.
    fn compute(manager: &mut BlockManager, hashes: &[BlockHash]) {
        let mut tables = manager.cached_tables(&[]);
        for positions in (0..hashes.len()).map(|block| block * BLOCK..(block + 1) * BLOCK) {
            assert!(manager.allocate_slots(&mut tables, positions.clone(), &mut Vec::new()));
            manager.commit(&mut tables, positions, hashes);
        }
        manager.free(&mut tables);
    }

    fn hashes(salt: &str, count: usize) -> Vec<BlockHash> {
        std::iter::successors(Some(BlockHash::root(salt)), |hash| Some(hash.then(&[1]))).skip(1).take(count).collect()
    }

    #[test]
    fn the_ending_that_is_longest_unused_is_evicted_first() {
        let (mut manager, [old, new]) =
            (BlockManager::new(4, &[KvCacheGroup::Full]), ["a", "b"].map(|salt| hashes(salt, 2)));
        [&old, &new, &hashes("c", 1)].into_iter().for_each(|each| compute(&mut manager, each));
        assert_eq!([&old, &new].map(|each| manager.longest_cache_hit(each)), [1, 2]);
    }

    #[test]
    fn a_hit_needs_only_the_last_window_of_a_sliding_group() {
        // Room for all ten blocks of the full group, and the last four of the sliding one.
        let (mut manager, hashes) = (BlockManager::new(14, &[KvCacheGroup::Full, WINDOW]), hashes("", 10));
        compute(&mut manager, &hashes);
        assert_eq!([10, 9, 8, 7].map(|blocks| manager.longest_cache_hit(&hashes[..blocks])), [10, 9, 8, 0]);
        let tables = manager.cached_tables(&hashes[..9]);
        assert_eq!(Vec::from_iter(tables.iter().map(|table| (table.first, table.end()))), [(0, 9), (7, 9)]);
    }
}
