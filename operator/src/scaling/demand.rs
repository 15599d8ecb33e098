//! The requests that the gateway holds for a model.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Clone, Default)]
pub struct Demand(Arc<Mutex<Count>>);

#[derive(Default)]
struct Count {
    waiting: u32,
    has_had_request: bool,
}

/// Counts until it is dropped.
pub struct WaitingRequest(Demand);

impl Demand {
    /// Also returns whether the request is news: the first since the autoscaler last looked.
    pub fn add(&self) -> (WaitingRequest, bool) {
        let mut count = self.lock();
        let is_news = count.waiting == 0 && !count.has_had_request;
        *count = Count { waiting: count.waiting + 1, has_had_request: true };
        (WaitingRequest(self.clone()), is_news)
    }

    /// The requests that wait, if there has been any since the last call.
    pub(super) fn take(&self) -> Option<u32> {
        let mut count = self.lock();
        (std::mem::take(&mut count.has_had_request) || count.waiting > 0).then_some(count.waiting)
    }

    fn lock(&self) -> MutexGuard<'_, Count> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for WaitingRequest {
    fn drop(&mut self) {
        self.0.lock().waiting -= 1;
    }
}
