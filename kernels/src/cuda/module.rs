//! The compiled kernels, loaded on one GPU.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
use cudarc::driver::sys::{CUfunction, CUlaunchAttribute, CUlaunchAttributeValue, CUlaunchConfig, CUmodule, CUresult};

use super::attention_variant::AttentionVariant;
use super::compile::Program;
use super::context::Context;
use super::library::call;
use super::variant::Variant;
use super::{kernel_names, recurrent_variant};
use crate::{Error, Result};

/// Graphs can hold overlapping launches from CUDA 12.3.
const FIRST_DRIVER_TO_OVERLAP: i32 = 12030;
const FIRST_COMPUTE_TO_OVERLAP: u32 = 90;

/// Its context must be current whenever it is used or dropped.
pub(super) struct Module {
    module: CUmodule,
    functions: HashMap<&'static CStr, CUfunction>,
    pub variant: Variant,
    pub attention: AttentionVariant,
    /// Whether launches use programmatic dependent launch, which `overlap.cuh` describes.
    pub overlaps: bool,
}

pub(super) struct Grid {
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Grid {
    pub fn new(x: usize, y: usize, threads: usize) -> Self {
        Self { blocks: [x, y, 1], threads, shared_bytes: 0 }
    }
}

impl Module {
    /// Prefers the cubin, because a driver that is older than NVRTC refuses its PTX.
    pub fn load(variant: Variant, driver: i32) -> Result<Self> {
        let program = Program::cached(variant)?;
        let mut module = null_mut();
        let overlaps = variant.compute >= FIRST_COMPUTE_TO_OVERLAP && driver >= FIRST_DRIVER_TO_OVERLAP;
        // SAFETY: both images are NVRTC's own output, whole.
        let mut load = |image: &[u8]| unsafe { call!(driver::cuModuleLoadData(&mut module, image.as_ptr().cast())) };
        match load(&program.cubin) {
            Err(error) if error.is(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU) => load(&program.ptx),
            other => other,
        }?;
        let mut this = Self { module, functions: HashMap::new(), variant, attention: variant.attention(), overlaps };
        // Looking a kernel up also loads it, so all are in memory before anything is measured.
        let of_mixers = [this.attention.kernels(), recurrent_variant::kernels(variant.mixers)].concat();
        for name in kernel_names::all(variant.precision.packed_weights).chain(of_mixers.iter().map(|(name, _)| *name)) {
            let mut function = null_mut();
            // SAFETY: the module is loaded, and the name ends with a NUL.
            unsafe { call!(driver::cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
            this.functions.insert(name, function);
        }
        for (kernel, bytes) in of_mixers {
            let (function, bytes) = (this.functions[kernel], bytes as i32);
            // SAFETY: the function belongs to the loaded module.
            unsafe {
                call!(driver::cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes))
            }?;
        }
        Ok(this)
    }

    /// # Safety
    /// `arguments` must point to values of the kernel's parameter types, in order.
    pub unsafe fn launch(
        &self,
        context: &Context,
        kernel: &CStr,
        grid: Grid,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let missing = || Error::InvalidOp(format!("the kernel {kernel:?} is not compiled for {:?}", self.variant));
        let function = *self.functions.get(kernel).ok_or_else(missing)?;
        let mut overlap = CUlaunchAttribute {
            id: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let [x, y, z] = grid.blocks.map(|count| count as u32);
        let config = CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes as u32,
            hStream: context.stream,
            attrs: &raw mut overlap,
            numAttrs: self.overlaps.into(),
        };
        // SAFETY: the function belongs to the loaded module, and the caller vouches for the arguments.
        unsafe { call!(driver::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), null_mut())) }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is loaded, and its functions go with it.
        let _ = unsafe { call!(driver::cuModuleUnload(self.module)) };
    }
}
