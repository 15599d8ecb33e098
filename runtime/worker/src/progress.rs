use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What the ranks report while a command runs, so that slow work can be told from a hang.
#[derive(Default)]
pub struct Progress {
    heartbeats: AtomicU64,
    /// Those of other processes' ranks. They are not passed on, or two members would keep each other's count rising.
    remote_heartbeats: AtomicU64,
    loaded_bytes: AtomicU64,
}

impl Progress {
    pub fn heartbeat(&self) {
        self.heartbeats.fetch_add(1, Relaxed);
    }

    pub fn add_loaded_bytes(&self, bytes: u64) {
        self.loaded_bytes.fetch_add(bytes, Relaxed);
        self.heartbeat();
    }

    pub fn remote_heartbeat(&self) {
        self.remote_heartbeats.fetch_add(1, Relaxed);
    }

    pub fn heartbeats(&self) -> u64 {
        self.own_heartbeats() + self.remote_heartbeats.load(Relaxed)
    }

    pub fn own_heartbeats(&self) -> u64 {
        self.heartbeats.load(Relaxed)
    }

    /// Of weights, by all ranks together.
    pub fn loaded_bytes(&self) -> u64 {
        self.loaded_bytes.load(Relaxed)
    }
}
