//! Finding GPUs, and one rank's context and stream.

use std::ffi::CStr;
use std::ptr::null_mut;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
};
use cudarc::driver::sys::{CUcontext, CUdevice, CUresult, CUstream, CUstream_flags, CUuuid};
use shardwright_ops::Bytes;

use super::library::{Library, call};
use crate::{Error, Result};

/// A GPU that CUDA can see. Finding it makes no context, and so takes none of its memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    pub name: String,
    /// In NVML's format. NVML and CUDA number GPUs differently, so they are matched by this.
    pub uuid: String,
    pub compute: u32,
    pub memory: Bytes,
    handle: CUdevice,
}

impl GpuInfo {
    pub fn is_mig_instance(&self) -> bool {
        self.uuid.starts_with("MIG-")
    }

    /// Makes a context that holds nothing, gives `inspect` the memory that is then free, and ends the context.
    /// This thread is left with no current context.
    pub fn with_bare_context<T>(&self, inspect: impl FnOnce(Bytes) -> T) -> Result<T> {
        let outcome = Context::new(self).and_then(|context| context.free_memory().map(inspect));
        // SAFETY: the driver is initialised, and null stands for no context.
        unsafe { call!(driver::cuCtxSetCurrent(null_mut())) }.and(outcome)
    }
}

/// At least one GPU, in CUDA's order.
pub fn gpus() -> Result<Vec<GpuInfo>> {
    Library::Driver.probe()?;
    let mut count = 0;
    // SAFETY: the driver is loaded, and the pointer is to a live integer.
    unsafe {
        call!(driver::cuInit(0))
            .map_err(|error| if error.is(CUresult::CUDA_ERROR_NO_DEVICE) { Error::NoGpu } else { error })?;
        call!(driver::cuDeviceGetCount(&mut count))?;
    }
    if count > 0 { (0..count).map(describe).collect() } else { Err(Error::NoGpu) }
}

fn describe(ordinal: i32) -> Result<GpuInfo> {
    let (mut handle, mut major, mut minor, mut memory) = (0, 0, 0, 0);
    let (mut name, mut uuid) = ([0u8; 256], CUuuid { bytes: [0; 16] });
    // SAFETY: the driver is initialised, and every pointer is to a live value of the stated size.
    unsafe {
        call!(driver::cuDeviceGet(&mut handle, ordinal))?;
        call!(driver::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, handle))?;
        call!(driver::cuDeviceGetUuid_v2(&mut uuid, handle))?;
        call!(driver::cuDeviceGetAttribute(&mut major, MAJOR, handle))?;
        call!(driver::cuDeviceGetAttribute(&mut minor, MINOR, handle))?;
        call!(driver::cuDeviceTotalMem_v2(&mut memory, handle))?;
    }
    let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    // As in "NVIDIA A100-SXM4-40GB MIG 3g.20gb". The UUID is then the instance's own.
    let kind = if name.contains(" MIG ") { "MIG" } else { "GPU" };
    Ok(GpuInfo {
        name,
        uuid: format!("{kind}-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]),
        compute: (major * 10 + minor) as u32,
        memory: Bytes(memory as u64),
        handle,
    })
}

/// A GPU's primary context, and the one stream that a rank uses.
pub(super) struct Context {
    device: CUdevice,
    context: CUcontext,
    pub stream: CUstream,
}

impl Context {
    pub fn new(gpu: &GpuInfo) -> Result<Self> {
        let mut context = null_mut();
        // SAFETY: `gpu` came from the initialised driver, and the pointer is to a live handle.
        unsafe { call!(driver::cuDevicePrimaryCtxRetain(&mut context, gpu.handle)) }?;
        let mut this = Self { device: gpu.handle, context, stream: null_mut() };
        this.enter()?;
        // SAFETY: the context is current, and the pointer is to a live handle.
        unsafe { call!(driver::cuStreamCreate(&mut this.stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(this)
    }

    /// Makes the context current. Every entry to the back end does this, so no call reaches another GPU.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        unsafe { call!(driver::cuCtxSetCurrent(self.context)) }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { call!(driver::cuStreamSynchronize(self.stream)) }
    }

    pub fn free_memory(&self) -> Result<Bytes> {
        self.enter()?;
        self.synchronize()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the context is current, and both pointers are to live integers.
        unsafe { call!(driver::cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(Bytes(free as u64))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: both were made by `new`, and all that used them has been dropped.
        unsafe {
            if !self.stream.is_null() {
                let _ = call!(driver::cuStreamDestroy_v2(self.stream));
            }
            let _ = call!(driver::cuDevicePrimaryCtxRelease_v2(self.device));
        }
    }
}
