//! A file that is being downloaded, with the length and the digest of what it holds so far.

use std::io;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tokio::fs::{self, File};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Error, cache};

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

    pub fn sha256(&self) -> String {
        format!("{:x}", self.hasher.clone().finalize())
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

    /// Syncs before the rename: a blob is never verified again, so a crash must not leave a short one under its name.
    pub async fn finish_as(mut self, blob: &Path) -> Result<(), Error> {
        self.flush().await?;
        self.file.sync_all().await.map_err(|cause| self.error(cause))?;
        fs::rename(&self.path, blob).await.map_err(|cause| self.error(cause))
    }

    fn count(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        self.hasher.update(bytes);
    }

    fn error(&self, cause: io::Error) -> Error {
        Error::io(&self.path, cause)
    }
}
