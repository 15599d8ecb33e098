//! The compiled kernels, loaded on one GPU.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{CUfunction, CUmodule, CUresult};

use super::Program;
use super::context::Context;
use super::library::call;
use crate::Result;

const KERNELS: [&CStr; 7] = [c"activate", c"attend", c"embed", c"rms_norm", c"rotate", c"sample", c"sum"];

/// Its context must be current whenever it is used or dropped.
pub(super) struct Module {
    module: CUmodule,
    functions: HashMap<&'static CStr, CUfunction>,
}

pub(super) struct Grid {
    pub blocks: (usize, usize),
    pub threads: usize,
}

impl Module {
    /// Prefers the cubin, because a driver that is older than NVRTC refuses its PTX.
    pub fn load(program: &Program) -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: both images are NVRTC's own output, whole.
        let mut load = |image: &[u8]| unsafe { call!(driver::cuModuleLoadData(&mut module, image.as_ptr().cast())) };
        match load(&program.cubin) {
            Err(error) if error.is(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU) => load(&program.ptx),
            other => other,
        }?;
        let mut this = Self { module, functions: HashMap::new() };
        // Looking a kernel up also loads it, so all are in memory before anything is measured.
        for name in KERNELS {
            let mut function = null_mut();
            // SAFETY: the module is loaded, and the name ends with a NUL.
            unsafe { call!(driver::cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
            this.functions.insert(name, function);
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
        let (function, (x, y)) = (self.functions[kernel], grid.blocks);
        let (x, y, threads, arguments) = (x as u32, y as u32, grid.threads as u32, arguments.as_mut_ptr());
        // SAFETY: the function belongs to the loaded module, and the caller vouches for the arguments.
        unsafe {
            call!(driver::cuLaunchKernel(function, x, y, 1, threads, 1, 1, 0, context.stream, arguments, null_mut()))
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is loaded, and its functions go with it.
        let _ = unsafe { call!(driver::cuModuleUnload(self.module)) };
    }
}
