//! Checks a cached file against its hash.
//!
//! A small file is hashed each time. A large one is hashed again only if the file system says that it has changed.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::Error;
use crate::cache::RepoStore;
use crate::hash::{Hash, SMALL_FILE_BYTES};

/// What is wrong with the file at `path`, if anything. While a large file is hashed, `progress` gets the bytes so far
/// and the total.
pub async fn damage(
    store: &RepoStore,
    path: &Path,
    hash: &Hash,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<Option<String>, Error> {
    match mismatch(store, path, hash, progress).await {
        Ok(mismatch) => Ok(mismatch),
        // The file may well be whole, and another user's.
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => Err(Error::io(path, cause)),
        Err(cause) => Ok(Some(unreadable(&cause))),
    }
}

pub fn unreadable(cause: &io::Error) -> String {
    match cause.kind() {
        ErrorKind::NotFound => "it links to a blob that is gone".to_owned(),
        _ => format!("it cannot be read: {cause}"),
    }
}

/// Spares a blob that was hashed as it arrived from being hashed again.
pub fn remember_download(store: &RepoStore, hash: &Hash) {
    if let Some(stamp) = fs::metadata(store.blob(hash.as_str())).ok().as_ref().and_then(stamp) {
        store.remember_verified(hash, &stamp);
    }
}

async fn mismatch(
    store: &RepoStore,
    path: &Path,
    hash: &Hash,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> io::Result<Option<String>> {
    // Opening a pipe would block.
    if !fs::metadata(path)?.is_file() {
        return Ok(Some("it is not a regular file".to_owned()));
    }
    // NFS refreshes a file's times when it is opened. They are taken before hashing, so a write meanwhile shows later.
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let length = metadata.len();
    let Some(stamp) = stamp(&metadata) else { return hash.mismatch_in(file, length, &|_| ()).await };
    if store.is_verified(hash, &stamp) {
        return Ok(None);
    }
    tracing::info!("checking {} against its hash", path.display());
    let mismatch = hash.mismatch_in(file, length, &|done| progress(done, length)).await?;
    if mismatch.is_none() {
        store.remember_verified(hash, &stamp);
    }
    Ok(mismatch)
}

/// `None` for a small file.
fn stamp(file: &Metadata) -> Option<String> {
    (file.len() > SMALL_FILE_BYTES).then(|| shardwright_download::stamp(file))
}
