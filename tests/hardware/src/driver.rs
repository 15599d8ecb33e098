//! Which CUDA driver this is.

use anyhow::{Result, anyhow};
use cudarc::driver::sys;
use shardwright_kernels::cuda::Library;

pub struct Driver {
    /// The newest CUDA that it runs.
    pub major: u32,
    pub minor: u32,
    pub is_simulated: bool,
}

impl Driver {
    /// Loads the driver without starting it, which could hang on a sick GPU.
    pub fn load() -> Result<Self> {
        Library::Driver.probe()?;
        let mut version = 0;
        // SAFETY: the driver is loaded, and the pointer is to a live integer.
        let status = unsafe { sys::cuDriverGetVersion(&mut version) };
        status.result().map_err(|error| anyhow!("the driver does not tell its version: {:?}", error.0))?;
        // The simulator is one library that stands in for cuBLAS too. No real driver has this function.
        // SAFETY: the driver is loaded, and the address is only looked up, never used.
        let is_simulated = unsafe { sys::culib().get::<*const ()>(b"cublasGemmEx") }.is_ok();
        Ok(Self { major: version as u32 / 1000, minor: version as u32 % 1000 / 10, is_simulated })
    }
}
