//! Fills a file's parts over several connections, with retries.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::{Instant, timeout, timeout_at};

use crate::error::{Error, blocking};
use crate::growing::GrowingFile;
use crate::remote::{Body, ByteStream, ReadError, RemoteFile};
use crate::retry::{Backoff, RetryPolicy};

const MAX_CONNECTIONS: usize = 16;
/// A connection writes once it has so much, or has held bytes for `WRITE_DELAY`. TLS gives only 16 KiB at a time.
const WRITE_BYTES: usize = 256 << 10;
const WRITE_DELAY: Duration = Duration::from_millis(50);

/// Shared by all downloads of the process, which bounds their memory. It is fair, so files take turns.
static CONNECTIONS: Semaphore = Semaphore::const_new(MAX_CONNECTIONS);

/// What is left of the parts that one connection has claimed, in the file's order.
type Claimed = VecDeque<Range<u64>>;

/// Why a transfer ends before the file is complete.
pub enum Stop {
    Failed(Error),
    /// The server has sent more than it announced.
    TooLong,
}

enum Failure {
    Stop(Stop),
    Read(ReadError),
    Interrupted(String),
}

pub struct Transfer<'a> {
    remote: &'a dyn RemoteFile,
    file: &'a Arc<GrowingFile>,
    path: &'a Path,
    policy: RetryPolicy,
    on_write: &'a (dyn Fn() + Sync),
    /// Only one connection is used until this is set, or each might be sent the whole file.
    takes_ranges: watch::Sender<bool>,
    /// Keeps the file to one place in the queue for connections.
    turn: Mutex<()>,
}

impl<'a> Transfer<'a> {
    pub fn new(
        remote: &'a dyn RemoteFile,
        file: &'a Arc<GrowingFile>,
        path: &'a Path,
        policy: RetryPolicy,
        on_write: &'a (dyn Fn() + Sync),
    ) -> Self {
        Self { remote, file, path, policy, on_write, takes_ranges: watch::Sender::new(false), turn: Mutex::new(()) }
    }

    pub async fn run(&self) -> Result<(), Stop> {
        let connection = async |index| {
            if index > 0 {
                self.takes_ranges.subscribe().wait_for(|takes_ranges| *takes_ranges).await.ok();
            }
            self.fetch_parts().await?;
            // No part is left, so the others may stop waiting.
            self.takes_ranges.send_replace(true);
            Ok(())
        };
        FuturesUnordered::from_iter((0..MAX_CONNECTIONS).map(connection)).try_collect().await
    }

    async fn fetch_parts(&self) -> Result<(), Stop> {
        loop {
            let turn = self.turn.lock().await;
            if !self.file.has_unclaimed() {
                return Ok(());
            }
            let _permit = CONNECTIONS.acquire().await;
            let claimed = self.file.claim().into_iter().collect();
            drop(turn);
            self.fetch(claimed).await?;
        }
    }

    async fn fetch(&self, mut claimed: Claimed) -> Result<(), Stop> {
        let (mut backoff, name) = (Backoff::new(self.policy), self.remote.name());
        while let Some(first) = claimed.front().cloned() {
            let outcome = self.request(first.clone(), &mut claimed).await;
            if claimed.front() != Some(&first) {
                backoff = Backoff::new(self.policy);
            }
            let (error, retry_after) = match outcome {
                Ok(()) => continue,
                Err(Failure::Stop(stop)) => return Err(stop),
                Err(Failure::Read(error)) if error.is_transient => (Error::Remote(error.cause), error.retry_after),
                Err(Failure::Read(error)) => return Err(Stop::Failed(Error::Remote(error.cause))),
                Err(Failure::Interrupted(cause)) => (Error::Interrupted { name: name.clone(), cause }, None),
            };
            let Some(pause) = backoff.next_pause(retry_after) else { return Err(Stop::Failed(error)) };
            let cause = if let Error::Interrupted { cause, .. } = error { cause } else { error.to_string() };
            tracing::warn!("resuming {name} in {pause:?}: {cause}");
            tokio::time::sleep(pause).await;
        }
        Ok(())
    }

