//! SHA-256 of a file on disk, a step at a time and off the async threads.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use crate::error::{Error, blocking};
use crate::growing::GrowingFile;

const STEP_BYTES: u64 = 4 << 20;
const BUFFER_BYTES: u64 = 256 << 10;

/// Bounds the threads and their buffers, however many files a model has.
static HASHERS: Semaphore = Semaphore::const_new(8);

/// Follows the download, and reads each byte back: so the hash is that of the disk's bytes, not of the network's.
pub async fn sha256(file: &Arc<GrowingFile>, path: &Path, progress: impl Fn(u64)) -> Result<String, Error> {
    let (mut hasher, mut hashed) = (Sha256::new(), 0);
    loop {
        let end = file.arrival(hashed..hashed + STEP_BYTES).await.min(hashed + STEP_BYTES);
        if end == hashed {
            return Ok(format!("{:x}", hasher.finalize()));
        }
        let (_permit, file) = (HASHERS.acquire().await, file.clone());
        hasher = blocking(path, move || update(hasher, &file, hashed..end)).await?;
        hashed = end;
        progress(hashed);
    }
}

fn update(mut hasher: Sha256, file: &GrowingFile, range: Range<u64>) -> std::io::Result<Sha256> {
    let mut buffer = Vec::new();
    for start in range.clone().step_by(BUFFER_BYTES as usize) {
        buffer.resize((range.end - start).min(BUFFER_BYTES) as usize, 0);
        file.file().read_exact_at(&mut buffer, start)?;
        hasher.update(&buffer);
    }
    Ok(hasher)
}
