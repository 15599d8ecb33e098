//! Brings one file into the cache: lock, resume, verify, link.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use reqwest::{Response, StatusCode};
use sha2::{Digest, Sha256};

use crate::cache::RepoStore;
use crate::hash::Hash;
use crate::names::FileRef;
use crate::partial::PartialFile;
use crate::transport::{Metadata, Transport, header, unreachable};
use crate::{Error, verify};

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
    /// Names the lock and the partial file.
    name: String,
    hash: Option<Hash>,
    is_weak_git_hash: bool,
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
        let hash = metadata.hash();
        let name = match &hash {
            Some(hash) => hash.as_str().to_owned(),
            None => format!("{}-{:x}", file_ref.revision, Sha256::digest(file_ref.file)),
        };
        let (is_weak_git_hash, size) = (metadata.is_weak_git_hash(), metadata.size);
        Self { transport, store, file_ref, name, hash, is_weak_git_hash, size, progress }
    }

    pub async fn run(&self) -> Result<(), Error> {
        let _lock = self.lock().await?;
        let blob = match self.whole_blob().await? {
            Some(blob) => blob,
            None => self.write_blob().await.map_err(|error| self.with_bytes_needed(error))?,
        };
        self.store.link(self.file_ref, &blob)
    }

    /// The blob, if another commit has it too, or another process has just written it.
    async fn whole_blob(&self) -> Result<Option<Hash>, Error> {
        // The link leads to a blob that was named by its own SHA-256, for want of a hash from the hub.
        let linked = self.store.linked_hash(self.file_ref).filter(|linked| Some(linked) != self.hash.as_ref());
        for hash in self.hash.clone().into_iter().chain(linked) {
            let path = self.store.blob(hash.as_str());
            let Some(length) = length_of(&path) else { continue };
            if verify::damage(self.store, &path, &hash, &|done, _| self.report(done)).await?.is_none() {
                self.report(length);
                return Ok(Some(hash));
            }
            // The disk may have no room for two copies. Only the holder of a blob's lock removes it.
            if hash.as_str() == self.name {
                tracing::warn!("removing the damaged {}", path.display());
                fs::remove_file(&path).map_err(|cause| Error::io(&path, cause))?;
            }
        }
        Ok(None)
    }

    /// Waits for the blob's lock. Meanwhile it reports the progress of the process that holds it.
    async fn lock(&self) -> Result<File, Error> {
        loop {
            if let Some(lock) = self.store.try_lock(&self.name)? {
                return Ok(lock);
            }
            if let Some(done) = length_of(&self.store.partial_blob(&self.name)) {
                self.report(done);
            }
            tokio::time::sleep(LOCK_POLL).await;
        }
    }

    /// Returns the blob's name. That is always a hash of its bytes, so that it can be checked later without the hub.
    async fn write_blob(&self) -> Result<Hash, Error> {
        if self.hash.is_none() {
            self.file_ref.warn_of_no_hash();
        }
        let mut partial = PartialFile::open(self.store.partial_blob(&self.name)).await?;
        let blob = self.verified(&mut partial).await?;
        partial.finish_as(&self.store.blob(blob.as_str())).await?;
        verify::remember_download(self.store, &blob);
        Ok(blob)
    }

    /// Completes `partial`, and returns a hash that it matches. If it is damaged, one fresh download is tried.
    async fn verified(&self, partial: &mut PartialFile) -> Result<Hash, Error> {
        let mut discarded = None;
        loop {
            self.complete(partial).await?;
            let (sha256, too_long) = (partial.sha256(), self.size.filter(|&size| size != partial.length()));
            let damage = match (too_long, &self.hash) {
                (Some(size), _) => format!("it is longer than the {size} bytes announced"),
                (None, None) => return Ok(sha256),
                (None, Some(hash)) => match partial.mismatch(hash).await? {
                    None => return Ok(hash.clone()),
                    Some(_) if self.is_weak_git_hash && discarded.as_ref() == Some(&sha256) => {
                        self.file_ref.warn_of_weak_etag();
                        return Ok(sha256);
                    }
                    Some(mismatch) => mismatch,
                },
            };
            partial.clear().await?;
            if discarded.replace(sha256).is_some() {
                return Err(self.file_ref.arrived_damaged(&damage));
            }
            tracing::warn!("downloading {} of {} again: {damage}", self.file_ref.file, self.file_ref.repo);
        }
    }

    /// Downloads the rest of the file, with retries.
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
        Ok(())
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

    fn with_bytes_needed(&self, mut error: Error) -> Error {
        if let Error::DiskFull { needed, .. } = &mut error {
            let kept = length_of(&self.store.partial_blob(&self.name)).unwrap_or(0);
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
