//! Brings one file into the cache: lock, resume, verify, link.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use reqwest::{Response, StatusCode};
use sha2::{Digest, Sha256};

use crate::Error;
use crate::cache::RepoStore;
use crate::names::{FileRef, is_sha1, is_sha256};
use crate::partial::PartialFile;
use crate::transport::{Metadata, Transport, header, unreachable};

const LOCK_POLL: Duration = Duration::from_millis(100);

/// The progress of one file, in bytes. `done` returns to 0 if the download has to start again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Progress {
    pub done: u64,
    pub total: Option<u64>,
}

pub(crate) struct Download<'a> {
    transport: &'a Transport,
    store: &'a RepoStore,
    file_ref: FileRef<'a>,
    blob: String,
    size: Option<u64>,
    progress: &'a (dyn Fn(Progress) + Sync),
}

impl<'a> Download<'a> {
    pub fn new(
        transport: &'a Transport,
        store: &'a RepoStore,
        file_ref: FileRef<'a>,
        metadata: Metadata,
        progress: &'a (dyn Fn(Progress) + Sync),
    ) -> Self {
        // Only a hash is sure to be safe as a file name, and to differ between files.
        let hash = metadata.etag.filter(|etag| is_sha1(etag) || is_sha256(etag));
        let blob = hash.unwrap_or_else(|| format!("{}-{:x}", file_ref.revision, Sha256::digest(file_ref.file)));
        Self { transport, store, file_ref, blob, size: metadata.size, progress }
    }

    pub async fn run(&self) -> Result<(), Error> {
        let _lock = self.lock().await?;
        match length_of(&self.store.blob(&self.blob)) {
            Some(length) if self.size.is_none_or(|size| size == length) => self.report(length),
            _ => self.write_blob().await.map_err(|error| self.with_bytes_needed(error))?,
        }
        self.store.link(self.file_ref, &self.blob)
    }

    /// Waits for the blob's lock. Meanwhile it reports the progress of the process that holds it.
    async fn lock(&self) -> Result<File, Error> {
        loop {
            if let Some(lock) = self.store.try_lock(&self.blob)? {
                return Ok(lock);
            }
            if let Some(done) = length_of(&self.store.partial_blob(&self.blob)) {
                self.report(done);
            }
            tokio::time::sleep(LOCK_POLL).await;
        }
    }

    async fn write_blob(&self) -> Result<(), Error> {
        let mut partial = PartialFile::open(self.store.partial_blob(&self.blob)).await?;
        match self.complete(&mut partial).await {
            // The corrupt bytes may be from an earlier run's partial file, so one fresh download is tried.
            Err(error @ Error::Corrupt { .. }) => {
                tracing::warn!("downloading again: {error}");
                self.complete(&mut partial).await?;
            }
            outcome => outcome?,
        }
        partial.finish_as(&self.store.blob(&self.blob)).await
    }

    /// Downloads the rest of the file, with retries. If the result is corrupt, all of it is discarded.
    async fn complete(&self, partial: &mut PartialFile) -> Result<(), Error> {
        let mut backoff = self.transport.retry_policy.backoff();
        let mut furthest = partial.length();
        while let Err(error) = self.receive(partial).await {
            partial.flush().await?;
            if partial.length() > furthest {
                furthest = partial.length();
                backoff = self.transport.retry_policy.backoff();
            }
            backoff.pause_after(error).await?;
        }
        let Some(damage) = self.damage(partial) else { return Ok(()) };
        partial.clear().await?;
        Err(self.file_ref.corrupt(damage))
    }

    async fn receive(&self, partial: &mut PartialFile) -> Result<(), Error> {
        self.report(partial.length());
        if self.size.is_some_and(|size| partial.length() >= size) {
            return Ok(());
        }
        let mut body = self.request_rest(partial).await?;
        while let Some(chunk) = self.transport.next_chunk(&mut body).await? {
            partial.append(&chunk).await?;
            if self.size.is_some_and(|size| partial.length() > size) {
                break;
            }
            self.report(partial.length());
        }
        match self.size.filter(|&size| partial.length() < size) {
            Some(size) => Err(unreachable(body.url(), format!("it sent only {} of {size} bytes", partial.length()))),
            None => Ok(()),
        }
    }

    /// A response that continues `partial`, which is emptied if the server cannot resume.
    async fn request_rest(&self, partial: &mut PartialFile) -> Result<Response, Error> {
        loop {
            let offset = partial.length();
            let (_, response) = self.transport.get(self.file_ref, offset).await?;
            let start = first_byte(&response);
            if start == Some(offset) {
                return Ok(response);
            }
            if offset == 0 {
                return Err(self.file_ref.bad_response(format!("the hub answered {}", response.status())));
            }
            partial.clear().await?;
            if start == Some(0) {
                return Ok(response);
            }
        }
    }

    fn damage(&self, partial: &PartialFile) -> Option<String> {
        if let Some(size) = self.size.filter(|&size| size != partial.length()) {
            return Some(format!("it is longer than the {size} bytes announced"));
        }
        let digest = partial.sha256();
        (is_sha256(&self.blob) && digest != self.blob).then(|| format!("its SHA-256 is {digest}, not {}", self.blob))
    }

    fn with_bytes_needed(&self, mut error: Error) -> Error {
        if let Error::DiskFull { needed, .. } = &mut error {
            let kept = length_of(&self.store.partial_blob(&self.blob)).unwrap_or(0);
            *needed = self.size.map(|size| size.saturating_sub(kept));
        }
        error
    }

    fn report(&self, done: u64) {
        (self.progress)(Progress { done, total: self.size });
    }
}

/// Where in the file the body starts.
fn first_byte(response: &Response) -> Option<u64> {
    match response.status() {
        StatusCode::OK => Some(0),
        StatusCode::PARTIAL_CONTENT => {
            header(response, "content-range")?.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
        }
        _ => None,
    }
}

fn length_of(path: &Path) -> Option<u64> {
    Some(path.metadata().ok()?.len())
}
