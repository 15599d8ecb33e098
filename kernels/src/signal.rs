//! A condition variable that spins before it sleeps.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Longer than the gaps within a step, and short enough that an idle server sleeps at once.
const SPIN_TIME: Duration = Duration::from_millis(1);
const SPINS_PER_YIELD: usize = 32;

/// Waits by polling at first, since waking a thread takes longer than most ops of a decode step.
#[derive(Default)]
pub(crate) struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Signal {
    /// `ready` must read `SeqCst` atomics, and whoever changes them must then call [`notify`](Self::notify).
    pub fn wait_until(&self, ready: impl Fn() -> bool) {
        let start = Instant::now();
        while start.elapsed() < SPIN_TIME {
            for _ in 0..SPINS_PER_YIELD {
                if ready() {
                    return;
                }
                std::hint::spin_loop();
            }
            // With more threads than cores, the one that we wait for may need this core.
            std::thread::yield_now();
        }
        self.sleepers.fetch_add(1, SeqCst);
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.wake.wait_while(guard, |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    pub fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            // Taking the lock waits out a sleeper that has checked `ready` but is not yet asleep.
            drop(self.lock.lock());
            self.wake.notify_all();
        }
    }
}
