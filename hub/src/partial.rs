//! A file that is being downloaded, with the length and the digest of what it holds so far.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};
use tokio::fs::{self, File};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::hash::Hash;
use crate::{Error, cache};

/// The coarsest step in which file systems count time.
const CLOCK_TICK: Duration = Duration::from_secs(2);

pub struct PartialFile {
    path: PathBuf,
    file: File,
    length: u64,
    hasher: Sha256,
}

impl PartialFile {
    /// Resumes from whatever an earlier download left at `path`.
    pub async fn open(path: PathBuf) -> Result<Self, Error> {
        let file =
            cache::create(&path, |path| std::fs::File::options().read(true).append(true).create(true).open(path))?;
        let mut partial = Self { path, file: file.into(), length: 0, hasher: Sha256::new() };
        let mut buffer = vec![0; 1 << 20];
        loop {
            match partial.file.read(&mut buffer).await.map_err(|cause| partial.error(cause))? {
                0 => return Ok(partial),
                read => partial.count(&buffer[..read]),
            }
        }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn sha256(&self) -> Hash {
        Hash::of(self.hasher.clone())
    }

    /// How the file differs from `hash`, if it does.
    pub async fn mismatch(&mut self, hash: &Hash) -> Result<Option<String>, Error> {
        if self.sha256() == *hash {
            return Ok(None);
        }
        // A git hash starts with the length, which need not be known until now, so the file is read back.
        self.flush().await?;
        let file = std::fs::File::open(&self.path).map_err(|cause| self.error(cause))?;
        hash.mismatch_in(file, self.length, &|_| ()).await.map_err(|cause| self.error(cause))
    }

    /// The write goes on in the background, so its failure may show only in the next call.
    pub async fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.file.write_all(bytes).await.map_err(|cause| self.error(cause))?;
        self.count(bytes);
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<(), Error> {
        self.file.flush().await.map_err(|cause| self.error(cause))
    }

    pub async fn clear(&mut self) -> Result<(), Error> {
        self.flush().await?;
        self.file.set_len(0).await.map_err(|cause| self.error(cause))?;
        (self.length, self.hasher) = (0, Sha256::new());
        Ok(())
    }

    /// Syncs before the rename, so that a crash cannot leave a short blob that counts as verified.
    pub async fn finish_as(mut self, blob: &Path) -> Result<(), Error> {
        self.flush().await?;
        self.file.sync_all().await.map_err(|cause| self.error(cause))?;
        // With mtime in the past, even a write within this tick of the clock changes it. Only the owner may set it.
        self.file.into_std().await.set_modified(SystemTime::now() - CLOCK_TICK).ok();
        fs::rename(&self.path, blob).await.map_err(|cause| Error::io(blob, cause))
    }

    fn count(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        self.hasher.update(bytes);
    }

    fn error(&self, cause: io::Error) -> Error {
        Error::io(&self.path, cause)
    }
}
