//! Why a download has failed.

use std::io;
use std::path::{Path, PathBuf};

use crate::remote::Cause;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The source's own error: a permanent one, or the last of too many transient ones.
    #[error(transparent)]
    Remote(Cause),

    /// Too many attempts in a row have stalled, or ended early.
    #[error("the download of {name} keeps breaking off: {cause}; try again later, or check the server and any proxy")]
    Interrupted { name: String, cause: String },

    #[error("{name} arrived damaged twice, and was discarded: {cause}; check the server and any proxy")]
    Damaged { name: String, cause: String },

    #[error(
        "the disk that holds {} is full{}; free some space, and the download resumes",
        folder.display(),
        needed.map(|bytes| format!(", and this file needs {bytes} more bytes")).unwrap_or_default()
    )]
    DiskFull { folder: PathBuf, needed: Option<u64> },

    #[error("cannot use {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
}

impl Error {
    pub(crate) fn io(path: &Path, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::DiskFull { folder: path.parent().unwrap_or(path).to_owned(), needed: None }
            }
            _ => Self::Io { path: path.to_owned(), cause },
        }
    }
}

/// Does `work` on the file at `path`, off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let outcome = tokio::task::spawn_blocking(work).await.unwrap_or_else(|panic| Err(panic.into()));
    outcome.map_err(|cause| Error::io(path, cause))
}
