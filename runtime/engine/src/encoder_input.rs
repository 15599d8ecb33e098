//! An encoder's input, and the blocks from which cross-attention reads its keys and values.
//!
//! All of a request's beams read the same blocks. They are also in the prefix cache, as a whole: every token's keys
//! depend on all the others.

use std::sync::Arc;

use shardwright_kernels::BLOCK;

use crate::block_pool::{BlockHash, BlockPool};

/// Sets these blocks apart from those of the KV cache groups, in the prefix cache.
const CROSS_GROUP: usize = u16::MAX as usize;

#[derive(Clone)]
pub struct EncoderInput {
    pub tokens: Arc<[u32]>,
    /// Empty while the request waits.
    pub blocks: Vec<u32>,
    /// Of the salt, any adapter and all the tokens.
    pub hash: BlockHash,
    /// That of its request's adapter, once it has been admitted.
    pub lora_slot: Option<u32>,
    was_cached: bool,
}

impl EncoderInput {
    pub fn new(tokens: Vec<u32>, salt: BlockHash) -> Self {
        Self {
            hash: salt.then(&[tokens.len() as u32]).then(&tokens),
            tokens: tokens.into(),
            blocks: Vec::new(),
            lora_slot: None,
            was_cached: false,
        }
    }

    pub fn is_cached(&self, pool: &BlockPool) -> bool {
        self.cached_blocks(pool).all(|block| block.is_some())
    }

    /// The tokens that the encoder was spared.
    pub fn cached_tokens(&self) -> usize {
        if self.was_cached { self.tokens.len() } else { 0 }
    }

    /// The free blocks that [`allocate`](Self::allocate) takes.
    pub fn missing(&self, pool: &BlockPool) -> usize {
        self.cached_blocks(pool).filter(|block| block.is_none_or(|block| pool.holders(block) == 0)).count()
    }

    /// Unless it [is cached](Self::is_cached), the encoder must take it in this step. It counts as cached from now on,
    /// since that comes before any decoder reads it.
    pub fn allocate(&mut self, pool: &mut BlockPool) {
        self.was_cached = self.is_cached(pool);
        // Whoever holds one block of an input holds them all, so those that outlast an eviction are free to overwrite.
        let cached = Vec::from_iter(self.cached_blocks(pool));
        cached.iter().flatten().for_each(|block| pool.hold(*block));
        let take = |(block, hash): (Option<u32>, BlockHash)| {
            let mut block = block.or_else(|| pool.take())?;
            pool.cache(&mut block, CROSS_GROUP, hash);
            Some(block)
        };
        self.blocks = cached.into_iter().zip(self.block_hashes()).filter_map(take).collect();
    }

    pub fn free(&mut self, pool: &mut BlockPool) {
        self.blocks.drain(..).for_each(|block| pool.release(block));
    }

    fn cached_blocks(&self, pool: &BlockPool) -> impl Iterator<Item = Option<u32>> {
        self.block_hashes().map(|hash| pool.cached(CROSS_GROUP, hash))
    }

    fn block_hashes(&self) -> impl Iterator<Item = BlockHash> {
        (0..self.tokens.len().div_ceil(BLOCK) as u32).map(|index| self.hash.then(&[index]))
    }
}
