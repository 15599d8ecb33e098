//! How a plan that fits spends the memory that it leaves over.

use shardwright_ops::Bytes;

use super::{FEW_SNAPSHOTS, GpuBudget, MAX_BLOCKS, Plan, RankMemory};
use crate::layout::RankLayout;
use crate::request::Limits;
use crate::search::last_that;

/// A larger step than the least may cost one part in this many of the cache that the request does not need.
const SPARE_CACHE_PARTS: u64 = 8;
/// The context of a recurrent model grows only once its batch has so many sequences, and its prefix cache so many states.
const FIRST_SEQUENCES: u64 = 8;
const FIRST_SNAPSHOTS: u64 = 4;
/// Then the states of more sequences may take one part in this many of the spare memory.
const SPARE_PARTS_FOR_SEQUENCES: u64 = 3;
/// The same for the states that the prefix cache keeps, of what is still spare.
const SPARE_PARTS_FOR_SNAPSHOTS: u64 = 4;

impl Plan {
    /// Spends what a fitting plan leaves over: first on a longer context if none was asked for, then some on recurrent
    /// states, a little on a larger step if experts want one, and the rest on the cache.
    pub(crate) fn filled(&self) -> Self {
        let first = self.with_larger_batch(FIRST_SEQUENCES);
        let plan = first.with_longer_context(FIRST_SNAPSHOTS.min(1 + first.spare_slots()));
        let plan = plan
            .with_larger_batch(
                plan.limits.batch_sequences
                    + plan.spare_slots().saturating_sub(FIRST_SNAPSHOTS) / SPARE_PARTS_FOR_SEQUENCES,
            )
            .with_larger_step();
        let (room, wanted) = (1 + plan.spare_slots(), plan.limits.batch_sequences.max(FEW_SNAPSHOTS));
        let snapshots = (room / SPARE_PARTS_FOR_SNAPSHOTS).clamp(FIRST_SNAPSHOTS, wanted).min(room);
        let plan = plan.with_snapshots(snapshots);
        let blocks = plan.most_blocks();
        plan.with_blocks(blocks)
    }

    fn with_larger_batch(&self, most: u64) -> Self {
        let Limits { batch_sequences: least, most_batch_sequences, .. } = self.limits;
        if least >= most.min(most_batch_sequences) {
            return self.clone();
        }
        let at = |batch_sequences| self.with_limits(Limits { batch_sequences, ..self.limits });
        at(last_that(least..=most.min(most_batch_sequences), |sequences| at(sequences).fits()).unwrap_or(least))
    }

    fn with_longer_context(&self, snapshots: u64) -> Self {
        let Limits { context, longest_context, .. } = self.limits;
        let at = |context| self.with_limits(Limits { context, ..self.limits });
        at(last_that(context..=longest_context, |context| at(context).with_snapshots(snapshots).fits())
            .unwrap_or(context))
    }

    fn with_larger_step(self) -> Self {
        let (limits, blocks) = (self.limits, self.most_blocks());
        let kept = blocks - blocks.saturating_sub(self.needed_blocks()) / SPARE_CACHE_PARTS;
        let halving = std::iter::successors(Some(limits.most_batch_tokens), |tokens| Some(tokens / 2));
        let larger = halving
            .take_while(|tokens| *tokens > limits.batch_tokens)
            .map(|batch_tokens| self.with_limits(Limits { batch_tokens, ..limits }))
            .find(|larger| {
                (larger.kv_spec(), larger.placement()) == (self.kv_spec(), self.placement())
                    && larger.most_blocks() >= kept.max(larger.needed_blocks())
            });
        larger.unwrap_or(self)
    }

    /// How many more recurrent states the tightest rank has room for.
    fn spare_slots(&self) -> u64 {
        let spare = |(rank, memory): (&RankLayout, RankMemory)| {
            (memory.budget - memory.total()).0.checked_div(rank.slot_bytes().0)
        };
        self.ranks.iter().zip(self.memory()).filter_map(spare).min().unwrap_or(0)
    }

    /// The cache that the tightest rank has room for.
    fn most_blocks(&self) -> u64 {
        let capacity = |(rank, gpu): (&RankLayout, &GpuBudget)| {
            let beside_pool = |own: &RankLayout| {
                own.slot_bytes() * own.state_slots + own.block_bytes() * (own.stored_blocks() - own.kv_blocks)
            };
            let room = gpu.budget - gpu.reserve - rank.states_start - rank.with_draft().map(beside_pool).sum();
            room.0.checked_div(rank.with_draft().map(RankLayout::block_bytes).sum::<Bytes>().0)
        };
        // A stage whose layers keep no keys sets no limit.
        self.ranks.iter().zip(&self.budgets).filter_map(capacity).min().map_or(0, |blocks| blocks.min(MAX_BLOCKS))
    }
}
