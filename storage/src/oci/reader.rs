//! A blob as a blocking reader, which is what the archive and compression libraries take.

use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures::TryStreamExt;
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::error::{ErrorKind, Result};
use crate::store::{self, Object, Store};

/// Enough for a member's headers, and for the next ones if it is small.
const WINDOW_BYTES: u64 = 16 << 10;

/// Requests only what is read.
pub struct Seekable {
    store: Arc<dyn Store>,
    blob: Object,
    position: u64,
    /// What has been fetched from `position` on.
    window: Bytes,
    requests_left: u64,
}

impl Seekable {
    pub fn new(store: Arc<dyn Store>, blob: Object, max_requests: u64) -> Self {
        Self { store, blob, position: 0, window: Bytes::new(), requests_left: max_requests }
    }
}

impl Read for Seekable {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.window.is_empty() && self.position < self.blob.size {
            let too_many = || io::Error::other(ErrorKind::NeedsPod.because("a layer has too many members"));
            self.requests_left = self.requests_left.checked_sub(1).ok_or_else(too_many)?;
            let range = self.position..self.blob.size.min(self.position + WINDOW_BYTES);
            let window = Handle::current().block_on(store::read(&*self.store, &self.blob, range, Default::default()));
            self.window = window.map_err(io::Error::other)?;
        }
        let count = (&mut self.window).reader().read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Seekable {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.blob.size.checked_add_signed(step),
        };
        let position = position.ok_or(io::ErrorKind::InvalidInput)?;
        let step = position.checked_sub(self.position).unwrap_or(u64::MAX);
        self.window.advance(step.min(self.window.len() as u64) as usize);
        self.position = position;
        Ok(position)
    }
}

/// Reads what [`send`] sends.
pub struct Received {
    parts: mpsc::Receiver<Bytes>,
    part: Bytes,
}

pub fn channel() -> (mpsc::Sender<Bytes>, Received) {
    let (sender, parts) = mpsc::channel(1);
    (sender, Received { parts, part: Bytes::new() })
}

impl Read for Received {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.part.is_empty() {
            let Some(part) = self.parts.blocking_recv() else { return Ok(0) };
            self.part = part;
        }
        (&mut self.part).reader().read(buffer)
    }
}

/// Sends all of `blob` in order, from ranges that are read in parallel, and checks its digest. It stops early if the
/// reader does.
pub async fn send(store: &dyn Store, blob: &Object, sender: mpsc::Sender<Bytes>, on_part: impl Fn(u64)) -> Result<()> {
    let mut parts = store::stream(store, blob, 0..blob.size).await?;
    let mut hash = Sha256::new();
    while let Some(part) = parts.try_next().await? {
        hash.update(&part);
        on_part(part.len() as u64);
        if sender.send(part).await.is_err() {
            return Ok(());
        }
    }
    blob.verify(hash)
}
