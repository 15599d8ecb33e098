//! The files of one commit, fetched as they are asked for.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use shardwright_download::Observer;
use tokio::sync::Semaphore;

use crate::cache::RepoStore;
use crate::download::Download;
use crate::hash::Hash;
use crate::names::FileRef;
use crate::transport::{Metadata, Transport};
use crate::{Error, Progress, http_error, verify};

/// A model may have hundreds of files, which are all fetched at once.
const MAX_LOOKUPS: usize = 16;

#[derive(Clone)]
pub struct Snapshot {
    transport: Transport,
    store: RepoStore,
    repo: String,
    commit: String,
    folder: PathBuf,
    /// Set once the hub has failed to give a branch's commit or a copied file's hash, so that what is optional need not wait.
    hub_failed: Arc<AtomicBool>,
    lookups: Arc<Semaphore>,
}

impl Snapshot {
    pub(crate) fn new(transport: Transport, store: RepoStore, repo: &str, commit: String, hub_failed: bool) -> Self {
        let folder = store.snapshot(&commit);
        let (hub_failed, lookups) = (Arc::new(hub_failed.into()), Arc::new(Semaphore::new(MAX_LOOKUPS)));
        Self { transport, store, repo: repo.to_owned(), commit, folder, hub_failed, lookups }
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    /// Holds each fetched file under its own name. A file appears only when it is whole.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether its [`Hub`](crate::Hub) is offline. A file that is not cached then counts as absent from the commit.
    pub fn is_offline(&self) -> bool {
        self.transport.is_offline
    }

    /// Whether the hub has failed to answer, and the cache was used in its place.
    #[doc(hidden)]
    pub fn hub_failed(&self) -> bool {
        self.hub_failed.load(Ordering::Relaxed)
    }

    /// Whether the commit has the file, without downloading it.
    pub async fn has(&self, file: &str) -> Result<bool, Error> {
        let file_ref = FileRef::new(&self.repo, &self.commit, file)?;
        Ok(self.store.holds(file_ref) || self.head(file_ref).await?.is_some())
    }

    /// The file's path, after downloading what the cache lacks of it; `None` if the commit has no such file. A cached
    /// file is checked against its hash, and downloaded again if it is damaged.
    ///
    /// For a whole file that is already in the folder, `progress` is called only if it is large and has to be hashed.
    /// Dropping the future keeps what has arrived, for the next call to resume from.
    pub async fn fetch(&self, file: &str, progress: &(dyn Fn(Progress) + Sync)) -> Result<Option<PathBuf>, Error> {
        self.fetch_observed(file, &|done, total| progress(Progress { done, total })).await
    }

    /// The same, for a caller that reads the file while it arrives.
    #[doc(hidden)]
    pub async fn fetch_observed(&self, file: &str, observer: &dyn Observer) -> Result<Option<PathBuf>, Error> {
        let file_ref = FileRef::new(&self.repo, &self.commit, file)?;
        let path = self.folder.join(file);
        let download = |metadata| Download::new(&self.transport, &self.store, file_ref, &metadata, observer);
        if !self.store.holds(file_ref) {
            let Some(metadata) = self.head(file_ref).await? else { return Ok(None) };
            download(metadata).run().await?;
        } else if let Some(damage) = self.damage(file_ref, &path, observer).await? {
            tracing::warn!("downloading {} again, because it is damaged: {damage}", path.display());
            let repair = async {
                let metadata = self.transport.retry_policy.retry(|| self.transport.head(file_ref)).await?;
                download(metadata).run().await
            };
            repair.await.map_err(|error| unrepaired(file_ref, &path, &damage, error))?;
        }
        Ok(Some(path))
    }

    /// What is wrong with the cached file at `path`, if anything.
    async fn damage(
        &self,
        file_ref: FileRef<'_>,
        path: &Path,
        observer: &dyn Observer,
    ) -> Result<Option<String>, Error> {
        let hash = match self.store.linked_hash(file_ref) {
            Some(hash) => Some(hash),
            None if path.is_symlink() => None,
            None => self.hash_of_copy(file_ref).await,
        };
        if let Some(hash) = hash {
            let report = |done, total| observer.progress(done, Some(total));
            return verify::damage(&self.store, path, &hash, &report).await;
        }
        if let Err(cause) = path.metadata() {
            return Ok(Some(verify::unreadable(&cause)));
        }
        tracing::warn!("using {} unchecked: neither the cache nor the hub gives its hash", path.display());
        Ok(None)
    }

    /// A cache that was copied without its links has lost the hashes. The hub is asked, but it need not answer.
    async fn hash_of_copy(&self, file_ref: FileRef<'_>) -> Option<Hash> {
        let _permit = self.lookups.acquire().await;
        if self.is_offline() || self.hub_failed() {
            return None;
        }
        match self.transport.head(file_ref).await {
            Ok(metadata) => metadata.hash(),
            Err(error) if http_error::is_absent_file(&error) => None,
            Err(error) => {
                tracing::warn!("{error}");
                self.hub_failed.store(true, Ordering::Relaxed);
                None
            }
        }
    }

    async fn head(&self, file_ref: FileRef<'_>) -> Result<Option<Metadata>, Error> {
        if self.store.is_known_absent(file_ref) {
            return Ok(None);
        }
        // `hf download` records no absent files, so an optional file cannot be told from one that was not fetched.
        if self.is_offline() {
            tracing::info!("{} of {} is not in the cache, and the hub is not asked offline", file_ref.file, self.repo);
            return Ok(None);
        }
        let _permit = self.lookups.acquire().await;
        match self.transport.retry_policy.retry(|| self.transport.head(file_ref)).await {
            Err(error) if http_error::is_absent_file(&error) => {
                self.store.remember_absent(file_ref);
                Ok(None)
            }
            described => described.map(Some),
        }
    }
}

/// The error for a cached file that is damaged, and could not be downloaded again because of `error`.
fn unrepaired(file_ref: FileRef, path: &Path, damage: &str, error: Error) -> Error {
    let obstacle = match error {
        Error::Corrupt { cause, .. } => cause,
        _ if http_error::is_absent_file(&error) => "the hub has no such file; check the endpoint".to_owned(),
        _ => error.to_string(),
    };
    file_ref.corrupt(format!("{damage}. The cached {} cannot be downloaded again: {obstacle}", path.display()))
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("folder", &self.folder).finish_non_exhaustive()
    }
}
