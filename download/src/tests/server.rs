use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tokio::sync::watch;

use crate::error::Error;
use crate::observer::Observer;
use crate::remote::{Body, ReadError, RemoteFile};
use crate::retry::RetryPolicy;

pub const MIB: u64 = 1 << 20;
const CHUNK_BYTES: u64 = 100_000;

/// Tests that hold several connections take turns, because a process has only so many.
pub static MANY_CONNECTIONS: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

pub enum Fault {
    CutAfter(u64),
    Corrupt,
    Permanent,
}

pub struct Server {
    pub bytes: Bytes,
    pub size: Option<u64>,
    pub sha256: Option<String>,
    pub ignores_ranges: bool,
    /// Each is used once, from the last to the first.
    pub faults: Mutex<Vec<Fault>>,
    /// Chunks that start in this range are held back.
    pub held: watch::Sender<Range<u64>>,
    pub requests: watch::Sender<Vec<Range<u64>>>,
}

impl Server {
    pub fn new(size: u64) -> Self {
        let bytes = Vec::from_iter(0..251).repeat(size as usize / 251 + 1);
        let bytes = Bytes::from(bytes).slice(..size as usize);
        let sha256 = Some(format!("{:x}", Sha256::digest(&bytes)));
        let (faults, held, requests) = Default::default();
        Self { bytes, size: Some(size), sha256, ignores_ranges: false, faults, held, requests }
    }

    pub fn with_faults(self, faults: impl IntoIterator<Item = Fault, IntoIter: DoubleEndedIterator>) -> Self {
        Self { faults: Mutex::new(faults.into_iter().rev().collect()), ..self }
    }

    pub fn starts(&self) -> Vec<u64> {
        self.requests.borrow().iter().map(|range| range.start).collect()
    }

    pub async fn await_requests(&self, count: usize) {
        self.requests.subscribe().wait_for(|requests| requests.len() >= count).await.unwrap();
    }

    pub async fn download(&self, path: &Path) -> Result<(), Error> {
        self.download_observed(path, &|_, _| ()).await
    }

    pub async fn download_observed(&self, path: &Path, observer: &dyn Observer) -> Result<(), Error> {
        crate::cached::download(self, path, policy(), observer).await
    }

    pub async fn assert_arrives(&self, path: &Path) {
        self.download(path).await.unwrap();
        assert!(fs::read(path).unwrap() == self.bytes, "the file differs from the server's");
    }
}

impl RemoteFile for Server {
    fn name(&self) -> String {
        "the file".to_owned()
    }

    fn size(&self) -> Option<u64> {
        self.size
    }

    fn sha256(&self) -> Option<&str> {
        self.sha256.as_deref()
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Body, ReadError>> {
        self.requests.send_modify(|requests| requests.push(range.clone()));
        let length = self.bytes.len() as u64;
        let Range { start, end } = if self.ignores_ranges { 0..length } else { range.start..range.end.min(length) };
        let mut body = self.bytes.slice(start as usize..end as usize).to_vec();
        let mut cut = None;
        match self.faults.lock().unwrap().pop() {
            Some(Fault::Permanent) => return async { Err(ReadError::permanent("it was replaced")) }.boxed(),
            Some(Fault::CutAfter(bytes)) => {
                body.truncate(bytes as usize);
                cut = Some(Err(ReadError::transient("it was cut")));
            }
            Some(Fault::Corrupt) => body[0] ^= 1,
            None => {}
        }
        let (held, chunks) = (self.held.subscribe(), body.chunks(CHUNK_BYTES as usize).map(Bytes::copy_from_slice));
        let chunks = Vec::from_iter((start..).step_by(CHUNK_BYTES as usize).zip(chunks));
        let send = move |(offset, chunk)| {
            let mut held = held.clone();
            async move { held.wait_for(|held| !held.contains(&offset)).await.map(|_| chunk).map_err(ReadError::permanent) }
        };
        let stream = stream::iter(chunks).then(send).chain(stream::iter(cut)).boxed();
        async { Ok(if self.ignores_ranges { Body::Whole(stream) } else { Body::Range(stream) }) }.boxed()
    }
}

pub fn policy() -> RetryPolicy {
    RetryPolicy { attempts: 3, first_pause: Duration::from_millis(1), ..RetryPolicy::default() }
}

/// An empty cache, and the path of the file in it.
pub fn cache() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("blobs/file");
    (folder, path)
}

pub fn names_beside(path: &Path) -> Vec<String> {
    let entries = fs::read_dir(path.parent().unwrap()).unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}