    /// Asks for `range`, which is the first of `claimed`, and takes what arrives off `claimed`.
    async fn request(&self, range: Range<u64>, claimed: &mut Claimed) -> Result<(), Failure> {
        // A source may need two requests, such as for a link and then for the bytes, and time each one itself.
        let body = timeout(self.policy.stall.saturating_mul(2), self.remote.read(range.clone())).await;
        match body.map_err(|_| self.stalled())?.map_err(Failure::Read)? {
            Body::Range(stream) => {
                self.takes_ranges.send_replace(true);
                self.receive(stream, range, claimed).await
            }
            Body::Whole(stream) => {
                claimed.extend(std::iter::from_fn(|| self.file.claim()));
                claimed.make_contiguous().sort_by_key(|part| part.start);
                let end = claimed.back().map_or(range.end, |last| last.end);
                self.receive(stream, 0..end, claimed).await
            }
        }
    }

    /// `stream` should have the file's bytes in `range`.
    async fn receive(&self, mut stream: ByteStream, range: Range<u64>, claimed: &mut Claimed) -> Result<(), Failure> {
        let (mut offset, size) = (range.start, self.file.size());
        loop {
            let mut bytes = Vec::new();
            let has_more = self.collect(&mut stream, &mut bytes).await;
            let start = offset;
            offset += bytes.len() as u64;
            if size.is_some_and(|size| range.end == size && offset > size) {
                return Err(Failure::Stop(Stop::TooLong));
            }
            self.write(bytes, start, claimed).await.map_err(|error| Failure::Stop(Stop::Failed(error)))?;
            match (has_more, size) {
                // A response is read to its end, so that its connection can be used again.
                (Ok(true), _) if offset <= range.end => {}
                _ if offset >= range.end => return Ok(()),
                (Err(failure), _) => return Err(failure),
                (_, Some(size)) => {
                    return Err(Failure::Interrupted(format!("it sent only {} of {size} bytes", self.file.done())));
                }
                (_, None) if offset < self.file.done() => return Err(Failure::Stop(Stop::TooLong)),
                (_, None) => {
                    claimed.clear();
                    self.file.end_here();
                    return Ok(());
                }
            }
        }
    }

    /// Gathers the bytes of one write, which count even after an error. Returns whether the stream goes on.
    async fn collect(&self, stream: &mut ByteStream, bytes: &mut Vec<u8>) -> Result<bool, Failure> {
        let mut next = timeout(self.policy.stall, stream.next()).await.map_err(|_| self.stalled())?;
        let deadline = Instant::now() + WRITE_DELAY;
        while let Some(chunk) = next {
            bytes.extend_from_slice(&chunk.map_err(Failure::Read)?);
            if bytes.len() >= WRITE_BYTES {
                return Ok(true);
            }
            let Ok(following) = timeout_at(deadline, stream.next()).await else { return Ok(true) };
            next = following;
        }
        Ok(false)
    }

    /// Writes those of `bytes` that are in the claimed parts. They start at `start` in the file.
    async fn write(&self, bytes: Vec<u8>, start: u64, claimed: &mut Claimed) -> Result<(), Error> {
        let (end, bytes) = (start + bytes.len() as u64, Arc::new(bytes));
        while let Some(part) = claimed.front_mut().filter(|part| part.start < end) {
            let (file, bytes, from, to) = (self.file.clone(), bytes.clone(), part.start, part.end.min(end));
            blocking(self.path, move || file.write(&bytes[(from - start) as usize..(to - start) as usize], from))
                .await?;
            part.start = to;
            if part.is_empty() {
                claimed.pop_front();
            }
            (self.on_write)();
        }
        Ok(())
    }

    fn stalled(&self) -> Failure {
        Failure::Interrupted(format!("nothing arrived for {:?}", self.policy.stall))
    }
}
