//! Where a sequence starts: after the longest prefix whose blocks, and recurrent state if any, are cached.

use shardwright_kernels::BLOCK;

use super::{Chunk, Scheduler};
use crate::block_pool::BlockHash;

impl<T> Scheduler<T> {
    /// In blocks.
    pub(super) fn longest_cache_hit(&self, mut hashes: &[BlockHash]) -> usize {
        loop {
            let blocks = self.blocks.longest_cache_hit(hashes);
            match self.states.as_ref().map(|states| states.longest_cache_hit(&hashes[..blocks])) {
                // A sliding group may have lost the window that ends at the snapshot.
                Some(snapshot) if snapshot < blocks => hashes = &hashes[..snapshot],
                _ => return blocks,
            }
        }
    }

    /// Starts a sequence on its longest cache hit. It waits, and this returns false, if `chunks` make that longer.
    pub(super) fn start_from_prefix_cache(&mut self, index: usize, own: usize, chunks: &[Chunk]) -> bool {
        let group = &self.running[index];
        let reusable = group.reusable(&group.sequences[own]).to_vec();
        let hit = self.longest_cache_hit(&reusable);
        let waits = chunks.iter().any(|chunk| self.extends_hit(chunk, &reusable, hit));
        let in_use = if self.states.is_some() { self.shared_with_running(index, own, &reusable) } else { 0 };

        let group = &mut self.running[index];
        let sequence = &mut group.sequences[own];
        if let Some(states) = &mut self.states {
            states.pin(&mut sequence.state, &reusable[..in_use]);
            if !waits {
                let shared = in_use.max(self.blocks.shared_prefix(&reusable));
                states.start(&mut sequence.state, &reusable[..hit], shared, sequence.tokens.len());
            }
        }
        if !waits {
            sequence.tables = self.blocks.share(&self.blocks.cached_tables(&reusable[..hit]));
            sequence.computed = hit * BLOCK;
            if group.pinned.is_empty() {
                group.pinned = self.blocks.pin_shared_window(&reusable);
            }
        }
        !waits
    }

    /// Whether more than `hit` of the blocks of `hashes` are cached once `chunk` has run.
    fn extends_hit(&self, chunk: &Chunk, hashes: &[BlockHash], hit: usize) -> bool {
        let (group, positions) = (&self.running[chunk.group], &chunk.positions);
        let other = &group.sequences[chunk.sequence];
        let is_shared = |block| hashes.get(block).is_some_and(|hash| other.block_hashes().get(block) == Some(hash));
        if self.states.is_none() {
            // The hit may end far before the chunk, if sliding groups have lost the blocks in between.
            return is_shared(hit.max(positions.start / BLOCK));
        }
        // Only the end of a chunk can get a snapshot.
        other.state.wants_snapshot(positions.end, group.width > 1)
            && positions.end / BLOCK > hit
            && is_shared(positions.end / BLOCK - 1)
    }

    /// The most blocks at the start of `hashes`, which are one sequence's, that another running sequence has too.
    fn shared_with_running(&self, index: usize, own: usize, hashes: &[BlockHash]) -> usize {
        let mut shared = 0;
        for (at, group) in self.running.iter().enumerate() {
            for (_, other) in group.sequences.iter().enumerate().filter(|(beam, _)| (at, *beam) != (index, own)) {
                // A hash names all the blocks before it too, so only those past the best so far matter.
                let pairs = hashes.iter().zip(other.block_hashes()).skip(shared);
                shared += pairs.take_while(|(ours, theirs)| ours == theirs).count();
            }
        }
        shared
    }
}
