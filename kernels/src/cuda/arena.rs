//! A rank's GPU memory.

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use shardwright_ops::Bytes;

use super::context::Context;
use super::library::call;
use crate::span_within;
use crate::{Error, Result, Tensor};

/// The one allocation that a rank makes on its GPU. Its context must be current whenever it is used or dropped.
#[derive(Default)]
pub(super) struct Arena {
    base: CUdeviceptr,
    bytes: usize,
}

impl Arena {
    pub fn zeroed(context: &Context, bytes: Bytes) -> Result<Self> {
        let mut base = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(driver::cuMemAlloc_v2(&mut base, bytes.0 as usize)) }.map_err(|error| {
            if error.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) { Error::OutOfMemory(bytes) } else { error }
        })?;
        let arena = Self { base, bytes: bytes.0 as usize };
        // SAFETY: this is the allocation that was just made.
        unsafe { call!(driver::cuMemsetD8Async(base, 0, arena.bytes, context.stream)) }?;
        Ok(arena)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The address of a tensor that is known to lie in the arena.
    pub fn address(&self, tensor: Tensor) -> CUdeviceptr {
        self.base + tensor.offset
    }

    pub fn checked_address(&self, offset: u64, bytes: usize) -> Result<CUdeviceptr> {
        span_within(self.bytes, offset, bytes).map(|_| self.base + offset)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.base != 0 {
            // SAFETY: this is the allocation that `zeroed` made; the driver waits for work that uses it.
            let _ = unsafe { call!(driver::cuMemFree_v2(self.base)) };
        }
    }
}
