//! One context's device memory.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapMut, MmapOptions, UncheckedAdvice};

use crate::MIB;
use crate::machine::{Charge, Gpu};
use crate::ranges::Ranges;
use crate::status::{Error, Result, Status, require};

/// The driver hands out large allocations in whole pages of this size.
const DEVICE_PAGE: u64 = 2 * MIB;

/// Device addresses are no host addresses, and no two allocations of any GPU ever share or adjoin one.
/// So an overrun, a stale pointer and another GPU's pointer all point at nothing.
static NEXT_ADDRESS: AtomicU64 = AtomicU64::new(0x2000_0000_0000);

struct Allocation {
    base: u64,
    bytes: MmapMut,
    written: Ranges,
    _charge: Charge,
}

#[derive(Default)]
pub struct Heap {
    /// In order of address.
    allocations: Vec<Allocation>,
}

impl Heap {
    pub fn allocate(&mut self, gpu: &'static Gpu, size: usize) -> Result<u64> {
        require!(size > 0, InvalidValue, "cannot allocate 0 bytes");
        let granule = if size as u64 > MIB { DEVICE_PAGE } else { 512 };
        let footprint = (size as u64).checked_next_multiple_of(granule).unwrap_or(u64::MAX);
        let charge = gpu.charge("an allocation", footprint)?;
        let mapping = MmapOptions::new().len(size).no_reserve_swap().map_anon();
        let bytes = mapping.map_err(|error| Status::OutOfMemory.because(format_args!("the host refused: {error}")))?;
        let base = NEXT_ADDRESS.fetch_add(footprint.next_multiple_of(DEVICE_PAGE) + DEVICE_PAGE, Ordering::Relaxed);
        self.allocations.push(Allocation { base, bytes, written: Ranges::default(), _charge: charge });
        Ok(base)
    }

    pub fn free(&mut self, address: u64) -> Result {
        let index = self.allocations.iter().position(|allocation| allocation.base == address).ok_or_else(|| {
            Status::InvalidValue.because(format_args!("no allocation of this GPU starts at {address:#x}"))
        })?;
        self.allocations.remove(index);
        Ok(())
    }

    pub fn check(&self, address: u64, size: usize) -> Result {
        self.locate(address, size).map(drop)
    }

    /// Bytes that must all have been written before.
    #[inline]
    pub fn read(&self, address: u64, size: usize) -> Result<&[u8]> {
        let (index, range) = self.locate(address, size)?;
        match self.allocations[index].written.first_gap(&range) {
            None => Ok(&self.allocations[index].bytes[range]),
            Some(offset) => Err(self.unwritten(index, offset)),
        }
    }

    /// As `read`, for a caller that needs no reason.
    #[inline]
    pub fn written(&self, address: u64, size: usize) -> Option<&[u8]> {
        let allocation = self.allocations.iter().rfind(|allocation| allocation.base <= address)?;
        let start = (address - allocation.base) as usize;
        let range = start..start.checked_add(size)?;
        allocation.written.first_gap(&range).map_or_else(|| allocation.bytes.get(range), |_| None)
    }

    /// Bytes of which the caller uses only some, having checked those with `read`.
    pub fn span(&self, address: u64, size: usize) -> Result<&[u8]> {
        let (index, range) = self.locate(address, size)?;
        Ok(&self.allocations[index].bytes[range])
    }

    /// Bytes that count as written from now on.
    #[inline]
    pub fn write(&mut self, address: u64, size: usize) -> Result<&mut [u8]> {
        let (index, range) = self.locate(address, size)?;
        let allocation = &mut self.allocations[index];
        allocation.written.insert(range.clone());
        Ok(&mut allocation.bytes[range])
    }

    /// Zeroes whole pages by handing them back to the host, so that clearing an arena costs nothing.
    pub fn fill(&mut self, address: u64, size: usize, value: u8) -> Result {
        let (index, range) = self.locate(address, size)?;
        let Allocation { bytes, written, .. } = &mut self.allocations[index];
        written.insert(range.clone());
        let page = DEVICE_PAGE as usize;
        let whole = range.start.next_multiple_of(page)..range.end / page * page;
        let dropped = value == 0 && !whole.is_empty() && {
            // SAFETY: nothing else borrows the mapping; it is private and anonymous, so dropped pages read as zero.
            unsafe { bytes.unchecked_advise_range(UncheckedAdvice::DontNeed, whole.start, whole.len()) }.is_ok()
        };
        if dropped {
            bytes[range.start..whole.start].fill(0);
            bytes[whole.end..range.end].fill(0);
        } else {
            bytes[range].fill(value);
        }
        Ok(())
    }

    #[inline]
    fn locate(&self, address: u64, size: usize) -> Result<(usize, Range<usize>)> {
        let nearest = self.allocations.iter().rposition(|allocation| allocation.base <= address);
        if let Some(index) = nearest {
            let allocation = &self.allocations[index];
            let start = (address - allocation.base) as usize;
            let end = start.saturating_add(size);
            if end <= allocation.bytes.len() {
                return Ok((index, start..end));
            }
        }
        Err(self.out_of_bounds(address, size, nearest))
    }

    #[cold]
    fn unwritten(&self, index: usize, offset: usize) -> Error {
        let Allocation { base, bytes, .. } = &self.allocations[index];
        let (address, length) = (base + offset as u64, bytes.len());
        Status::InvalidValue.because(format_args!(
            "it reads {address:#x} (offset {offset} in an allocation of {length} bytes), which was never written"
        ))
    }

    #[cold]
    fn out_of_bounds(&self, address: u64, size: usize, nearest: Option<usize>) -> Error {
        let hint = nearest.map(|index| &self.allocations[index]).map_or_else(String::new, |allocation| {
            format!(" (offset {} from one of {} bytes)", address - allocation.base, allocation.bytes.len())
        });
        Status::InvalidValue
            .because(format_args!("{size} bytes at {address:#x} are in no allocation of this GPU{hint}"))
    }
}
