//! Reads one file out of its object: into memory, or into the cache by the download engine.

use std::fs;
use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use sha2::{Digest, Sha256};
use shardwright_download::{Body, Observer, ReadError, RemoteFile, RetryPolicy, download};

use crate::error::{Error, ErrorKind, Result};
use crate::store::{self, Object, Store};
use crate::verify;

/// A layer's digest covers all of it. To size a model, a tar layer is read whole only if little else is in it.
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
        if self.object.sha256().is_none() || self.object.size - self.length() > MAX_OTHER_BYTES {
            return store::read(self.store, self.object, self.range.clone(), store::quick()).await;
        }
        let all = store::read(self.store, self.object, 0..self.object.size, store::quick()).await?;
        self.object.verify(Sha256::new_with_prefix(&all))?;
        Ok(all.slice(self.range.start as usize..self.range.end as usize))
    }

    pub async fn download(&self, path: &Path, observer: &dyn Observer) -> Result<()> {
        if !path.metadata().is_ok_and(|found| found.len() == self.length()) {
            fs::remove_file(verify::marker(path)).ok();
        }
        Ok(download(self, path, RetryPolicy::default(), observer).await?)
    }

    /// Whether it is part of a layer, so that the download cannot check it.
    pub fn is_member(&self) -> bool {
        self.object.sha256().is_some() && self.length() != self.object.size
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
