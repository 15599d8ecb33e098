//! Room for draft tokens in a step, and what becomes of them.
//!
//! They take only what is spare, and preempt nobody. An accepted one is committed like any other token, and until then
//! the prefix cache knows nothing of it.

use std::ops::Range;

use super::{Chunk, Scheduler};

/// `group` is a place among the running groups. Only a lone sequence speculates.
impl<T> Scheduler<T> {
    /// Takes the blocks and the states for up to `count` tokens after a decode that has just been scheduled. Returns how
    /// many there is room for. `planned` is how many of the states that the plan set aside for drafts are still free.
    pub fn reserve_drafts(&mut self, group: usize, count: usize, planned: usize) -> usize {
        let sequence = &mut self.running[group].sequences[0];
        let start = sequence.tokens.len();
        let count =
            self.states.as_mut().map_or(count, |states| states.reserve_drafts(&mut sequence.state, count, planned));
        let fits =
            |count: &usize| self.blocks.allocate_slots(&mut sequence.tables, start..start + count, &mut Vec::new());
        let count = (1..=count).rfind(fits).unwrap_or(0);
        self.states.iter_mut().for_each(|states| states.truncate_drafts(&mut sequence.state, count));
        count
    }

    /// There must be [room](Self::reserve_drafts) for them. Any more is given back.
    pub fn set_drafts(&mut self, group: usize, drafts: Vec<u32>) {
        let sequence = &mut self.running[group].sequences[0];
        sequence.drafts = drafts.into();
        self.keep_room(group, self.running[group].sequences[0].tokens.len());
    }

    /// The sequence's last token has turned out to be its first draft token, which the step has computed too.
    pub fn accept_draft(&mut self, group: usize) {
        let sequence = &mut self.running[group].sequences[0];
        let positions = sequence.uncomputed();
        sequence.drafts.pop_front();
        // The draft model has keys for every token that it drafted but the last.
        if !sequence.drafts.is_empty() {
            self.blocks.set_draft_keys(&sequence.tables, positions.clone());
        }
        self.states.iter_mut().for_each(|states| states.accept_draft(&mut sequence.state));
        self.commit(&[Chunk { group, sequence: 0, positions, logits: 1 }], |_| false);
    }

    /// Rolls back whatever has not been accepted.
    pub fn reject_drafts(&mut self, group: usize) {
        let sequence = &mut self.running[group].sequences[0];
        sequence.drafts.clear();
        self.keep_room(group, self.running[group].sequences[0].computed);
    }

    /// How many of the sequence's tokens a draft model has its keys for.
    pub fn draft_keys(&self, group: usize) -> usize {
        self.blocks.draft_keys(&self.running[group].sequences[0].tables)
    }

    pub fn set_draft_keys(&mut self, group: usize, positions: Range<usize>) {
        self.blocks.set_draft_keys(&self.running[group].sequences[0].tables, positions);
    }

    /// For so many tokens, and for the draft tokens after them.
    fn keep_room(&mut self, group: usize, tokens: usize) {
        let sequence = &mut self.running[group].sequences[0];
        self.blocks.truncate(&mut sequence.tables, tokens + sequence.drafts.len());
        self.states.iter_mut().for_each(|states| states.truncate_drafts(&mut sequence.state, sequence.drafts.len()));
    }
}
