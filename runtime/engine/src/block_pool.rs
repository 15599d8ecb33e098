//! The pool of KV cache blocks: who holds each, and the prefix cache over the full ones.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use sha2::{Digest, Sha256};

/// Names a full block by its tokens and all that came before them. A collision would show one
/// client another's context, hence the cryptographic hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockHash([u8; 32]);

impl BlockHash {
    /// Sequences share blocks only if their salts are equal.
    pub fn root(salt: &str) -> Self {
        Self(Sha256::digest(Sha256::digest(salt)).into())
    }

    pub fn then(self, tokens: &[u32]) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update(bytemuck::cast_slice(tokens)).finalize().into())
    }
}

/// Each KV cache group has its own block for the same tokens.
type CacheKey = (u16, BlockHash);

/// Blocks are reference-counted. A full block stays in the prefix cache when its last holder releases it, and is
/// evicted, least recently used first, once no empty block is left. Pinned blocks are evicted last.
pub struct BlockPool {
    count: u32,
    /// Of the blocks that have ever been used. On the CPU, the pages of the others stay untouched.
    states: Vec<State>,
    empty: Vec<u32>,
    /// Cached blocks that nobody holds.
    evictable: BTreeMap<EvictionOrder, u32>,
    cached: HashMap<CacheKey, u32>,
    /// How many sequences have pinned each hash.
    pins: HashMap<BlockHash, u32>,
    clock: u64,
}

#[derive(Default)]
struct State {
    holders: u32,
    key: Option<CacheKey>,
    order: EvictionOrder,
    /// How many of its tokens a draft model has its keys for. That follows only the sequences that speculate.
    draft_keys: u8,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct EvictionOrder {
    is_pinned: bool,
    released_at: u64,
}

impl BlockPool {
    pub fn new(count: u32) -> Self {
        let (states, empty, evictable, cached, pins) = Default::default();
        Self { count, states, empty, evictable, cached, pins, clock: 0 }
    }

    pub fn used(&self) -> usize {
        self.states.len() - self.empty.len() - self.evictable.len()
    }

    pub fn free(&self) -> usize {
        self.count as usize - self.used()
    }

    pub fn holders(&self, block: u32) -> u32 {
        self.states[block as usize].holders
    }

    pub fn draft_keys(&self, block: u32) -> usize {
        self.states[block as usize].draft_keys.into()
    }

    pub fn set_draft_keys(&mut self, block: u32, tokens: usize) {
        let draft_keys = &mut self.states[block as usize].draft_keys;
        *draft_keys = (tokens as u8).max(*draft_keys);
    }

    pub fn cached(&self, group: usize, hash: BlockHash) -> Option<u32> {
        self.cached.get(&(group as u16, hash)).copied()
    }

    /// Puts a block that has become full into the prefix cache. If an equal one is there, `entry` moves to that one.
    pub fn cache(&mut self, entry: &mut u32, group: usize, hash: BlockHash) {
        let key = (group as u16, hash);
        let known = *self.cached.entry(key).or_insert(*entry);
        self.states[known as usize].key = Some(key);
        self.hold(known);
        self.release(std::mem::replace(entry, known));
    }

    /// If others hold `entry` too, moves it to a new block and returns the copy to make: from, to. A block must be free.
    pub fn copy_on_write(&mut self, entry: &mut u32) -> Option<[u32; 2]> {
        let own = (self.holders(*entry) > 1).then(|| self.take())??;
        let shared = std::mem::replace(entry, own);
        self.release(shared);
        Some([shared, own])
    }

    pub fn take(&mut self) -> Option<u32> {
        let block = self.empty.pop().or_else(|| self.take_new()).or_else(|| Some(self.evictable.pop_first()?.1))?;
        let old = std::mem::replace(&mut self.states[block as usize], State { holders: 1, ..State::default() });
        if let Some(key) = old.key {
            self.cached.remove(&key);
        }
        Some(block)
    }

    pub fn hold(&mut self, block: u32) {
        let state = &mut self.states[block as usize];
        if state.holders == 0 {
            self.evictable.remove(&state.order);
        }
        state.holders += 1;
    }

    pub fn release(&mut self, block: u32) {
        let state = &mut self.states[block as usize];
        state.holders -= 1;
        match (state.holders, state.key) {
            (0, None) => self.empty.push(block),
            (0, Some((_, hash))) => {
                self.clock += 1;
                state.order = EvictionOrder { is_pinned: self.pins.contains_key(&hash), released_at: self.clock };
                self.evictable.insert(state.order, block);
            }
            _ => {}
        }
    }

    /// Applies to the blocks of `hash` from their next release. They still count as free.
    pub fn pin(&mut self, hash: BlockHash) {
        *self.pins.entry(hash).or_default() += 1;
    }

    /// Without its last pin, the block of `hash` in each of `groups` counts as just used.
    pub fn unpin(&mut self, hash: BlockHash, groups: Range<usize>) {
        match self.pins.get_mut(&hash) {
            Some(pins @ 2..) => *pins -= 1,
            _ => {
                self.pins.remove(&hash);
                for block in Vec::from_iter(groups.filter_map(|group| self.cached(group, hash))) {
                    self.hold(block);
                    self.release(block);
                }
            }
        }
    }

    fn take_new(&mut self) -> Option<u32> {
        let next = self.states.len() as u32;
        (next < self.count).then(|| self.states.push(State::default())).map(|()| next)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::{BlockHash, BlockPool};

    /// A block, what its holder believes that it contains, and whether it is in the prefix cache.
    type Entry = (u32, u32, bool);

    fn named(content: u32) -> BlockHash {
        BlockHash::root("").then(&[content])
    }

    proptest! {
        #![proptest_config(shardwright_tests::fuzz::seeded())]

        #[test]
        fn every_table_reads_what_it_expects_and_no_block_leaks(
            actions in prop::collection::vec((0..6, 0..4usize, 0..4usize, 0..6u32), 0..120)
        ) {
            let (mut pool, mut memory) = (BlockPool::new(8), [0; 8]);
            let mut tables: [Vec<Entry>; 4] = Default::default();
            for (action, own, other, content) in actions {
                let (source, table) = (tables[other].clone(), &mut tables[own]);
                match action {
                    0 => table.extend(pool.take().map(|block| (block, memory[block as usize], false))),
                    1 if table.is_empty() => {
                        source.iter().for_each(|(block, ..)| pool.hold(*block));
                        *table = source;
                    }
                    2 | 3 if table.get(other).is_some_and(|(.., is_cached)| !is_cached) && pool.free() > 0 => {
                        let (mut block, expected, _) = table[other];
                        if let Some([from, to]) = pool.copy_on_write(&mut block) {
                            memory[to as usize] = memory[from as usize];
                        }
                        prop_assert_eq!(std::mem::replace(&mut memory[block as usize], content), expected);
                        if action == 3 {
                            pool.cache(&mut block, 0, named(content));
                        }
                        table[other] = (block, content, action == 3);
                    }
                    4 => {
                        let found = pool.cached(0, named(content)).inspect(|block| pool.hold(*block));
                        table.extend(found.map(|block| (block, content, true)));
                    }
                    5 => table.drain(..).for_each(|(block, ..)| pool.release(block)),
                    _ => {}
                }
                prop_assert!(tables.iter().flatten().all(|(block, content, _)| memory[*block as usize] == *content));
                let held: HashSet<u32> = tables.iter().flatten().map(|(block, ..)| *block).collect();
                prop_assert_eq!(held.len() + pool.free(), 8);
                prop_assert_eq!(pool.cached(1, named(content)), None);
            }
        }
    }
}
