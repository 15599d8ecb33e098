//! What a plan needs of each node's own memory.

use shardwright_ops::Bytes;

use super::Plan;
use crate::layout::{Buffer, RankLayout};

/// `HOST_SERVER`, the tokenizer, and requests. Until the server is ready, the loader's buffers are in their place.
const HOST_BASE: Bytes = Bytes::mib(512);
/// The program, its stacks and its log, the scratch memory of steps and bitmasks, and free pages not yet returned.
const HOST_SERVER: Bytes = Bytes::mib(128);
/// The host side of the driver, cuBLAS and NCCL.
const HOST_PER_GPU: Bytes = Bytes::mib(1536);
/// What the block manager keeps of one cached block. With one group, `HOST_BASE` covers it.
const HOST_PER_BLOCK: Bytes = Bytes(160);

impl Plan {
    /// The host memory that the whole process needs, which is what its pod should request. Of several nodes, it is that
    /// of the neediest.
    pub fn host_memory(&self) -> Bytes {
        let rank_needs = |rank: &RankLayout| {
            let mailboxes = Bytes(rank.workspace.region(Buffer::Partial).bytes) * if self.shards() > 1 { 2 } else { 0 };
            mailboxes + if self.limits.on_gpu { HOST_PER_GPU } else { rank.arena_bytes() }
        };
        let further_blocks = self.kv_blocks() - self.blocks_per_group();
        let ranks = self.stages().map(|ranks| ranks.iter().map(rank_needs).sum()).fold(Bytes(0), Bytes::max);
        HOST_BASE + HOST_PER_BLOCK * further_blocks + ranks
    }

    /// The part of [`host_memory`](Self::host_memory) that requests share, beside a tokenizer of this size.
    pub fn request_memory(&self, tokenizer: Bytes) -> Bytes {
        HOST_BASE - HOST_SERVER - tokenizer
    }
}
