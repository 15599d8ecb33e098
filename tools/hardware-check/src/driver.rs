//! Finds the CUDA driver's version and file, and whether it is the simulated one.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use shardwright_kernels::cuda::Library;

use crate::libraries::loaded_file;

const RTLD_LAZY: c_int = 1;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, symbol: *const c_char) -> *mut c_void;
}

pub struct Driver {
    /// With `minor`, the newest CUDA version that the driver supports.
    pub major: u32,
    pub minor: u32,
    pub is_simulated: bool,
    pub file: Option<PathBuf>,
}

impl Driver {
    /// Loads the driver without initialising it, which could hang on a faulty GPU.
    ///
    /// It uses the same file name as the runtime. cudarc's loader prefers `libcuda.so`, which may be a toolkit's stub.
    pub fn load() -> Result<Self> {
        Library::Driver.probe()?;
        let name = CString::new(Library::Driver.file())?;
        // SAFETY: the name ends with a NUL, and the library is already loaded, so none of its code runs.
        let library = unsafe { dlopen(name.as_ptr(), RTLD_LAZY) };
        ensure!(!library.is_null(), "cannot open {name:?} again");
        // SAFETY: the library is never closed, and the symbol ends with a NUL.
        let find = |symbol: &CStr| Some(unsafe { dlsym(library, symbol.as_ptr()) }).filter(|found| !found.is_null());

        let (address, mut version) = (find(c"cuDriverGetVersion").context("the driver has no version")?, 0);
        // SAFETY: this is the function's signature in `cuda.h`, and the pointer is to a live integer.
        let status = unsafe {
            std::mem::transmute::<*mut c_void, unsafe extern "C" fn(*mut c_int) -> c_int>(address)(&mut version)
        };
        ensure!(status == 0, "the driver does not tell its version: error {status}");
        Ok(Self {
            major: version as u32 / 1000,
            minor: version as u32 % 1000 / 10,
            // The simulator is one library that stands in for cuBLAS too. No real driver has this function.
            is_simulated: find(c"cublasGemmEx").is_some(),
            file: loaded_file("libcuda.so"),
        })
    }
}
