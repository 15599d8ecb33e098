//! The files beside a download, and the lease that says who writes it.
//!
//! ```text
//! NAME.lease               its holder rewrites it every second
//! NAME.TOKEN.incomplete    the holder's own copy, which may have gaps
//! NAME.incomplete          a start of the file with no gap, which nobody writes: the next holder resumes from it
//! ```
//!
//! The token is random, because all pods have the same process id. No clocks are compared, because machines' differ.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

/// What a lease file holds.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Lease {
    pub token: u64,
    pub renewals: u64,
    /// For the progress that those who wait report.
    pub done: u64,
    /// The length of the holder's copy that has no gap, and would survive a power cut.
    pub synced: u64,
}

impl Lease {
    /// A lease that cannot be parsed is still someone's: its holder may be about to write it.
    pub fn read(target: &Path) -> io::Result<Self> {
        let mut text = Vec::new();
        File::open(lease_path(target))?.take(256).read_to_end(&mut text)?;
        let text = String::from_utf8_lossy(&text);
        let numbers: Option<Vec<u64>> = text.split_whitespace().map(|word| word.parse().ok()).collect();
        Ok(match numbers.as_deref() {
            Some(&[token, renewals, done, synced]) => Self { token, renewals, done, synced },
            _ => Self::default(),
        })
    }

    /// Fails with `AlreadyExists` if there is a lease. Unlike `flock`, that holds between the clients of any NFS server.
    pub fn create(&self, target: &Path) -> io::Result<()> {
        let path = lease_path(target);
        self.write_to(File::create_new(&path)?).inspect_err(|_| _ = fs::remove_file(&path))
    }

    /// The file is opened anew each time, because NFS shows a write to others once the file is closed.
    pub fn renew(&self, target: &Path) -> io::Result<()> {
        if Self::read(target)?.token != self.token {
            return Err(io::Error::other("another process has taken it over"));
        }
        self.write_to(File::options().write(true).open(lease_path(target))?)
    }

    /// Removes the lease, if it is still this one.
    pub fn remove(&self, target: &Path) -> io::Result<()> {
        match Self::read(target) {
            Ok(current) if current.token == self.token => ignoring_absence(fs::remove_file(lease_path(target))),
            other => ignoring_absence(other.map(drop)),
        }
    }

    /// Always as long, so that a full disk does not stop a renewal.
    fn write_to(&self, mut file: File) -> io::Result<()> {
        let Self { token, renewals, done, synced } = self;
        file.write_all(format!("{token:020} {renewals:020} {done:020} {synced:020}\n").as_bytes())
    }
}

/// Leaves the first `length` bytes of the copy of `token` for the next holder, and removes the rest.
pub fn hand_on(target: &Path, token: u64, length: u64) -> io::Result<()> {
    // Of several processes that try this at once, only one can rename the copy, and so only one truncates it.
    let taken = own_copy(target, fastrand::u64(..));
    if let Err(error) = fs::rename(own_copy(target, token), &taken) {
        return ignoring_absence(Err(error));
    }
    let keep = || {
        let file = File::options().write(true).open(&taken)?;
        file.set_len(length.min(file.metadata()?.len()))?;
        file.sync_data()?;
        fs::rename(&taken, resumable(target))
    };
    if length > 0 && keep().is_ok() { Ok(()) } else { fs::remove_file(&taken) }
}

pub fn own_copy(target: &Path, token: u64) -> PathBuf {
    beside(target, &format!("{token:016x}.incomplete"))
}

/// Earlier releases append to this file, under `flock`.
pub fn resumable(target: &Path) -> PathBuf {
    beside(target, "incomplete")
}

pub fn lease_path(target: &Path) -> PathBuf {
    beside(target, "lease")
}

pub fn beside(target: &Path, extension: &str) -> PathBuf {
    target.with_added_extension(extension)
}

pub fn ignoring_absence(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
