//! Brings one file into a cache: lock, resume, verify, rename.

use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use crate::error::Error;
use crate::growing::GrowingFile;
use crate::lock::Lock;
use crate::observer::Observer;
use crate::partial::{Outcome, PartialFile};
use crate::remote::RemoteFile;
use crate::retry::RetryPolicy;
use crate::{hash, lease};

/// Makes `path` hold `remote`. Other contents must never be given the same path.
///
/// A file that is there already is checked, with no request, and downloaded again if it is damaged. Dropping the future
/// keeps what has arrived, for the next call to resume from.
pub async fn download(
    remote: &dyn RemoteFile,
    path: &Path,
    policy: RetryPolicy,
    observer: &dyn Observer,
) -> Result<(), Error> {
    // Before the lock, so that a read-only cache works.
    if is_whole(remote, path, observer).await? {
        return Ok(());
    }
    loop {
        let lock = Lock::beside(path, remote.size(), observer).await?;
        if is_whole(remote, path, observer).await? {
            return Ok(());
        }
        match write(remote, path, &lock, policy, observer).await {
            Err(_) if lock.was_taken_over() => observer.taken_over(),
            outcome => return outcome,
        }
    }
}

async fn write(
    remote: &dyn RemoteFile,
    path: &Path,
    lock: &Lock,
    policy: RetryPolicy,
    observer: &dyn Observer,
) -> Result<(), Error> {
    // The disk may have no room for two copies.
    if fs::remove_file(path).is_ok() {
        tracing::warn!("downloading {} again, because {} is damaged", remote.name(), path.display());
    }
    let mut is_second = false;
    loop {
        let partial = PartialFile::open(lock, remote.size())?;
        let cause = match partial.complete(remote, policy, remote.sha256().is_some(), observer).await? {
            Outcome::Complete(Some(actual)) if remote.sha256() != Some(&actual) => {
                format!("its SHA-256 is {actual}, not {}", remote.sha256().unwrap_or_default())
            }
            Outcome::Complete(sha256) => {
                partial.finish_as(path)?;
                if let (Some(_), Ok(metadata)) = (sha256, path.metadata()) {
                    remember_verified(path, &metadata);
                }
                return Ok(());
            }
            Outcome::Damaged(cause) => cause,
        };
        partial.discard()?;
        if std::mem::replace(&mut is_second, true) {
            return Err(Error::Damaged { name: remote.name(), cause });
        }
        tracing::warn!("downloading {} again: {cause}", remote.name());
    }
}

/// A file is hashed again only if the file system says that it has changed.
async fn is_whole(remote: &dyn RemoteFile, path: &Path, observer: &dyn Observer) -> Result<bool, Error> {
    // Opening a pipe would block.
    if !path.is_file() {
        return Ok(false);
    }
    // NFS refreshes a file's times when it is opened. They are taken before hashing, so a write meanwhile shows later.
    let (metadata, file) = match File::open(path).and_then(|file| Ok((file.metadata()?, file))) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(false),
        opened => opened.map_err(|cause| Error::io(path, cause))?,
    };
    let length = metadata.len();
    if remote.size().is_some_and(|size| size != length) {
        return Ok(false);
    }
    let Some(expected) = remote.sha256() else { return Ok(true) };
    if fs::read(lease::beside(path, "verified")).is_ok_and(|recorded| recorded == stamp(&metadata).as_bytes()) {
        return Ok(true);
    }
    let file = Arc::new(GrowingFile::new(file, Some(length), length));
    let is_whole = hash::sha256(&file, path, |done| observer.progress(done, Some(length))).await? == expected;
    if is_whole {
        remember_verified(path, &metadata);
    }
    Ok(is_whole)
}

/// A record that is missing or torn only costs time, so this takes no lock.
fn remember_verified(path: &Path, metadata: &Metadata) {
    if let Err(error) = fs::write(lease::beside(path, "verified"), stamp(metadata)) {
        tracing::warn!("{} will be hashed again at the next start: {error}", path.display());
    }
}

/// What a write to a file changes. A program can set mtime back, but not ctime. The device is left out, because its
/// number differs between the nodes that mount a volume.
pub fn stamp(file: &Metadata) -> String {
    let [mtime, ctime] = [(file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec())]
        .map(|(seconds, nanoseconds)| format!("{seconds}.{nanoseconds:09}"));
    format!("size={} inode={} mtime={mtime} ctime={ctime}\n", file.len(), file.ino())
}
