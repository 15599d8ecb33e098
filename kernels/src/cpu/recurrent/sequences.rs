//! A step's sequences, as [`StateSlots`](crate::StateSlots) lists them.

use std::ops::Range;

use crate::NO_SLOT;

pub(super) struct Sequence {
    pub tokens: Range<usize>,
    /// Its row of the states, unless it only pads the batch.
    pub slot: Option<usize>,
    /// Whether it starts from zeros, whatever its slot holds.
    pub is_new: bool,
}

/// Those that have tokens. No two share a token or a slot, so threads may take one each.
pub(super) fn sequences(positions: &[u32], starts: &[u32], slots: &[u32]) -> Vec<Sequence> {
    let mut taken: Vec<u32> = slots.iter().copied().filter(|slot| *slot != NO_SLOT).collect();
    taken.sort_unstable();
    assert!(starts.is_sorted() && taken.is_sorted_by(|a, b| a < b), "sequences must not share tokens or slots");
    let ranges = starts.windows(2).map(|bounds| bounds[0] as usize..bounds[1] as usize);
    let sequence = |(tokens, &slot): (Range<usize>, &u32)| Sequence {
        is_new: slot == NO_SLOT || positions[tokens.start] == 0,
        slot: (slot != NO_SLOT).then_some(slot as usize),
        tokens,
    };
    ranges.zip(slots).filter(|(tokens, _)| !tokens.is_empty()).map(sequence).collect()
}
