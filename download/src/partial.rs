//! A process's own copy of a file that is being downloaded.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use crate::error::{Error, blocking};
use crate::growing::GrowingFile;
use crate::lock::{Holder, Lock};
use crate::observer::Observer;
use crate::remote::RemoteFile;
use crate::retry::RetryPolicy;
use crate::transfer::{Stop, Transfer};
use crate::{hash, lease};

const SYNC_INTERVAL: Duration = Duration::from_millis(500);
/// The coarsest step in which file systems count time.
const CLOCK_TICK: Duration = Duration::from_secs(2);

/// If it is dropped, its bytes up to the first gap are kept for the next download to resume from.
pub struct PartialFile<'a> {
    holder: &'a Holder,
    path: PathBuf,
    file: Arc<GrowingFile>,
    /// This process has renamed or removed it.
    is_settled: bool,
}

pub enum Outcome {
    /// With the SHA-256 of the copy, if that was asked for.
    Complete(Option<String>),
    /// It has to be discarded.
    Damaged(String),
}

impl<'a> PartialFile<'a> {
    /// Resumes from whatever an earlier download of `size` bytes has left.
    pub fn open(lock: &'a Lock, size: Option<u64>) -> Result<Self, Error> {
        let holder = lock.holder();
        let path = lease::own_copy(&holder.target, holder.token);
        let open = || {
            lease::ignoring_absence(fs::rename(lease::resumable(&holder.target), &path))?;
            let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
            if file.metadata()?.len() > size.unwrap_or(u64::MAX) {
                file.set_len(0)?;
            }
            Ok((file.metadata()?.len(), file))
        };
        let (kept, file) = open().map_err(|cause| Error::io(&path, cause))?;
        holder.done.store(kept, Relaxed);
        holder.synced.store(kept, Relaxed);
        Ok(Self { holder, path, file: Arc::new(GrowingFile::new(file, size, kept)), is_settled: false })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Downloads the rest, and syncs it to disk.
    pub async fn complete(
        &self,
        remote: &dyn RemoteFile,
        policy: RetryPolicy,
        wants_sha256: bool,
        observer: &dyn Observer,
    ) -> Result<Outcome, Error> {
        let (file, size) = (&self.file, self.file.size());
        let report = || {
            self.holder.done.store(file.done(), Relaxed);
            observer.progress(file.done(), size);
        };
        observer.started(file.clone());
        report();

        let transfer = Transfer::new(remote, file, &self.path, policy, &report);
        let hash =
            async { if wants_sha256 { hash::sha256(file, &self.path, |_| ()).await.map(Some) } else { Ok(None) } };
        let disk = async { tokio::try_join!(hash, self.keep_synced()).map_err(Stop::Failed) };
        let outcome = tokio::try_join!(transfer.run(), disk);
        self.ensure_own()?;
        match outcome {
            Ok(((), (sha256, ()))) => Ok(Outcome::Complete(sha256)),
            Err(Stop::TooLong) => {
                Ok(Outcome::Damaged(format!("it is longer than the {} bytes announced", size.unwrap_or(file.done()))))
            }
            Err(Stop::Failed(Error::DiskFull { folder, .. })) => {
                Err(Error::DiskFull { folder, needed: size.map(|size| size - file.prefix()) })
            }
            Err(Stop::Failed(error)) => Err(error),
        }
    }

    /// Syncing all along lets a crash lose little, and leaves little to wait for at the end.
    async fn keep_synced(&self) -> Result<(), Error> {
        loop {
            let is_complete = tokio::time::timeout(SYNC_INTERVAL, self.file.arrival(0..u64::MAX)).await.is_ok();
            self.ensure_own()?;
            let (file, prefix) = (self.file.clone(), self.file.prefix());
            if is_complete || prefix > self.holder.synced.load(Relaxed) {
                blocking(&self.path, move || file.file().sync_data()).await?;
                self.holder.synced.store(prefix, Relaxed);
            }
            if is_complete {
                return Ok(());
            }
        }
    }

    /// The copy is opened, because NFS may answer a mere lookup from its cache.
    fn ensure_own(&self) -> Result<(), Error> {
        File::open(&self.path).map(drop).map_err(|cause| Error::io(&self.path, cause))
    }

    pub fn discard(mut self) -> Result<(), Error> {
        self.is_settled = true;
        self.file.close();
        self.holder.synced.store(0, Relaxed);
        // It is emptied because a reader may keep it open, and the disk may have no room for two copies.
        let emptied = File::options().write(true).truncate(true).open(&self.path);
        let removed = emptied.and_then(|_| fs::remove_file(&self.path));
        lease::ignoring_absence(removed).map_err(|cause| Error::io(&self.path, cause))
    }

    /// Gives a complete copy its name.
    pub fn finish_as(mut self, path: &Path) -> Result<(), Error> {
        // With mtime in the past, even a write within this tick of the clock changes it. Only the owner may set it.
        self.file.file().set_modified(SystemTime::now() - CLOCK_TICK).ok();
        fs::rename(&self.path, path).map_err(|cause| Error::io(path, cause))?;
        self.is_settled = true;
        Ok(())
    }
}

impl Drop for PartialFile<'_> {
    fn drop(&mut self) {
        self.file.close();
        if self.is_settled {
            return;
        }
        if self.ensure_own().is_err() && !self.path.exists() {
            tracing::warn!("another process has taken over {}", self.path.display());
            self.holder.has_lost_its_copy.store(true, Relaxed);
        } else if let Err(error) = lease::hand_on(&self.holder.target, self.holder.token, self.file.prefix()) {
            tracing::warn!("cannot keep {} for the next download: {error}", self.path.display());
        }
    }
}
