//! The host memory that requests share. A request reserves bytes before it allocates them.
//!
//! Nobody waits for memory, so there is no deadlock. Instead, as the budget fills, new large requests are refused
//! first, then new small ones, then connections, and last of all the requests that are already running.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

/// A small request keeps at most this much,
const SMALL_KEPT: usize = 256 << 10;
/// and has at most this much scratch memory.
const SMALL_SCRATCH: usize = 24 << 20;
const MUCH_RELEASED: usize = 16 << 20;

#[derive(Default)]
pub struct MemoryBudget {
    capacity: AtomicUsize,
    reserved: AtomicUsize,
    /// All that has ever been returned.
    released: AtomicUsize,
    much_released: Notify,
    exhausted: Notify,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum MemoryError {
    #[error("the server's memory for requests is in use; try again shortly")]
    Exhausted,
    #[error("it needs {} MiB of memory or more, and a request may have {} MiB", needed.div_ceil(1 << 20), limit >> 20)]
    TooLarge { needed: usize, limit: usize },
    #[error("the client has left")]
    Cancelled,
}

impl MemoryBudget {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity: capacity.into(), ..Self::default() })
    }

    pub fn capacity(&self) -> usize {
        self.capacity.load(Ordering::Relaxed)
    }

    pub fn resize(&self, capacity: usize) {
        self.capacity.store(capacity, Ordering::Relaxed);
    }

    pub fn reserved(&self) -> usize {
        self.reserved.load(Ordering::Relaxed)
    }

    /// The most that one request may hold.
    pub fn request_limit(&self) -> usize {
        self.capacity() / 16 * 12
    }

    pub fn reservation_for_connection(self: &Arc<Self>) -> Reservation {
        let reservation = self.reservation();
        reservation.usage().holder = Holder::Connection;
        reservation
    }

    /// An empty reservation, for a new request.
    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation(Arc::new(Shared { budget: self.clone(), usage: Mutex::default() }))
    }

    /// Resolves when enough has been returned for a [trim](crate::allocator::trim) to be worthwhile.
    pub async fn much_released(&self) {
        self.much_released.notified().await;
    }

    /// Resolves when something has been refused for lack of room.
    pub async fn exhausted(&self) {
        self.exhausted.notified().await;
    }

    fn release(&self, bytes: usize) {
        self.reserved.fetch_sub(bytes, Ordering::Relaxed);
        if self.released.fetch_add(bytes, Ordering::Relaxed) % MUCH_RELEASED + bytes >= MUCH_RELEASED {
            self.much_released.notify_one();
        }
    }
}

/// One request's or one connection's part of the budget. Its clones share it, and the last one returns it.
#[derive(Clone)]
pub struct Reservation(Arc<Shared>);

struct Shared {
    budget: Arc<MemoryBudget>,
    usage: Mutex<Usage>,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    kept: usize,
    scratch: usize,
    /// Reserved ahead, for `kept` to grow into.
    ahead: usize,
    holder: Holder,
    is_cancelled: bool,
}

#[derive(Clone, Copy, Default)]
enum Holder {
    #[default]
    NewRequest,
    Connection,
    RunningRequest,
}

impl Usage {
    fn reserved(&self) -> usize {
        self.kept.max(self.ahead).saturating_add(self.scratch)
    }

    /// How many sixteenths of the budget may be reserved in all, after this has grown.
    fn sixteenths(&self) -> usize {
        let is_small = self.kept.max(self.ahead) <= SMALL_KEPT && self.scratch <= SMALL_SCRATCH;
        match self.holder {
            Holder::NewRequest => 12 + usize::from(is_small),
            Holder::Connection => 14,
            Holder::RunningRequest => 15 + usize::from(is_small),
        }
    }
}

impl Reservation {
    pub fn grow(&self, bytes: usize) -> Result<(), MemoryError> {
        self.change(|usage| usage.kept = usage.kept.saturating_add(bytes))
    }

    pub fn shrink(&self, bytes: usize) {
        let _ = self.change(|usage| usage.kept = usage.kept.saturating_sub(bytes));
    }

    /// Reserves memory for one piece of work, until the result is dropped.
    pub fn scratch(&self, bytes: usize) -> Result<Scratch, MemoryError> {
        let mut scratch = Scratch { reservation: self.clone(), bytes: 0 };
        scratch.grow(bytes).map(|()| scratch)
    }

    /// Marks the request as running, and reserves `ahead` more bytes that it is then sure to get.
    pub fn start(&self, ahead: usize) -> Result<(), MemoryError> {
        self.change(|usage| usage.ahead = usage.kept.saturating_add(ahead))?;
        self.usage().holder = Holder::RunningRequest;
        Ok(())
    }

