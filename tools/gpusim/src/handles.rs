//! Opaque handles. They are numbers that are never reused, so a stale or foreign one is simply not found.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::status::{Error, Result, Status};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(usize);

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn unique() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        Self(NEXT.fetch_add(16, Ordering::Relaxed))
    }
}

impl Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

pub struct Table<T> {
    /// What a valid handle is, for the error: "a stream of the current context".
    description: &'static str,
    entries: Mutex<BTreeMap<Handle, Arc<T>>>,
}

impl<T> Table<T> {
    pub const fn new(description: &'static str) -> Self {
        Self { description, entries: Mutex::new(BTreeMap::new()) }
    }

    pub fn insert(&self, value: T) -> Handle {
        let handle = Handle::unique();
        self.entries.lock().insert(handle, Arc::new(value));
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<Arc<T>> {
        self.entries.lock().get(&handle).cloned().ok_or_else(|| self.unknown(handle))
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.entries.lock().values().cloned().collect()
    }

    pub fn remove(&self, handle: Handle) -> Result<Arc<T>> {
        self.entries.lock().remove(&handle).ok_or_else(|| self.unknown(handle))
    }

    fn unknown(&self, handle: Handle) -> Error {
        Status::InvalidHandle.because(format_args!("{handle} is not {}", self.description))
    }
}
