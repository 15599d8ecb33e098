//! Counts the requests that are open, for the operator's autoscaler.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use shardwright_protocol::Load;

#[derive(Clone)]
pub struct OpenRequests(Arc<Mutex<Count>>);

struct Count {
    open: u32,
    last_ended: Instant,
}

/// Counts until it is dropped.
pub struct OpenRequest(OpenRequests);

impl Default for OpenRequests {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Count { open: 0, last_ended: Instant::now() })))
    }
}

impl OpenRequests {
    pub fn begin(&self) -> OpenRequest {
        self.lock().open += 1;
        OpenRequest(self.clone())
    }

    pub fn load(&self) -> Load {
        let count = self.lock();
        let idle_seconds = if count.open > 0 { 0 } else { count.last_ended.elapsed().as_secs() as u32 };
        Load { requests: count.open, idle_seconds }
    }

    fn lock(&self) -> MutexGuard<'_, Count> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut count = self.0.lock();
        *count = Count { open: count.open - 1, last_ended: Instant::now() };
    }
}
