//! Which adapter has which slot on the device. An adapter keeps its slot until that is the least recently used, and
//! another needs it.

/// Tells an adapter from all others that the process has had, also from earlier ones of the same name.
pub type LoraId = u64;

pub struct LoraSlots {
    slots: Vec<Slot>,
    clock: u64,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    adapter: Option<LoraId>,
    holders: usize,
    /// When it last got a holder.
    acquired: u64,
}

impl LoraSlots {
    pub fn new(count: usize) -> Self {
        Self { slots: vec![Slot::default(); count], clock: 0 }
    }

    /// Of each slot.
    pub fn adapters(&self) -> impl Iterator<Item = Option<LoraId>> {
        self.slots.iter().map(|slot| slot.adapter)
    }

    /// The adapter's own slot, or else one that nobody holds.
    pub fn find(&self, adapter: LoraId) -> Option<u32> {
        let own = self.slots.iter().position(|slot| slot.adapter == Some(adapter));
        let idle = (0..self.slots.len()).filter(|slot| self.slots[*slot].holders == 0);
        own.or_else(|| idle.min_by_key(|slot| self.slots[*slot].acquired)).map(|slot| slot as u32)
    }

    pub fn acquire(&mut self, adapter: LoraId) -> Option<u32> {
        let index = self.find(adapter)?;
        self.clock += 1;
        let slot = &mut self.slots[index as usize];
        *slot = Slot { adapter: Some(adapter), holders: slot.holders + 1, acquired: self.clock };
        Some(index)
    }

    pub fn release(&mut self, slot: u32) {
        self.slots[slot as usize].holders -= 1;
    }

    /// How many slots were last acquired before this one.
    pub fn older_than(&self, slot: u32) -> usize {
        self.slots.iter().filter(|other| other.acquired < self.slots[slot as usize].acquired).count()
    }
}
