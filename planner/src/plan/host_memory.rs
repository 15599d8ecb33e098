//! What a plan needs of each node's own memory.

use shardwright_ops::{Bytes, Dtype};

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
/// Adapters wait for a slot in files. This is for the lists of their modules, and for buffers on the way in and out.
const HOST_LORA: Bytes = Bytes::mib(96);
/// A module goes to its slot whole, and may have so many copies on the way.
const LORA_MODULE_COPIES: u64 = 4;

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
        HOST_BASE + HOST_PER_BLOCK * further_blocks + ranks + self.lora_host_memory()
    }

    /// It does not depend on how many adapters there are.
    fn lora_host_memory(&self) -> Bytes {
        let Some(lora) = self.lora() else { return Bytes(0) };
        let features = self.ranks.iter().map(|rank| rank.lora.most_features()).fold(0, u64::max);
        let module = Bytes(Dtype::BYTES) * u64::from(lora.max_lora_rank) * features * u64::from(self.shards());
        HOST_LORA + module * LORA_MODULE_COPIES
    }

    /// The part of [`host_memory`](Self::host_memory) that requests share, beside a tokenizer of this size.
    pub fn request_memory(&self, tokenizer: Bytes) -> Bytes {
        HOST_BASE - HOST_SERVER - tokenizer
    }
}
