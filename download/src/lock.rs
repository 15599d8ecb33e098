//! Lets one process at a time write a file of a shared cache.
//!
//! It takes `flock`, as `huggingface_hub` and earlier releases do. But on Lustre, GPFS and some NFS mounts that reaches
//! no other machine, or is missing. So it also takes a lease, which needs only that creating a file is atomic.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::task::AbortHandle;

use crate::error::{Error, blocking};
use crate::lease::{self, Lease};
use crate::observer::Observer;

const FIRST_POLL: Duration = Duration::from_millis(20);
const LONGEST_POLL: Duration = Duration::from_millis(250);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// A lease that stays the same for so long has lost its holder.
const EXPIRY: Duration = Duration::from_secs(6);

/// Held until it is dropped.
pub struct Lock {
    holder: Arc<Holder>,
    renewing: AbortHandle,
}

/// What the lock shares with the task that renews its lease.
pub(crate) struct Holder {
    pub target: PathBuf,
    pub token: u64,
    pub done: AtomicU64,
    pub synced: AtomicU64,
    pub has_lost_its_copy: AtomicBool,
    /// `None` once the lock is released. It is locked during a renewal, which would otherwise overwrite the next lease.
    flock: Mutex<Option<File>>,
}

impl Lock {
    /// Like [`Self::acquire`], with the lock file beside `target`.
    pub async fn beside(target: &Path, total: Option<u64>, observer: &dyn Observer) -> Result<Self, Error> {
        Self::acquire(target, &lease::beside(target, "lock"), total, observer).await
    }

    /// Waits for the right to write `target`. Meanwhile `observer` gets the progress of the process that has it.
    pub async fn acquire(
        target: &Path,
        lock_file: &Path,
        total: Option<u64>,
        observer: &dyn Observer,
    ) -> Result<Self, Error> {
        let (mut pause, mut last_change) = (FIRST_POLL, (None, Instant::now()));
        loop {
            let (paths, is_expired) = ((target.to_owned(), lock_file.to_owned()), last_change.1.elapsed() > EXPIRY);
            let expired = last_change.0.filter(|_| is_expired);
            // The lock is made in there, so that it is released even if this future has been dropped.
            let (lease, done) = match blocking(target, move || Ok(Self::attempt(&paths.0, &paths.1, expired))).await?? {
                Attempt::Acquired(lock) => return Ok(lock),
                Attempt::Held { lease, done } => (lease, done),
            };
            if lease != last_change.0 {
                last_change = (lease, Instant::now());
            }
            if let Some(done) = done {
                observer.progress(done, total);
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_POLL.min(2 * pause);
        }
    }

    fn attempt(target: &Path, lock_file: &Path, expired: Option<Lease>) -> Result<Attempt, Error> {
        let in_lease = |cause| Error::io(&lease::lease_path(target), cause);
        if let Some(flock) = try_flock(lock_file).map_err(|cause| Error::io(lock_file, cause))? {
            if let Some(expired) = expired.filter(|expired| Lease::read(target).is_ok_and(|now| now == *expired)) {
                tracing::info!("resuming {}, whose download has been abandoned", target.display());
                lease::hand_on(target, expired.token, expired.synced).map_err(in_lease)?;
                expired.remove(target).map_err(in_lease)?;
            }
            let lease = Lease { token: fastrand::u64(1..), ..Lease::default() };
            create_folder_of(target).map_err(|cause| Error::io(target, cause))?;
            match lease.create(target) {
                Ok(()) => return Ok(Attempt::Acquired(Self::hold(target, lease.token, flock))),
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(in_lease(cause)),
            }
        }
        let lease = match Lease::read(target) {
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => return Err(in_lease(cause)),
            read => read.ok(),
        };
        let appended = || Some(lease::resumable(target).metadata().ok()?.len());
        Ok(Attempt::Held { lease, done: lease.map(|lease| lease.done).or_else(appended) })
    }

    fn hold(target: &Path, token: u64, flock: File) -> Self {
        let (target, flock) = (target.to_owned(), Mutex::new(Some(flock)));
        let holder = Arc::new(Holder {
            target,
            token,
            done: 0.into(),
            synced: 0.into(),
            has_lost_its_copy: false.into(),
            flock,
        });
        Self { renewing: tokio::spawn(keep_renewing(holder.clone())).abort_handle(), holder }
    }

    /// Whether a download under this lock has failed because another process took its copy, which happens if the lease
    /// could not be renewed in time. The caller should then tell its observer, and wait for the lock again.
    pub fn was_taken_over(&self) -> bool {
        self.holder.has_lost_its_copy.load(Relaxed)
    }

    pub(crate) fn holder(&self) -> &Holder {
        &self.holder
    }
}

enum Attempt {
    Acquired(Lock),
    Held { lease: Option<Lease>, done: Option<u64> },
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.renewing.abort();
        let Holder { target, token, flock, .. } = &*self.holder;
        let _flock = flock.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Err(error) = (Lease { token: *token, ..Lease::default() }).remove(target) {
            tracing::warn!("cannot remove {}: {error}", lease::lease_path(target).display());
        }
    }
}

/// A failure here does not end the download. That goes on until another process takes its copy.
async fn keep_renewing(holder: Arc<Holder>) {
    let mut has_warned = false;
    for renewals in 1.. {
        tokio::time::sleep(RENEWAL_INTERVAL).await;
        let (done, synced) = (holder.done.load(Relaxed), holder.synced.load(Relaxed));
        let (lease, own) = (Lease { token: holder.token, renewals, done, synced }, holder.clone());
        let renew = move || match *own.flock.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(_) => lease.renew(&own.target),
            None => Ok(()),
        };
        if let Err(error) = blocking(&lease::lease_path(&holder.target), renew).await
            && !std::mem::replace(&mut has_warned, true)
        {
            tracing::warn!("another process may download this file too: {error}");
        }
    }
}

/// `None` if another process holds it. Where there is no `flock`, the lease has to do.
fn try_flock(path: &Path) -> io::Result<Option<File>> {
    create_folder_of(path)?;
    let file = File::options().append(true).create(true).open(path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Ok(None),
        Err(TryLockError::Error(cause)) => tracing::debug!("{} cannot be locked: {cause}", path.display()),
    }
    Ok(Some(file))
}

fn create_folder_of(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
