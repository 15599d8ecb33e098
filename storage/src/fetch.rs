//! Reads one file out of its object: into memory, or into the cache by the download engine.

use std::ops::Range;
use std::path::Path;
use std::{fs, io};

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use sha2::{Digest, Sha256};
use shardwright_download::{Body, Observer, ReadError, RemoteFile, RetryPolicy, download};

use crate::error::{Error, ErrorKind, Result};
use crate::store::{self, Object, Store};

/// A layer's digest covers all of it. So a member of a tar archive can be checked only if little else is in there.
const MAX_OTHER_BYTES: u64 = 1 << 20;

pub struct Remote<'a> {
    pub store: &'a dyn Store,
    pub name: &'a str,
    pub object: &'a Object,
    pub range: &'a Range<u64>,
}

impl Remote<'_> {
    pub fn length(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub async fn bytes(&self) -> Result<Bytes> {
        if !self.has_digest() {
            return store::read(self.store, self.object, self.range.clone()).await;
        }
        let all = store::read(self.store, self.object, 0..self.object.size).await?;
        self.object.verify(Sha256::new_with_prefix(&all))?;
        Ok(all.slice(self.range.start as usize..self.range.end as usize))
    }

    pub async fn download(&self, path: &Path, observer: &dyn Observer) -> Result<()> {
        let checked = path.with_added_extension("checked");
        if !path.metadata().is_ok_and(|found| found.len() == self.length()) {
            fs::remove_file(&checked).ok();
        }
        download(self, path, RetryPolicy::default(), observer).await?;
        if self.has_digest() && self.sha256().is_none() && !checked.exists() {
            // A damaged file is removed, so that the next start downloads it again.
            self.verify_member(path).await.inspect_err(|_| drop(fs::remove_file(path)))?;
            fs::write(&checked, "").map_err(|cause| Error::local(&checked, cause))?;
        }
        Ok(())
    }

    fn has_digest(&self) -> bool {
        self.object.sha256().is_some() && self.object.size - self.length() <= MAX_OTHER_BYTES
    }

    /// Hashes the file at `path` between the parts of the archive that come before and after it.
    async fn verify_member(&self, path: &Path) -> Result<()> {
        let read = |range| store::read(self.store, self.object, range);
        let (before, after) = tokio::try_join!(read(0..self.range.start), read(self.range.end..self.object.size))?;
        let file = fs::File::open(path);
        let hash = tokio::task::spawn_blocking(move || {
            let mut hash = Sha256::new_with_prefix(before);
            io::copy(&mut io::BufReader::with_capacity(1 << 20, file?), &mut hash)?;
            io::Result::Ok(hash.chain_update(after))
        });
        let hash = hash.await.unwrap_or_else(|panic| Err(panic.into()));
        self.object.verify(hash.map_err(|cause| Error::local(path, cause))?)
    }
}

impl RemoteFile for Remote<'_> {
    fn name(&self) -> String {
        self.name.to_owned()
    }

    fn size(&self) -> Option<u64> {
        Some(self.length())
    }

    fn sha256(&self) -> Option<&str> {
        self.object.sha256().filter(|_| self.length() == self.object.size)
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Body, ReadError>> {
        let in_object = self.range.start + range.start..self.range.start + range.end;
        let to_engine = |error: Error| match error.kind {
            ErrorKind::Unreachable => ReadError::transient(error),
            _ => ReadError::permanent(error),
        };
        let answer = async move {
            let answer = self.store.get(self.object, in_object).await.map_err(to_engine)?;
            let body = if answer.is_whole { Body::Whole } else { Body::Range };
            Ok(body(answer.only(self.range.clone()).map_err(to_engine).boxed()))
        };
        answer.boxed()
    }
}
