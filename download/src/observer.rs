//! What a download tells the one who waits for it.

use std::sync::Arc;

use crate::growing::GrowingFile;

pub trait Observer: Sync {
    /// In bytes. `done` falls if the download has to start again.
    fn progress(&self, done: u64, total: Option<u64>);

    /// This process has begun to write the file. A second call means that the first one's bytes were damaged.
    fn started(&self, _file: Arc<GrowingFile>) {}

    /// Another process has taken over the file that was started, so what was read of it may be wrong.
    fn taken_over(&self) {}
}

impl<F: Fn(u64, Option<u64>) + Sync> Observer for F {
    fn progress(&self, done: u64, total: Option<u64>) {
        self(done, total);
    }
}
