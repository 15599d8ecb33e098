//! Stopping without a failed request.
//!
//! HTTP/1.1 cannot warn an idle client, and closing its connection fails a request that it is just sending. So a
//! draining server goes on answering, with `Connection: close`, and gives idle connections some time to come back.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

/// How long a drain waits for an idle connection, and takes new ones. httpx, which the SDKs of OpenAI and Anthropic
/// use, gives up an idle connection after 5 s.
pub const LINGER: Duration = Duration::from_secs(6);

/// Holds when the drain began. Each receiver is a [`DrainGuard`].
#[derive(Clone, Default)]
pub struct Drain(watch::Sender<Option<Instant>>);

/// The drain does not end while one of these exists.
pub struct DrainGuard(watch::Receiver<Option<Instant>>);

/// Marks a request on a connection that the drain does not wait for.
#[derive(Clone)]
pub struct TooLate;

impl Drain {
    /// Begins the drain, and resolves when the last guard has gone.
    pub async fn run(&self) {
        self.0.send_replace(Some(Instant::now()));
        self.0.closed().await;
    }

    pub fn has_begun(&self) -> bool {
        self.0.borrow().is_some()
    }

    /// Only for a while, or a steady flow of clients would keep the drain from ending.
    pub fn takes_connections(&self) -> bool {
        self.0.borrow().is_none_or(|began| began.elapsed() < LINGER)
    }

    pub fn guard(&self) -> DrainGuard {
        DrainGuard(self.0.subscribe())
    }
}

impl DrainGuard {
    pub async fn begun(&mut self) {
        let _ = self.0.wait_for(Option::is_some).await;
    }
}
