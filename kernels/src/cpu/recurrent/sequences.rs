//! A step's sequences, as [`StateSlots`](crate::StateSlots) lists them.

use std::ops::Range;

use crate::{CONTINUES, NO_SLOT};

pub(super) struct Sequence {
    pub tokens: Range<usize>,
    /// Its row of the states, unless it only pads the batch.
    pub slot: Option<usize>,
    /// Whether it starts from zeros, whatever its slot holds.
    pub is_new: bool,
    /// The slots of the draft tokens that follow `tokens`, one for each.
    pub drafts: Vec<usize>,
}

impl Sequence {
    /// Each draft token, with the slot of the state before it, and its own.
    pub fn draft_tokens(&self) -> impl Iterator<Item = (usize, [usize; 2])> {
        let slots = self.slot.iter().chain(&self.drafts).zip(&self.drafts);
        (self.tokens.end..).zip(slots.map(|(before, own)| [*before, *own]))
    }
}

/// Those that have tokens. No two share a token or a slot, so threads may take one each.
pub(super) fn sequences(positions: &[u32], starts: &[u32], slots: &[u32]) -> Vec<Sequence> {
    let mut sequences: Vec<Sequence> = Vec::new();
    let ranges = starts.windows(2).map(|bounds| bounds[0] as usize..bounds[1] as usize);
    for (tokens, &slot) in ranges.zip(slots).filter(|(tokens, _)| !tokens.is_empty()) {
        match sequences.last_mut().filter(|_| (CONTINUES..NO_SLOT).contains(&slot)) {
            Some(before) => before.drafts.push((slot - CONTINUES) as usize),
            None => sequences.push(Sequence {
                is_new: slot == NO_SLOT || positions[tokens.start] == 0,
                slot: (slot != NO_SLOT).then_some(slot as usize),
                tokens,
                drafts: Vec::new(),
            }),
        }
    }
    let owners = sequences.iter().enumerate();
    let mut taken =
        Vec::from_iter(owners.flat_map(|(at, own)| own.slot.iter().chain(&own.drafts).map(move |slot| (*slot, at))));
    taken.sort_unstable();
    let is_shared = taken.windows(2).any(|pair| pair[0].0 == pair[1].0 && pair[0].1 != pair[1].1);
    assert!(starts.is_sorted() && !is_shared, "sequences must not share tokens or slots");
    sequences
}
