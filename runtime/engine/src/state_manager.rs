//! The state manager: gives each running sequence of a hybrid model a slot for its recurrent state, and keeps
//! snapshots of states in the other slots, for the prefix cache.
//!
//! A state cannot be rolled back, so a cache hit needs a snapshot from exactly its last block border. As in vLLM's
//! "align" mode, chunks end at the borders where one is wanted, and the state is copied before the next step. Each
//! draft token leaves its state in a slot of its own, so that a sequence can go on from the last that is accepted.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use shardwright_kernels::BLOCK;

use crate::block_pool::BlockHash;

/// A long prompt's chunk gives up at most one in so many of its tokens to end at a border.
const TOKENS_PER_ALIGNMENT: usize = 8;

/// What one sequence has of the slots. It stays empty if the model has no recurrent layers.
#[derive(Default)]
pub struct RecurrentState {
    /// Its own, once it has started.
    pub slot: Option<u32>,
    /// One for each of its draft tokens.
    pub draft_slots: VecDeque<u32>,
    /// The positions at which it leaves lasting snapshots: the end of a shared prefix, and its prompt's last border.
    stops: [usize; 2],
    /// The snapshots at those that it has reached.
    lasting: Vec<BlockHash>,
    /// Its snapshot at the last other border that it has reached.
    latest: Option<BlockHash>,
    pinned: Option<BlockHash>,
}

impl RecurrentState {
    /// Where to end a chunk that has room for `positions`, in a sequence of `length` tokens.
    pub fn chunk_end(&self, Range { start, end }: Range<usize>, length: usize) -> usize {
        // A snapshot on the way saves the work so far from a preemption.
        let aligns = self.slot.is_some() && end < length && end % BLOCK <= (end - start) / TOKENS_PER_ALIGNMENT;
        let end = if aligns { end - end % BLOCK } else { end };
        self.stops.into_iter().filter(|stop| *stop > start).fold(end, usize::min)
    }

    /// Whether to take a snapshot when a chunk ends at `position`. Most beams come to nothing, so theirs get none.
    pub fn wants_snapshot(&self, position: usize, is_beam: bool) -> bool {
        self.stops.contains(&position) || (position.is_multiple_of(BLOCK) && !is_beam)
    }

    /// Whether at most a block of the prompt is left after `position`.
    pub fn is_last_stop(&self, position: usize) -> bool {
        position == self.stops[1]
    }
}

struct Snapshot {
    slot: u32,
    used_at: u64,
    /// It is dropped when the sequence that took it reaches another border.
    is_provisional: bool,
}

/// Snapshots are evicted least recently used first, and pinned ones last. A running sequence can take the slot of any.
pub struct StateManager {
    empty: Vec<u32>,
    /// By the hash of the last block that the state has seen.
    snapshots: HashMap<BlockHash, Snapshot>,
    /// How many sequences have pinned each hash.
    pins: HashMap<BlockHash, u32>,
    clock: u64,
    /// From, to: one after another, before the next forward pass. So a slot can be reused at once.
    pub copies: Vec<[u32; 2]>,
}

impl StateManager {
    pub fn new(slots: u32) -> Self {
        let (snapshots, pins, copies) = Default::default();
        Self { empty: (0..slots).rev().collect(), snapshots, pins, clock: 0, copies }
    }

    /// The slots that no sequence holds.
    #[cfg(test)]
    pub fn spare(&self) -> impl Iterator<Item = u32> {
        self.empty.iter().copied().chain(self.snapshots.values().map(|snapshot| snapshot.slot))
    }

    #[cfg(test)]
    pub fn pins(&self) -> usize {
        self.pins.len()
    }

    /// The most blocks at the start of `hashes` that have a snapshot at their end.
    pub fn longest_cache_hit(&self, hashes: &[BlockHash]) -> usize {
        hashes.iter().rposition(|hash| self.snapshots.contains_key(hash)).map_or(0, |last| last + 1)
    }

    /// Protects the snapshot at the end of `prefix`, whether or not it has been taken, in place of any other that
    /// `state` protects.
    pub fn pin(&mut self, state: &mut RecurrentState, prefix: &[BlockHash]) {
        prefix.last().into_iter().for_each(|hash| *self.pins.entry(*hash).or_default() += 1);
        let Some(old) = std::mem::replace(&mut state.pinned, prefix.last().copied()) else { return };
        match self.pins.get_mut(&old) {
            Some(pins @ 2..) => *pins -= 1,
            _ => drop(self.pins.remove(&old)),
        }
        self.keep(old);
    }

    /// Starts a sequence of `length` tokens after the blocks of `hit`. It has `shared` blocks in common with others.
    pub fn start(&mut self, state: &mut RecurrentState, hit: &[BlockHash], shared: usize, length: usize) {
        let snapshot = hit.last().and_then(|hash| self.keep(*hash));
        state.slot = self.take(|_| true);
        self.copy(snapshot, state.slot);
        state.stops = [shared * BLOCK, (length - 1) / BLOCK * BLOCK];
        state.lasting.extend(hit.last().filter(|_| state.is_last_stop(hit.len() * BLOCK)));
    }