    /// Fails if `more` bytes could not be added even on an idle server.
    pub fn check_could_grow(&self, more: usize) -> Result<(), MemoryError> {
        self.check_limit(self.usage().kept.saturating_add(more))
    }

    /// Makes all later growth fail. Work reserves memory as it goes, so this stops it.
    pub fn cancel(&self) {
        self.usage().is_cancelled = true;
    }

    fn check_limit(&self, needed: usize) -> Result<(), MemoryError> {
        let limit = self.0.budget.request_limit();
        if needed > limit { Err(MemoryError::TooLarge { needed, limit }) } else { Ok(()) }
    }

    fn change(&self, edit: impl FnOnce(&mut Usage)) -> Result<(), MemoryError> {
        let (mut usage, budget) = (self.usage(), &self.0.budget);
        let mut changed = *usage;
        edit(&mut changed);
        let (before, after) = (usage.reserved(), changed.reserved());
        if after <= before {
            budget.release(before - after);
        } else if usage.is_cancelled {
            return Err(MemoryError::Cancelled);
        } else {
            self.check_limit(after)?;
            let most = budget.capacity() / 16 * changed.sixteenths();
            let add = |reserved: usize| Some(reserved + (after - before)).filter(|sum| *sum <= most);
            if budget.reserved.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_err() {
                budget.exhausted.notify_one();
                return Err(MemoryError::Exhausted);
            }
        }
        *usage = changed;
        Ok(())
    }

    fn usage(&self) -> MutexGuard<'_, Usage> {
        self.0.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let usage = self.usage.get_mut().unwrap_or_else(PoisonError::into_inner);
        self.budget.release(usage.reserved());
    }
}

#[must_use = "dropping it returns the memory"]
pub struct Scratch {
    reservation: Reservation,
    bytes: usize,
}

impl Scratch {
    pub fn grow(&mut self, bytes: usize) -> Result<(), MemoryError> {
        self.reservation.change(|usage| usage.scratch = usage.scratch.saturating_add(bytes))?;
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = self.reservation.change(|usage| usage.scratch -= self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{MemoryBudget, MemoryError};

    const MIB: usize = 1 << 20;

    #[test]
    fn large_requests_leave_room_for_small_ones_and_both_for_running_ones() {
        let budget = MemoryBudget::new(8 * MIB);
        let (large, running) = (budget.reservation(), budget.reservation());
        running.start(0).unwrap();
        assert_eq!(large.grow(7 * MIB), Err(MemoryError::TooLarge { needed: 7 * MIB, limit: 6 * MIB }));
        large.grow(6 * MIB).unwrap();
        assert_eq!(budget.reservation().grow(MIB / 2), Err(MemoryError::Exhausted));

        let small = || Some(budget.reservation()).filter(|own| own.grow(MIB / 4).is_ok());
        let all_small = Vec::from_iter(std::iter::from_fn(small));
        let connections = budget.reservation_for_connection();
        assert_eq!((all_small.len(), connections.grow(MIB / 2)), (2, Ok(())));
        assert_eq!((connections.grow(1), running.grow(MIB / 2)), (Err(MemoryError::Exhausted), Ok(())));
    }

    #[test]
    fn what_is_reserved_ahead_is_there_when_the_budget_is_spent() {
        let budget = MemoryBudget::new(8 * MIB);
        let (own, other) = (budget.reservation(), budget.reservation());
        own.start(3 * MIB).unwrap();
        other.start(0).and_then(|()| other.grow(9 * MIB / 2)).unwrap();
        assert_eq!((own.grow(3 * MIB), own.grow(1)), (Ok(()), Err(MemoryError::Exhausted)));
    }

    #[test]
    fn a_cancelled_request_gets_no_more() {
        let own = MemoryBudget::new(MIB).reservation();
        own.cancel();
        assert_eq!(own.scratch(1).err(), Some(MemoryError::Cancelled));
    }

    proptest! {
        #![proptest_config(shardwright_tests::fuzz::seeded())]

        #[test]
        fn the_budget_is_never_overspent_and_comes_back_whole(
            steps in prop::collection::vec((0..4usize, 0..6u8, prop_oneof![0..MIB, 0..8 * MIB, any::<usize>()]), 0..99),
        ) {
            let (budget, mut scratch) = (MemoryBudget::new(8 * MIB), Vec::new());
            let mut all = [(); 4].map(|()| budget.reservation());
            for (who, action, bytes) in steps {
                match action {
                    0 => _ = all[who].grow(bytes),
                    1 => all[who].shrink(bytes),
                    2 => scratch.extend(all[who].scratch(bytes)),
                    3 => drop(scratch.pop()),
                    4 => _ = all[who].start(bytes),
                    _ => all[who] = budget.reservation(),
                }
                prop_assert!(budget.reserved() <= budget.capacity());
            }
            drop((all, scratch));
            prop_assert_eq!(budget.reserved(), 0);
        }
    }
}
