//! NVML. It sees every GPU, whatever `CUDA_VISIBLE_DEVICES` says, and needs no context.

use std::ffi::{c_char, c_uint};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::{Out, boundary, put, text};
use crate::handles::Handle;
use crate::machine::{Gpu, Machine};
use crate::status::{Result, Status, require};

const MEMORY_V2: c_uint = size_of::<Memory>() as c_uint | 2 << 24;

/// Initialisations less shutdowns.
static USERS: AtomicUsize = AtomicUsize::new(0);

/// An `nvmlMemory_v2_t`.
#[repr(C)]
struct Memory {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

/// An `nvmlReturn_t`.
#[repr(u32)]
enum NvmlStatus {
    Success = 0,
    Uninitialized = 1,
    InvalidArgument = 2,
    NotFound = 6,
    DriverNotLoaded = 9,
    Unknown = 999,
}

fn nvml(function: &str, body: impl FnOnce() -> Result) -> NvmlStatus {
    match boundary(function, body) {
        Status::Success => NvmlStatus::Success,
        Status::NotInitialized => NvmlStatus::Uninitialized,
        Status::InvalidValue => NvmlStatus::InvalidArgument,
        Status::NotFound => NvmlStatus::NotFound,
        Status::NoDevice => NvmlStatus::DriverNotLoaded,
        _ => NvmlStatus::Unknown,
    }
}

fn gpus() -> Result<impl Iterator<Item = &'static Gpu>> {
    require!(USERS.load(SeqCst) > 0, NotInitialized, "nvmlInit has not succeeded");
    Ok(Machine::get()?.gpus.iter())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> NvmlStatus {
    nvml("nvmlInit", || {
        if Machine::get()?.gpus.is_empty() {
            return Err(Status::NoDevice.quietly());
        }
        USERS.fetch_add(1, SeqCst);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> NvmlStatus {
    nvml("nvmlShutdown", || {
        let released = USERS.fetch_update(SeqCst, SeqCst, |users| users.checked_sub(1));
        released.map(drop).map_err(|_| Status::NotInitialized.because("nvmlInit has not succeeded"))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: Out<Handle>) -> NvmlStatus {
    nvml("nvmlDeviceGetHandleByUUID", || {
        // SAFETY: the caller gives a C string.
        let uuid = unsafe { text(uuid) }?;
        let gpu = gpus()?.find(|gpu| gpu.uuid_text() == uuid);
        put(device, || gpu.map(|gpu| gpu.handle).ok_or_else(|| Status::NotFound.because(format!("no GPU is `{uuid}`"))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(device: Handle, memory: Option<&mut Memory>) -> NvmlStatus {
    nvml("nvmlDeviceGetMemoryInfo", || {
        let gpu = gpus()?.find(|gpu| gpu.handle == device);
        let gpu = gpu.ok_or_else(|| Status::InvalidValue.because("the handle is not a device"))?;
        let memory = memory.filter(|memory| memory.version == MEMORY_V2);
        let memory = memory.ok_or_else(|| Status::InvalidValue.because("the result is not an nvmlMemory_v2_t"))?;
        let (total, usable, free) = (gpu.label_bytes(), gpu.total_bytes(), gpu.free_bytes());
        *memory = Memory { version: MEMORY_V2, total, reserved: total - usable, free, used: usable - free };
        Ok(())
    })
}
