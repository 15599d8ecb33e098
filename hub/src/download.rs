//! Brings one file into the cache: lock, download, verify, link.

use std::fs::{self, File};

use sha2::{Digest, Sha256};
use shardwright_download::{self as download, Lock, Observer, Outcome, PartialFile, RemoteFile};

use crate::cache::RepoStore;
use crate::hash::Hash;
use crate::names::FileRef;
use crate::remote::HubFile;
use crate::transport::{Metadata, Transport};
use crate::{Error, verify};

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
    remote: HubFile<'a>,
    observer: &'a dyn Observer,
}

impl<'a> Download<'a> {
    pub fn new(
        transport: &'a Transport,
        store: &'a RepoStore,
        file_ref: FileRef<'a>,
        metadata: &Metadata,
        observer: &'a dyn Observer,
    ) -> Self {
        // Only a hash is sure to be safe as a file name, and to differ between files.
        let hash = metadata.hash();
        let name = match &hash {
            Some(hash) => hash.as_str().to_owned(),
            None => format!("{}-{:x}", file_ref.revision, Sha256::digest(file_ref.file)),
        };
        let (is_weak_git_hash, remote) = (metadata.is_weak_git_hash(), HubFile::new(transport, file_ref, metadata));
        Self { transport, store, file_ref, name, hash, is_weak_git_hash, remote, observer }
    }

    pub async fn run(&self) -> Result<(), Error> {
        let (target, lock_file) = (self.store.blob(&self.name), self.store.lock_file(&self.name));
        loop {
            let lock = Lock::acquire(&target, &lock_file, self.remote.size(), self.observer).await;
            let lock = lock.map_err(|error| self.explain(error))?;
            if let Some(blob) = self.whole_blob().await? {
                return self.store.link(self.file_ref, &blob);
            }
            match self.write_blob(&lock).await {
                Ok(blob) => {
                    verify::remember_download(self.store, &blob);
                    return self.store.link(self.file_ref, &blob);
                }
                Err(_) if lock.was_taken_over() => self.observer.taken_over(),
                Err(error) => return Err(self.explain(error)),
            }
        }
    }

    /// The blob, if another commit has it too, or another process has just written it.
    async fn whole_blob(&self) -> Result<Option<Hash>, Error> {
        // The link leads to a blob that was named by its own SHA-256, for want of a hash from the hub.
        let linked = self.store.linked_hash(self.file_ref).filter(|linked| Some(linked) != self.hash.as_ref());
        for hash in self.hash.clone().into_iter().chain(linked) {
            let path = self.store.blob(hash.as_str());
            let Ok(length) = path.metadata().map(|blob| blob.len()) else { continue };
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

    /// Returns the blob's name. That is always a hash of its bytes, so that it can be checked later without the hub. If
    /// the download is damaged, one fresh one is tried.
    async fn write_blob(&self, lock: &Lock) -> Result<Hash, download::Error> {
        if self.hash.is_none() {
            self.file_ref.warn_of_no_hash();
        }
        let (policy, mut discarded) = (self.transport.retry_policy.for_downloads(), None);
        loop {
            let partial = PartialFile::open(lock, self.remote.size())?;
            let (sha256, verdict) = match partial.complete(&self.remote, policy, true, self.observer).await? {
                Outcome::Complete(sha256) => {
                    let sha256 = sha256.and_then(|sha256| Hash::parse(&sha256)).expect("the SHA-256 was asked for");
                    let is_repeated = discarded == Some(Some(sha256.clone()));
                    (Some(sha256.clone()), self.blob_name(&partial, sha256, is_repeated).await?)
                }
                Outcome::Damaged(damage) => (None, Err(damage)),
            };
            let cause = match verdict {
                Ok(blob) => return partial.finish_as(&self.store.blob(blob.as_str())).map(|()| blob),
                Err(damage) => damage,
            };
            partial.discard()?;
            if discarded.replace(sha256).is_some() {
                return Err(download::Error::Damaged { name: self.remote.name(), cause });
            }
            tracing::warn!("downloading {} again: {cause}", self.remote.name());
        }
    }

    /// A hash that the complete download matches, or else how it is damaged. `is_repeated` if the one before it had the
    /// same bytes.
    async fn blob_name(
        &self,
        partial: &PartialFile<'_>,
        sha256: Hash,
        is_repeated: bool,
    ) -> Result<Result<Hash, String>, download::Error> {
        let Some(hash) = self.hash.as_ref().filter(|hash| **hash != sha256) else { return Ok(Ok(sha256)) };
        // A git hash starts with the length, which need not be known until now, so the file is read again.
        let mismatch = async {
            let file = File::open(partial.path())?;
            let length = file.metadata()?.len();
            hash.mismatch_in(file, length, &|_| ()).await
        };
        Ok(match mismatch.await.map_err(|cause| download::Error::Io { path: partial.path().to_owned(), cause })? {
            None => Ok(hash.clone()),
            Some(_) if self.is_weak_git_hash && is_repeated => {
                self.file_ref.warn_of_weak_etag();
                Ok(sha256)
            }
            Some(mismatch) => Err(mismatch),
        })
    }

    fn explain(&self, error: download::Error) -> Error {
        match error {
            download::Error::Remote(error) => match error.downcast() {
                Ok(ours) => *ours,
                Err(other) => self.file_ref.bad_response(other.to_string()),
            },
            download::Error::Interrupted { name, cause } => {
                Error::Unreachable { host: self.transport.host(), cause: format!("{name}: {cause}"), retry_after: None }
            }
            download::Error::Damaged { cause, .. } => self.file_ref.arrived_damaged(&cause),
            download::Error::DiskFull { folder, needed } => Error::DiskFull { folder, needed },
            download::Error::Io { path, cause } => Error::Io { path, cause },
        }
    }

    fn report(&self, done: u64) {
        self.observer.progress(done, self.remote.size());
    }
}
