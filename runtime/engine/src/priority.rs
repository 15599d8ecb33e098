//! Scheduling priorities for work that must not slow the engine.

use serde::{Deserialize, Serialize};

const LOW_NICENESS: i32 = 10;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Priority {
    Normal,
    /// For work that is brief, and must get on even when the cores are busy.
    Low,
    /// Linux's `SCHED_IDLE`. Niceness is not enough for long work: the kernel may leave that a core of its own, and put
    /// two compute threads on another.
    Idle,
}

impl Priority {
    /// Applies to this thread, and those that it starts. If a sandbox forbids it, the work is still done.
    #[allow(unsafe_code, reason = "std has no scheduling calls")]
    pub fn apply(self) {
        if let Self::Normal = self {
            return;
        }
        // SAFETY: It takes only integers. On Linux, 0 means the calling thread.
        unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, LOW_NICENESS) };
        if let Self::Idle = self {
            // SAFETY: The parameter outlives the call, which only reads it.
            unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &libc::sched_param { sched_priority: 0 }) };
        }
    }
}
