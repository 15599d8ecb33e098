//! The hash that the hub gives as a file's ETag, and checking bytes against it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use sha1::Sha1;
use sha2::digest::DynDigest;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use crate::names::{is_sha1, is_sha256};

/// The hub keeps no larger file in git itself.
pub const SMALL_FILE_BYTES: u64 = 10 << 20;
const CHUNK_BYTES: u64 = 4 << 20;

/// Bounds the threads and their buffers, however many files are fetched at once.
static HASHERS: Semaphore = Semaphore::const_new(8);

type Hasher = Box<dyn DynDigest + Send>;

/// 40 or 64 hex digits.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hash(String);

impl Hash {
    pub fn parse(text: &str) -> Option<Self> {
        (is_sha1(text) || is_sha256(text)).then(|| Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// How `bytes` differ from this hash, if they do.
    pub fn mismatch(&self, bytes: &[u8]) -> Option<String> {
        let digests = self.hashers(bytes.len() as u64).into_iter().map(|mut hasher| {
            hasher.update(bytes);
            hex(hasher)
        });
        self.compare(&digests.collect::<Vec<_>>())
    }

    /// The same for a file of `length` bytes. It is hashed a chunk at a time, off the async threads.
    pub async fn mismatch_in(
        &self,
        file: File,
        length: u64,
        progress: &(dyn Fn(u64) + Sync),
    ) -> io::Result<Option<String>> {
        progress(0);
        let _permit = HASHERS.acquire().await;
        let (file, mut buffer) = (Arc::new(file), vec![0; length.min(CHUNK_BYTES) as usize]);
        let mut digests = Vec::new();
        for mut hasher in self.hashers(length) {
            for start in (0..length).step_by(CHUNK_BYTES as usize) {
                let (file, bytes) = (file.clone(), (length - start).min(CHUNK_BYTES));
                let step = tokio::task::spawn_blocking(move || {
                    let chunk = &mut buffer[..bytes as usize];
                    file.read_exact_at(chunk, start)?;
                    hasher.update(chunk);
                    io::Result::Ok((hasher, buffer))
                });
                (hasher, buffer) = step.await??;
                progress(start + bytes);
            }
            digests.push(hex(hasher));
            if digests.contains(&self.0) {
                break;
            }
        }
        Ok(self.compare(&digests))
    }

    /// Each way in which this hash may have been made from `length` bytes, the usual one first.
    fn hashers(&self, length: u64) -> Vec<Hasher> {
        let git_header = format!("blob {length}\0");
        if is_sha1(&self.0) {
            // The hub gives git's blob hash. A mirror may give the SHA-1 of the bytes alone.
            return vec![Box::new(Sha1::new_with_prefix(git_header)), Box::new(Sha1::new())];
        }
        let mut hashers: Vec<Hasher> = vec![Box::new(Sha256::new())];
        if length <= SMALL_FILE_BYTES {
            // In a SHA-256 repository, git's blob hash is as long as that of Git LFS.
            hashers.push(Box::new(Sha256::new_with_prefix(git_header)));
        }
        hashers
    }

    fn compare(&self, digests: &[String]) -> Option<String> {
        let usual = digests.first().filter(|_| !digests.contains(&self.0))?;
        let kind = if is_sha1(&self.0) { "git blob hash" } else { "SHA-256" };
        Some(format!("its {kind} is {usual}, not {}", self.0))
    }
}

fn hex(hasher: Hasher) -> String {
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}
