//! Copies between host and GPU through pinned memory. They run at the full speed of the bus, and uploads do not block.

use std::collections::VecDeque;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUdeviceptr, CUevent, CUevent_flags};

use super::context::Context;
use super::library::call;
use crate::{Error, Result};

const BUFFER_BYTES: usize = 8 << 20;

/// Two buffers: one is filled while the other drains. Its context must be current whenever it is used or dropped.
pub(super) struct Staging {
    filling: Buffer,
    draining: Buffer,
    used: usize,
}

/// Copies to the host that are collected later. Its context must be current whenever it is used or dropped.
pub(super) struct Readback {
    idle: Vec<Buffer>,
    /// Oldest first, each with its length.
    under_way: VecDeque<(Buffer, usize)>,
}

struct Buffer {
    memory: *mut u8,
    /// Completes when the last copy from or to the buffer has.
    drained: CUevent,
}

impl Staging {
    pub fn new() -> Result<Self> {
        Ok(Self { filling: Buffer::new(BUFFER_BYTES)?, draining: Buffer::new(BUFFER_BYTES)?, used: 0 })
    }

    /// # Safety
    /// `target` must be the start of `data.len()` bytes of device memory.
    pub unsafe fn upload(&mut self, context: &Context, target: CUdeviceptr, data: &[u8]) -> Result<()> {
        for (chunk, target) in data.chunks(BUFFER_BYTES).zip((target..).step_by(BUFFER_BYTES)) {
            let pinned = self.reserve(context, chunk.len())?;
            // SAFETY: the reserved bytes are ours until this copy is done; the caller vouches for `target`.
            unsafe {
                pinned.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                call!(driver::cuMemcpyHtoDAsync_v2(target, pinned.cast(), chunk.len(), context.stream))?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// `source` must be the start of `data.len()` bytes of device memory.
    pub unsafe fn download(&mut self, context: &Context, source: CUdeviceptr, data: &mut [u8]) -> Result<()> {
        for (chunk, source) in data.chunks_mut(BUFFER_BYTES).zip((source..).step_by(BUFFER_BYTES)) {
            let pinned = self.reserve(context, chunk.len())?;
            // SAFETY: the reserved bytes are ours, and are read only after the copy; the caller vouches for `source`.
            unsafe {
                call!(driver::cuMemcpyDtoHAsync_v2(pinned.cast(), source, chunk.len(), context.stream))?;
                context.synchronize()?;
                pinned.copy_to_nonoverlapping(chunk.as_mut_ptr(), chunk.len());
            }
            // The stream is empty, so no upload needs its bytes any more.
            self.used = 0;
        }
        Ok(())
    }

    /// Returns `bytes` bytes of pinned memory that no copy in flight is using.
    fn reserve(&mut self, context: &Context, bytes: usize) -> Result<*mut u8> {
        if self.used + bytes > BUFFER_BYTES {
            // SAFETY: both events and the stream are alive.
            unsafe {
                call!(driver::cuEventRecord(self.filling.drained, context.stream))?;
                call!(driver::cuEventSynchronize(self.draining.drained))?;
            }
            std::mem::swap(&mut self.filling, &mut self.draining);
            self.used = 0;
        }
        let start = self.filling.memory.wrapping_add(self.used);
        self.used += bytes.next_multiple_of(64);
        Ok(start)
    }
}

impl Readback {
    pub const BYTES: usize = 2 << 20;

    pub fn new() -> Result<Self> {
        Ok(Self { idle: vec![Buffer::new(Self::BYTES)?, Buffer::new(Self::BYTES)?], under_way: VecDeque::new() })
    }

    /// # Safety
    /// `source` must be the start of `bytes` bytes of device memory.
    pub unsafe fn begin(&mut self, context: &Context, source: CUdeviceptr, bytes: usize) -> Result<()> {
        let buffer = self.idle.pop_if(|_| bytes <= Self::BYTES);
        let buffer =
            buffer.ok_or_else(|| Error::InvalidOp(format!("no buffer is free for a read of {bytes} bytes")))?;
        // SAFETY: the buffer is large enough, and is not read before its event; the caller vouches for `source`.
        unsafe {
            if bytes > 0 {
                call!(driver::cuMemcpyDtoHAsync_v2(buffer.memory.cast(), source, bytes, context.stream))?;
            }
            call!(driver::cuEventRecord(buffer.drained, context.stream))?;
        }
        self.under_way.push_back((buffer, bytes));
        Ok(())
    }

    pub fn finish(&mut self, data: &mut [u8]) -> Result<()> {
        let oldest = self.under_way.pop_front_if(|(_, bytes)| *bytes == data.len());
        let (buffer, bytes) = oldest.ok_or_else(|| Error::InvalidOp("no read of that size is under way".into()))?;
        // SAFETY: the event is alive, and once it has passed, the copy has filled so many bytes.
        unsafe {
            call!(driver::cuEventSynchronize(buffer.drained))?;
            buffer.memory.copy_to_nonoverlapping(data.as_mut_ptr(), bytes);
        }
        self.idle.push(buffer);
        Ok(())
    }
}

impl Buffer {
    fn new(bytes: usize) -> Result<Self> {
        let mut buffer = Self { memory: null_mut(), drained: null_mut() };
        // SAFETY: both pointers are to live handles.
        unsafe {
            call!(driver::cuMemHostAlloc((&raw mut buffer.memory).cast(), bytes, 0))?;
            call!(driver::cuEventCreate(&mut buffer.drained, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        }
        Ok(buffer)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: each is alive or null, which the driver refuses; freeing waits for copies in flight.
        unsafe {
            let _ = call!(driver::cuEventDestroy_v2(self.drained));
            let _ = call!(driver::cuMemFreeHost(self.memory.cast()));
        }
    }
}
