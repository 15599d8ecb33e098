//! What the gateway takes on. `docs/gateway.md` lists these.

use std::time::Duration;

/// A request's line and headers together. A connection's buffer grows to this with a large body, and stays so.
pub const HEADER_BYTES: usize = 16 << 10;
/// How long a client may take to begin its first request, to send a body, or to go without reading its answer.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
/// Google's load balancers keep a connection for 600 s, and the server must outlast them.
pub const KEEP_ALIVE: Duration = Duration::from_secs(620);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connections: usize,
    /// For all bodies together. Each is kept until a pod begins to answer, so that it can be sent again. One model gets
    /// half of this.
    pub body_memory_bytes: usize,
    /// Requests that wait for a pod. One model gets a quarter of these.
    pub waiting: usize,
    /// How long one may wait.
    pub wait: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { connections: 10_000, body_memory_bytes: 256 << 20, waiting: 1024, wait: Duration::from_secs(600) }
    }
}

impl Limits {
    pub(crate) fn waiting_per_model(&self) -> usize {
        self.waiting.div_ceil(4)
    }

    pub(crate) fn body_memory_per_model(&self) -> usize {
        self.body_memory_bytes / 2
    }
}
