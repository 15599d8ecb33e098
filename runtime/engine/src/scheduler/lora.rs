//! Who is admitted next, when there are more adapters than slots.
//!
//! A group whose adapter can get no slot is passed over, so that it holds up neither the base model nor other adapters.
//! For each adapter that waits so, one slot is closed to all who come later in line, and is free once its groups end.
//! That is the slot which has gone longest without an admission, so it stays the same one until then.

use super::Scheduler;

impl<T> Scheduler<T> {
    /// The place in `waiting` of the first group that has no adapter, or can have a slot for it.
    pub(super) fn next_to_admit(&self) -> Option<usize> {
        let mut without_slot = Vec::new();
        self.waiting.iter().position(|group| {
            let Some(adapter) = group.lora else { return true };
            let slot = self.lora_slots.find(adapter);
            if slot.is_none() && !without_slot.contains(&adapter) {
                without_slot.push(adapter);
            }
            slot.is_some_and(|slot| self.lora_slots.older_than(slot) >= without_slot.len())
        })
    }
}
