//! A file whose parts arrive in any order, and which can be read meanwhile.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};

use tokio::sync::watch;

/// With up to this many parts in a file, the connections all stay busy until close to the end.
const PARTS: u64 = 128;
/// A smaller part would spend most of its time on the round trip.
const MIN_PART_BYTES: u64 = 1 << 20;
/// A restart loses the parts that were under way.
const MAX_PART_BYTES: u64 = 32 << 20;
/// Keeps the list of parts short, whatever size a server announces.
const MAX_PARTS: u64 = 1 << 14;

/// How much one request asks for of a file of `size` bytes. Files that are downloaded together take turns, part by part.
pub fn part_bytes(size: u64) -> u64 {
    // Servers read in powers of two: Docker's registry reads 4 MiB at a time, however little is asked for.
    size.div_ceil(PARTS).clamp(MIN_PART_BYTES, MAX_PART_BYTES).next_power_of_two().max(size.div_ceil(MAX_PARTS))
}

/// Its bytes have not been checked against any hash yet.
pub struct GrowingFile {
    file: File,
    size: Option<u64>,
    parts: watch::Sender<Parts>,
    /// Held for reading during each write, so that none is under way once this is false.
    is_writable: RwLock<bool>,
    waiting_readers: AtomicUsize,
}

struct Parts {
    part_bytes: u64,
    /// What each part still lacks. It fills from its start.
    missing: Vec<Range<u64>>,
    /// Those that no connection has taken yet.
    unclaimed: BTreeSet<usize>,
    /// Those of the unclaimed that a reader waits for.
    awaited: BTreeSet<usize>,
    done: u64,
    is_closed: bool,
}

impl Parts {
    /// The first byte from `offset` on that has not arrived, or else the end of the file.
    fn first_gap(&self, offset: u64) -> u64 {
        let gap = self.missing.iter().skip(self.index(offset)).find(|missing| !missing.is_empty());
        let end = self.missing.last().map_or(0, |last| last.end);
        gap.map_or(end, |gap| gap.start).max(offset)
    }

    fn index(&self, offset: u64) -> usize {
        (offset / self.part_bytes) as usize
    }

    fn is_complete(&self) -> bool {
        self.unclaimed.is_empty() && self.missing.iter().rev().all(Range::is_empty)
    }
}

impl GrowingFile {
    /// `file` already holds the first `kept` bytes.
    pub(crate) fn new(file: File, size: Option<u64>, kept: u64) -> Self {
        let part_bytes = size.map_or(u64::MAX, part_bytes);
        let end = size.unwrap_or(u64::MAX);
        let missing = Vec::from_iter((0..end.div_ceil(part_bytes)).map(|index| {
            let (start, end) = (index * part_bytes, (index + 1).saturating_mul(part_bytes).min(end));
            kept.clamp(start, end)..end
        }));
        let unclaimed = (0..missing.len()).filter(|index| !missing[*index].is_empty()).collect();
        let parts = Parts { part_bytes, missing, unclaimed, awaited: BTreeSet::new(), done: kept, is_closed: false };
        Self { file, size, parts: watch::Sender::new(parts), is_writable: RwLock::new(true), waiting_readers: 0.into() }
    }

    /// The size that it will have, if the server has announced one.
    pub fn size(&self) -> Option<u64> {
        self.size
    }

    /// Blocks until the bytes have arrived, and has them requested before any others. Fails if the download does.
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset.saturating_add(buffer.len() as u64);
        if self.parts.borrow().first_gap(offset) < end {
            self.parts.send_if_modified(|parts| {
                let spanned = parts.index(offset)..=parts.index(end - 1);
                parts.awaited.extend(parts.unclaimed.range(spanned));
                false
            });
            self.waiting_readers.fetch_add(1, Relaxed);
            let first_gap = futures::executor::block_on(self.arrival(offset..end));
            self.waiting_readers.fetch_sub(1, Relaxed);
            if first_gap < end {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "its download has ended before these bytes"));
            }
        }
        self.file.read_exact_at(buffer, offset)
    }

    /// Whether a reader is blocked until more arrives.
    pub fn is_awaited(&self) -> bool {
        self.waiting_readers.load(Relaxed) > 0
    }

    /// Waits until `range` has arrived, or no more will. Returns the first byte from its start on that is missing.
    pub(crate) async fn arrival(&self, range: Range<u64>) -> u64 {
        let is_over =
            |parts: &Parts| parts.is_closed || parts.first_gap(range.start) >= range.end || parts.is_complete();
        let mut changes = self.parts.subscribe();
        changes.wait_for(is_over).await.map_or(range.start, |parts| parts.first_gap(range.start))
    }

    /// Takes the part to request next.
    pub(crate) fn claim(&self) -> Option<Range<u64>> {
        let mut claimed = None;
        self.parts.send_if_modified(|parts| {
            if let Some(index) = parts.awaited.pop_first().or(parts.unclaimed.first().copied()) {
                parts.unclaimed.remove(&index);
                claimed = Some(parts.missing[index].clone());
            }
            false
        });
        claimed
    }

    pub(crate) fn has_unclaimed(&self) -> bool {
        !self.parts.borrow().unclaimed.is_empty()
    }

    /// `bytes` must continue a part that the caller has claimed. So no byte changes once it can be read.
    pub(crate) fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let is_writable = self.is_writable.read().unwrap_or_else(PoisonError::into_inner);
        if !*is_writable {
            return Err(io::Error::other("its download has ended"));
        }
        self.file.write_all_at(bytes, offset)?;
        self.parts.send_modify(|parts| {
            let index = parts.index(offset);
            parts.missing[index].start += bytes.len() as u64;
            parts.done += bytes.len() as u64;
        });
        Ok(())
    }

    /// For a file of unknown size: what has arrived is all.
    pub(crate) fn end_here(&self) {
        self.parts.send_modify(|parts| parts.missing.iter_mut().for_each(|missing| missing.end = missing.start));
    }

    /// Ends the writing, and fails the reads that wait.
    pub(crate) fn close(&self) {
        *self.is_writable.write().unwrap_or_else(PoisonError::into_inner) = false;
        self.parts.send_modify(|parts| parts.is_closed = true);
    }

    pub(crate) fn done(&self) -> u64 {
        self.parts.borrow().done
    }

    /// The length of its start that has no gap.
    pub(crate) fn prefix(&self) -> u64 {
        self.parts.borrow().first_gap(0)
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
    }
}
