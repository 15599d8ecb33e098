//! The scheduler's limits, and how many blocks a sequence group needs under them.

use shardwright_kernels::BLOCK;
use shardwright_planner::Plan;
use shardwright_planner::layout::KvCacheGroup;

#[derive(Clone, Debug)]
pub struct SchedulerConfig {
    pub max_batch_tokens: usize,
    /// Also the rows of logits that a step can have. At most its tokens.
    pub max_batch_sequences: usize,
    pub max_context: usize,
    /// Enough for one sequence of the whole context.
    pub blocks: u32,
    pub kv_cache_groups: Vec<KvCacheGroup>,
    /// More than `max_batch_sequences` if the model has recurrent layers, and otherwise none.
    pub state_slots: u32,
    /// The slots for adapters.
    pub max_loras: usize,
    /// The pipeline-parallel size, and so the steps that run at once.
    pub stages: usize,
}

impl SchedulerConfig {
    pub fn of(plan: &Plan) -> Self {
        Self {
            max_batch_tokens: plan.max_batch_tokens() as usize,
            max_batch_sequences: plan.max_batch_sequences() as usize,
            max_context: plan.max_context_tokens() as usize,
            blocks: plan.kv_blocks() as u32,
            kv_cache_groups: plan.ranks()[0].kv_cache_groups().to_vec(),
            state_slots: plan.state_slots() as u32,
            max_loras: plan.ranks()[0].max_loras(),
            stages: plan.nodes() as usize,
        }
    }

    /// How long `beams` continuations of one prompt can grow, if they have the cache to themselves.
    pub fn max_length(&self, encoder_tokens: usize, prompt_tokens: usize, beams: usize) -> usize {
        let fits = |length: usize| {
            let shared = length.min(prompt_tokens / BLOCK);
            let distinct = shared + beams * (length - shared);
            let needs = self.kv_cache_groups.iter().map(|group| self.peak_blocks(*group, distinct, length, beams));
            encoder_tokens.div_ceil(BLOCK) + needs.sum::<usize>() <= self.blocks as usize
        };
        // A binary search, in blocks.
        let (mut low, mut high) = (0, self.max_context.div_ceil(BLOCK));
        while low < high {
            let middle = (low + high).div_ceil(2);
            if fits(middle) { low = middle } else { high = middle - 1 }
        }
        self.max_context.min(low * BLOCK)
    }

    /// The most blocks of `group` that `beams` sequences hold while they are computed. Each is `length` blocks long,
    /// and together they have `distinct` blocks.
    pub(super) fn peak_blocks(&self, group: KvCacheGroup, distinct: usize, length: usize, beams: usize) -> usize {
        let chunk = self.max_batch_tokens.div_ceil(BLOCK);
        // After a preemption, a beam may have to compute what it shares with another, whose window or recurrent
        // state has moved on. It then holds copies of a chunk's blocks until the step is over.
        let slides = self.kv_cache_groups.iter().any(|group| group.first_block(length * BLOCK) > 0);
        let copies = if beams > 1 && (slides || self.state_slots > 0) { length.min(chunk + 1) } else { 0 };
        let (sharing_nothing, windows) = (beams * length, beams * group.kept_blocks(length) + chunk);
        (distinct + copies).min(sharing_nothing).min(windows)
    }
}
