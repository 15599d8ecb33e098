//! Allocation and copies.

use std::collections::BTreeMap;
use std::ffi::c_uint;

use memmap2::{MmapMut, MmapRaw};
use parking_lot::Mutex;

use super::{Out, driver, put};
use crate::context::Context;
use crate::handles::Handle;
use crate::status::{Status, require};

/// Portable, device-mapped and write-combined.
const HOST_ALLOC_FLAGS: c_uint = 0b111;

/// Pinned host buffers, by address.
static PINNED: Mutex<BTreeMap<usize, MmapRaw>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, size: usize) -> Status {
    driver("cuMemAlloc", || {
        let context = Context::current()?;
        put(address, || context.heap.lock().allocate(context.gpu, size))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    driver("cuMemFree", || {
        let context = Context::current()?;
        context.wait();
        if address == 0 { Ok(()) } else { context.heap.lock().free(address) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Status {
    driver("cuMemGetInfo", || {
        let gpu = Context::current()?.gpu;
        put(free, || Ok(gpu.free_bytes()))?;
        put(total, || Ok(gpu.total_bytes()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(address: u64, value: u8, size: usize, stream: Handle) -> Status {
    driver("cuMemsetD8Async", || {
        let context = Context::owning(stream)?;
        if size == 0 { Ok(()) } else { context.heap.lock().fill(address, size, value) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, size: usize, stream: Handle) -> Status {
    driver("cuMemcpyHtoDAsync", || {
        let context = Context::owning(stream)?;
        if size > 0 {
            require!(!from.is_null(), InvalidValue, "the source is null");
            let mut heap = context.heap.lock();
            let to = heap.bytes_mut(to, size)?;
            // SAFETY: the caller gives `size` readable bytes, and no host pointer reaches device memory.
            unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), size) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, size: usize, stream: Handle) -> Status {
    driver("cuMemcpyDtoHAsync", || {
        let context = Context::owning(stream)?;
        if size > 0 {
            require!(!to.is_null(), InvalidValue, "the destination is null");
            context.wait();
            let heap = context.heap.lock();
            let from = heap.bytes(from, size)?;
            // SAFETY: the caller gives `size` writable bytes, and no host pointer reaches device memory.
            unsafe { to.copy_from_nonoverlapping(from.as_ptr(), size) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: usize, stream: Handle) -> Status {
    driver("cuMemcpyDtoDAsync", || {
        let context = Context::owning(stream)?;
        if size > 0 {
            let mut heap = context.heap.lock();
            let bytes = heap.bytes(from, size)?.to_vec();
            require!(to.abs_diff(from) >= size as u64, InvalidValue, "the source and the destination overlap");
            heap.bytes_mut(to, size)?.copy_from_slice(&bytes);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(pointer: Out<*mut u8>, size: usize, flags: c_uint) -> Status {
    driver("cuMemHostAlloc", || {
        Context::current()?;
        require!(flags & !HOST_ALLOC_FLAGS == 0, InvalidValue, "unknown flags {flags:#x}");
        put(pointer, || {
            let buffer = MmapRaw::from(MmapMut::map_anon(size).map_err(|error| Status::OutOfMemory.because(error))?);
            let start = buffer.as_mut_ptr();
            PINNED.lock().insert(start.addr(), buffer);
            Ok(start)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(pointer: *mut u8) -> Status {
    driver("cuMemFreeHost", || {
        Context::current()?.wait();
        let buffer = PINNED.lock().remove(&pointer.addr());
        require!(buffer.is_some(), InvalidValue, "{pointer:p} is not from cuMemHostAlloc");
        Ok(())
    })
}
