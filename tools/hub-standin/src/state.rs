//! What the server and the test that drives it share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::catalog::Catalog;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    /// The hub answers with this status, such as 429 or 500.
    Status(u16),
    /// The hub answers 429 for this many seconds, to any request with the same token, and says so in `RateLimit`.
    RateLimit(u64),
    /// The storage host answers with this status, as it does with 403 to an expired link.
    StorageStatus(u16),
    /// The hub's answer carries this header in place of the true one.
    Header(&'static str, String),
    /// The connection closes after this many bytes of the body.
    CutAfter(u64),
    /// The connection stays open, but silent, after this many bytes of the body.
    StallAfter(u64),
    /// The whole file comes with status 200, whatever range was asked for.
    IgnoreRange,
    /// The body starts at this offset with status 206, whatever range was asked for.
    RangeFrom(u64),
    /// The first byte of the body is wrong.
    Corrupt,
    /// Both `Corrupt` and `StallAfter`.
    CorruptAndStallAfter(u64),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub to_storage: bool,
    pub token: Option<String>,
    /// Where the `Range` header asked to start.
    pub offset: Option<u64>,
    /// The last byte that it asked for, unless that was the rest of the file.
    pub last: Option<u64>,
}

#[derive(Default)]
pub struct State {
    pub catalog: Catalog,
    pub faults: Vec<(String, Fault)>,
    /// The status with which all requests for a repository are answered.
    pub outages: HashMap<String, u16>,
    pub requests: Vec<Request>,
    /// When each token may send requests again.
    pub rate_limits: HashMap<Option<String>, Instant>,
    pub is_simple_mirror: bool,
    pub storage_port: u16,
}

impl State {
    pub fn take_fault(&mut self, file: &str, applies: fn(&Fault) -> bool) -> Option<Fault> {
        let index = self.faults.iter().position(|(target, fault)| target == file && applies(fault))?;
        Some(self.faults.remove(index).1)
    }
}

#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<State>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
