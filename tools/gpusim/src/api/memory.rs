//! Allocation and copies.

use std::ffi::c_uint;
use std::slice;

use super::{Out, driver, put};
use crate::context::Context;
use crate::device::Device;
use crate::handles::Handle;
use crate::pinned::{self, Pinned};
use crate::queue::{Work, forbid_during_capture};
use crate::status::{Status, require};

/// The flags for portable, device-mapped and write-combined memory.
const HOST_ALLOC_FLAGS: c_uint = 0b111;
/// With more pageable bytes than this on their way, an upload waits for the stream.
const STAGING_BYTES: usize = 64 << 20;

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, size: usize) -> Status {
    driver("cuMemAlloc", || {
        let context = Context::current()?;
        forbid_during_capture("allocating")?;
        put(address, || context.device.heap.lock().allocate(context.gpu, size))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    driver("cuMemFree", || {
        let context = Context::current()?;
        forbid_during_capture("freeing")?;
        context.wait_for_all()?;
        if address == 0 { Ok(()) } else { context.device.heap.lock().free(address) }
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
        let (context, stream) = Context::with_stream(stream)?;
        if size == 0 {
            return Ok(());
        }
        context.device.heap.lock().check(address, size)?;
        context.submit(&stream, Work::transfer("a memset", move |on| on.heap.lock().fill(address, size, value)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, size: usize, stream: Handle) -> Status {
    const NAME: &str = "a copy to the device";
    driver("cuMemcpyHtoDAsync", || {
        let (context, stream) = Context::with_stream(stream)?;
        if size == 0 {
            return Ok(());
        }
        require!(!from.is_null(), InvalidValue, "the source is null");
        context.device.heap.lock().check(to, size)?;
        if let Some(from) = Pinned::find(from, size)? {
            return context.submit(&stream, Work::transfer(NAME, move |on| from.read(on.heap.lock().write(to, size)?)));
        }
        stream.refuse_if_captured("copying pageable memory")?;
        // SAFETY: the caller gives `size` readable bytes.
        let staged = unsafe { slice::from_raw_parts(from, size) }.to_vec();
        let is_full = stream.stage(size) > STAGING_BYTES;
        let copy = move |on: &Device| on.heap.lock().write(to, size).map(|to| to.copy_from_slice(&staged));
        context.submit(&stream, Work::transfer(NAME, copy))?;
        if is_full { context.wait(&stream.end()) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, size: usize, stream: Handle) -> Status {
    const NAME: &str = "a copy to the host";
    driver("cuMemcpyDtoHAsync", || {
        let (context, stream) = Context::with_stream(stream)?;
        if size == 0 {
            return Ok(());
        }
        require!(!to.is_null(), InvalidValue, "the destination is null");
        context.device.heap.lock().check(from, size)?;
        if let Some(to) = Pinned::find(to, size)? {
            return context.submit(&stream, Work::transfer(NAME, move |on| to.write(on.heap.lock().read(from, size)?)));
        }
        stream.refuse_if_captured("copying pageable memory")?;
        context.submit(&stream, Work::transfer(NAME, move |on| on.heap.lock().read(from, size).map(drop)))?;
        context.wait(&stream.end())?;
        let heap = context.device.heap.lock();
        // SAFETY: the caller gives `size` writable bytes, and no host pointer reaches device memory.
        unsafe { to.copy_from_nonoverlapping(heap.read(from, size)?.as_ptr(), size) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: usize, stream: Handle) -> Status {
    driver("cuMemcpyDtoDAsync", || {
        let (context, stream) = Context::with_stream(stream)?;
        if size == 0 {
            return Ok(());
        }
        [from, to].into_iter().try_for_each(|address| context.device.heap.lock().check(address, size))?;
        require!(to.abs_diff(from) >= size as u64, InvalidValue, "the source and the destination overlap");
        let copy = move |on: &Device| {
            let mut heap = on.heap.lock();
            let bytes = heap.read(from, size)?.to_vec();
            heap.write(to, size).map(|to| to.copy_from_slice(&bytes))
        };
        context.submit(&stream, Work::transfer("a copy within the device", copy))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(pointer: Out<*mut u8>, size: usize, flags: c_uint) -> Status {
    driver("cuMemHostAlloc", || {
        Context::current()?;
        require!(flags & !HOST_ALLOC_FLAGS == 0, InvalidValue, "unknown flags {flags:#x}");
        forbid_during_capture("allocating")?;
        put(pointer, || pinned::allocate(size))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(pointer: *mut u8) -> Status {
    driver("cuMemFreeHost", || {
        let context = Context::current()?;
        forbid_during_capture("freeing")?;
        context.wait_for_all()?;
        pinned::free(pointer)
    })
}
