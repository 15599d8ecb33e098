//! What S3 and a registry have in common: objects that never change under their key, and are read by ranges.

use std::collections::BTreeMap;
use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future, stream};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use shardwright_download::{Backoff, RetryPolicy};

use crate::error::{ErrorKind, Result};

const PART_BYTES: u64 = 4 << 20;
const CONNECTIONS: usize = 8;

/// What a server sends when it is asked for a range.
pub struct Answer {
    /// It has ignored the range, and sends the object from its first byte.
    pub is_whole: bool,
    pub body: BoxStream<'static, Result<Bytes>>,
}

impl Answer {
    /// The part of the body that is in `range` of the object, given that the body starts there or is whole.
    pub fn only(self, range: Range<u64>) -> BoxStream<'static, Result<Bytes>> {
        if !self.is_whole {
            return self.body;
        }
        let parts = self.body.scan(0, move |position: &mut u64, chunk| {
            let is_wanted = *position < range.end;
            let part = chunk.map(|chunk| {
                let index = |offset: u64| offset.saturating_sub(*position).min(chunk.len() as u64) as usize;
                let part = chunk.slice(index(range.start)..index(range.end));
                *position += chunk.len() as u64;
                part
            });
            future::ready(is_wanted.then_some(part))
        });
        parts.boxed()
    }
}

#[async_trait]
pub trait Store: Send + Sync {
    /// One attempt. `range` is not empty.
    async fn get(&self, object: &Object, range: Range<u64>) -> Result<Answer>;
}

/// An S3 object or an OCI blob.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Object {
    /// S3's key, or the blob's digest.
    pub key: String,
    pub size: u64,
    pub etag: Option<String>,
}

impl Object {
    /// The hash of its bytes, if it is a blob.
    pub fn sha256(&self) -> Option<&str> {
        self.key.strip_prefix("sha256:").filter(|_| self.etag.is_none())
    }

    /// `hash` has been fed all of its bytes.
    pub fn verify(&self, hash: Sha256) -> Result<()> {
        match self.sha256() {
            Some(expected) if expected != format!("{:x}", hash.finalize()) => Err(ErrorKind::Unreachable.because(
                format!("the layer {} does not match its digest; check the registry, or push it again", self.key),
            )),
            _ => Ok(()),
        }
    }
}

/// A model's files, by their paths in its folder.
pub type Files = BTreeMap<String, File>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum File {
    /// All of an object, or a member of a plain tar archive.
    Remote { object: Object, range: Range<u64> },
    /// From a compressed layer, under this name in the cache.
    Unpacked { name: String, size: u64 },
    /// From a compressed layer, when there is no cache.
    #[serde(skip)]
    InMemory(Bytes),
    /// Only its name is known: it is of no kind that a model needs, or was too large to keep.
    Skipped,
}

impl File {
    pub fn whole(object: Object) -> Self {
        Self::Remote { range: 0..object.size, object }
    }
}

/// Whether the loader might ask for a file of this name. Others are not pinned, and not unpacked.
pub fn is_model_file(name: &str) -> bool {
    let extension = name.rsplit_once('.').map(|(_, extension)| extension);
    matches!(extension, Some("json" | "safetensors" | "bin" | "jinja" | "model" | "spm"))
        || name.ends_with("vocab.txt")
        || name.ends_with("merges.txt")
}

/// Reads a range that is small enough to hold in memory.
pub async fn read(store: &dyn Store, object: &Object, range: Range<u64>, policy: RetryPolicy) -> Result<Bytes> {
    let length = (range.end - range.start) as usize;
    if length == 0 {
        return Ok(Bytes::new());
    }
    let attempt = || async {
        let (mut body, mut bytes) = (store.get(object, range.clone()).await?.only(range.clone()), Vec::new());
        while let Some(chunk) = body.try_next().await? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > length {
                return Err(ErrorKind::Unreachable.because("the server sent more than was asked for"));
            }
        }
        if bytes.len() < length {
            return Err(ErrorKind::Unreachable.because("the connection was cut: the answer ended early"));
        }
        Ok(bytes.into())
    };
    retry(policy, attempt).await
}

/// A range of any length, in order, from parts that are read in parallel. It is as patient as a download.
pub async fn stream<'a>(
    store: &'a dyn Store,
    object: &'a Object,
    range: Range<u64>,
) -> Result<BoxStream<'a, Result<Bytes>>> {
    let (policy, Range { start, end }) = (RetryPolicy::default(), range);
    if end.saturating_sub(start) > PART_BYTES {
        let probe = retry(policy, || store.get(object, start..start + 1)).await?;
        // This server would send the whole object for every part.
        if probe.is_whole {
            return Ok(probe.only(start..end));
        }
    }
    let part = move |start| read(store, object, start..end.min(start + PART_BYTES), policy);
    Ok(stream::iter((start..end).step_by(PART_BYTES as usize)).map(part).buffered(CONNECTIONS).boxed())
}

/// For one who waits for a verdict. It rides out a cut connection, but not an outage.
pub fn quick() -> RetryPolicy {
    RetryPolicy { attempts: 3, ..Default::default() }
}

pub async fn retry<T, F: Future<Output = Result<T>>>(policy: RetryPolicy, attempt: impl Fn() -> F) -> Result<T> {
    let mut backoff = Backoff::new(policy);
    loop {
        match attempt().await {
            Err(error) if error.kind == ErrorKind::Unreachable => {
                let Some(pause) = backoff.next_pause(None) else { return Err(error) };
                tracing::debug!("trying again in {pause:?}: {error}");
                tokio::time::sleep(pause).await;
            }
            result => return result,
        }
    }
}

pub fn is_sha256(digest: &str) -> bool {
    let is_hex = |text: &str| text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    digest.strip_prefix("sha256:").is_some_and(|hex| hex.len() == 64 && is_hex(hex))
}