    /// Takes a snapshot of a state that has seen exactly the blocks of `hashes`. Unless it is pinned, it evicts neither
    /// a pinned one nor one of its own prefix, and so may get no slot.
    pub fn snapshot(&mut self, state: &mut RecurrentState, hashes: &[BlockHash]) {
        let is_provisional = !state.stops.contains(&(hashes.len() * BLOCK));
        let Some(&hash) = hashes.last() else { return };
        let superseded = state.latest.take().filter(|old| self.snapshots.get(old).is_some_and(|it| it.is_provisional));
        self.empty.extend(superseded.and_then(|old| self.snapshots.remove(&old)).map(|snapshot| snapshot.slot));

        if !self.snapshots.contains_key(&hash) {
            let is_pinned = self.pins.contains_key(&hash);
            let slot =
                self.take(|(other, is_other_pinned)| is_pinned || !(is_other_pinned || state.lasting.contains(other)));
            self.copy(state.slot, slot);
            self.snapshots.extend(slot.map(|slot| (hash, Snapshot { slot, used_at: 0, is_provisional })));
        }
        if is_provisional {
            state.latest = Some(hash);
            self.touch(hash);
        } else {
            state.lasting.push(hash);
        }
        self.keep_lasting(state);
    }

    /// The states of new beams, each of which continues one of `old`. A beam's first child takes over its slot.
    pub fn fork(&mut self, mut old: Vec<RecurrentState>, parents: &[usize]) -> Vec<RecurrentState> {
        let slots = Vec::from_iter(old.iter().map(|state| state.slot));
        // These go first, since the search may have no other slots.
        (0..old.len()).filter(|beam| !parents.contains(beam)).for_each(|beam| self.free(&mut old[beam]));
        let child = |&parent: &usize| {
            let mut state = std::mem::take(&mut old[parent]);
            state.slot = state.slot.or_else(|| self.take(|_| true));
            self.copy(slots[parent], state.slot);
            state
        };
        parents.iter().map(child).collect()
    }

    /// Takes up to `count` slots for draft tokens, and returns how many there were. Only the first `planned` may evict a
    /// snapshot, so that the prefix cache keeps as many as it would without speculation.
    pub fn reserve_drafts(&mut self, state: &mut RecurrentState, count: usize, planned: usize) -> usize {
        let lasting = &state.lasting;
        let take = |index| self.take(|(hash, is_pinned)| index < planned && !is_pinned && !lasting.contains(hash));
        state.draft_slots.extend((0..count).map_while(take));
        state.draft_slots.len()
    }

    /// The state becomes that after its first draft token.
    pub fn accept_draft(&mut self, state: &mut RecurrentState) {
        self.empty.extend(std::mem::replace(&mut state.slot, state.draft_slots.pop_front()));
    }

    /// Frees the slots of all its draft tokens but the first `count`.
    pub fn truncate_drafts(&mut self, state: &mut RecurrentState, count: usize) {
        self.empty.extend(state.draft_slots.drain(count.min(state.draft_slots.len())..));
    }

    /// Its snapshots stay, and count as just used.
    pub fn free(&mut self, state: &mut RecurrentState) {
        let mut state = std::mem::take(state);
        self.truncate_drafts(&mut state, 0);
        self.empty.extend(state.slot);
        state.latest.and_then(|hash| self.keep(hash));
        self.keep_lasting(&state);
        self.pin(&mut state, &[]);
    }

    /// An empty slot, or else that of a snapshot. `may_evict` gets its hash, and whether it is pinned.
    fn take(&mut self, may_evict: impl Fn((&BlockHash, bool)) -> bool) -> Option<u32> {
        self.empty.pop().or_else(|| {
            let candidates = self.snapshots.keys().map(|hash| (hash, self.pins.contains_key(hash)));
            let order = |(hash, is_pinned): &(&BlockHash, bool)| (*is_pinned, self.snapshots[*hash].used_at);
            let victim = *candidates.filter(|candidate| may_evict(*candidate)).min_by_key(order)?.0;
            self.snapshots.remove(&victim).map(|snapshot| snapshot.slot)
        })
    }

    fn copy(&mut self, from: Option<u32>, to: Option<u32>) {
        self.copies.extend(from.zip(to).filter(|(from, to)| from != to).map(<[u32; 2]>::from));
    }

    fn touch(&mut self, hash: BlockHash) -> Option<&mut Snapshot> {
        self.clock += 1;
        let snapshot = self.snapshots.get_mut(&hash)?;
        snapshot.used_at = self.clock;
        Some(snapshot)
    }

    /// Marks a snapshot as just used and no longer provisional, and returns its slot.
    fn keep(&mut self, hash: BlockHash) -> Option<u32> {
        let snapshot = self.touch(hash)?;
        snapshot.is_provisional = false;
        Some(snapshot.slot)
    }

    /// The ends go first, so that a prefix stays cached longer than its continuations.
    fn keep_lasting(&mut self, state: &RecurrentState) {
        for hash in state.lasting.iter().rev() {
            self.keep(*hash);
        }
    }
}
