//! Page-locked host memory, which a copy reads or writes only when its stream reaches it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use memmap2::{MmapMut, MmapRaw};
use parking_lot::Mutex;

use crate::status::{Result, Status, require};

/// By address.
static BUFFERS: Mutex<BTreeMap<usize, Arc<MmapRaw>>> = Mutex::new(BTreeMap::new());

pub fn allocate(size: usize) -> Result<*mut u8> {
    let buffer = MmapRaw::from(MmapMut::map_anon(size).map_err(|error| Status::OutOfMemory.because(error))?);
    let start = buffer.as_mut_ptr();
    BUFFERS.lock().insert(start.addr(), Arc::new(buffer));
    Ok(start)
}

pub fn free(pointer: *mut u8) -> Result {
    let buffer = BUFFERS.lock().remove(&pointer.addr());
    require!(buffer.is_some(), InvalidValue, "{pointer:p} is not from cuMemHostAlloc");
    Ok(())
}

/// A part of a pinned buffer. A graph may outlive the buffer.
pub struct Pinned {
    buffer: Weak<MmapRaw>,
    offset: usize,
    size: usize,
}

impl Pinned {
    /// None for pageable memory.
    pub fn find(pointer: *const u8, size: usize) -> Result<Option<Self>> {
        let buffers = BUFFERS.lock();
        let Some((start, buffer)) = buffers.range(..=pointer.addr()).next_back() else { return Ok(None) };
        let (offset, length) = (pointer.addr() - start, buffer.len());
        if offset >= length {
            return Ok(None);
        }
        require!(
            size <= length - offset,
            InvalidValue,
            "{size} bytes at offset {offset} overrun {length} pinned bytes"
        );
        Ok(Some(Self { buffer: Arc::downgrade(buffer), offset, size }))
    }

    pub fn read(&self, to: &mut [u8]) -> Result {
        let (buffer, to) = (self.buffer()?, &mut to[..self.size]);
        // SAFETY: `find` checked the range, `buffer` keeps it mapped, and `to` is device memory, which is elsewhere.
        unsafe { buffer.as_ptr().add(self.offset).copy_to_nonoverlapping(to.as_mut_ptr(), self.size) };
        Ok(())
    }

    pub fn write(&self, from: &[u8]) -> Result {
        let (buffer, from) = (self.buffer()?, &from[..self.size]);
        // SAFETY: as in `read`.
        unsafe { buffer.as_mut_ptr().add(self.offset).copy_from_nonoverlapping(from.as_ptr(), self.size) };
        Ok(())
    }

    fn buffer(&self) -> Result<Arc<MmapRaw>> {
        self.buffer.upgrade().ok_or_else(|| Status::IllegalAddress.because("the pinned buffer was freed"))
    }
}
