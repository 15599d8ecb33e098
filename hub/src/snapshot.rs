//! The files of one commit, fetched as they are asked for.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::cache::RepoStore;
use crate::download::Download;
use crate::names::FileRef;
use crate::transport::{Metadata, Transport};
use crate::{Error, Progress, http_error};

#[derive(Clone)]
pub struct Snapshot {
    transport: Transport,
    store: RepoStore,
    repo: String,
    commit: String,
    folder: PathBuf,
}

impl Snapshot {
    pub(crate) fn new(transport: Transport, store: RepoStore, repo: &str, commit: String) -> Self {
        Self { folder: store.snapshot(&commit), transport, store, repo: repo.to_owned(), commit }
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    /// Holds each fetched file under its own name. A file appears only when it is whole.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether the commit has the file, without downloading it.
    pub async fn has(&self, file: &str) -> Result<bool, Error> {
        let file_ref = FileRef::new(&self.repo, &self.commit, file)?;
        Ok(self.folder.join(file).is_file() || self.head(file_ref).await?.is_some())
    }

    /// The file's path, after downloading what the cache lacks of it; `None` if the commit has no such file.
    ///
    /// `progress` is not called for a file that is already in the folder. Dropping the future keeps what has
    /// arrived, for the next call to resume from.
    pub async fn fetch(&self, file: &str, progress: &(dyn Fn(Progress) + Sync)) -> Result<Option<PathBuf>, Error> {
        let file_ref = FileRef::new(&self.repo, &self.commit, file)?;
        let path = self.folder.join(file);
        if !path.is_file() {
            let Some(metadata) = self.head(file_ref).await? else { return Ok(None) };
            Download::new(&self.transport, &self.store, file_ref, metadata, progress).run().await?;
        }
        Ok(Some(path))
    }

    async fn head(&self, file_ref: FileRef<'_>) -> Result<Option<Metadata>, Error> {
        if self.store.is_known_absent(file_ref) {
            return Ok(None);
        }
        match self.transport.retry_policy.retry(|| self.transport.head(file_ref)).await {
            Err(error) if http_error::is_absent_file(&error) => {
                self.store.remember_absent(file_ref);
                Ok(None)
            }
            described => described.map(Some),
        }
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("folder", &self.folder).finish_non_exhaustive()
    }
}
