//! One op interface, with a back end for the CPU and one for CUDA.
//!
//! A [`Device`] owns one arena. An [`Op`] names [`Tensor`]s in it, and allocates nothing.

#![allow(unsafe_code)]

pub mod check;
mod collective;
pub mod cpu;
pub mod cuda;
mod error;
mod op;
mod sample;
mod tensor;

use shardwright_planner::{Bytes, Dtype, Region};

pub use collective::Peers;
pub use error::{Error, Result};
pub use op::{Activate, Attend, Embed, KvCache, MatMul, Norm, Op, Rotate, Sample, Sum};
pub use sample::{SampleRequest, SampleResult};
pub use tensor::{Element, Tensor};

/// Where one rank computes. It stays on the thread that made it.
///
/// Work is done in the order given, and may still be under way until the next [`read`](Self::read).
pub trait Device {
    /// The format of weights and of the KV cache.
    fn dtype(&self) -> Dtype;

    /// The format in which matrix products take their input.
    fn operand(&self) -> Element;

    /// Frees the arena, and takes a new one full of zeros.
    fn allocate(&mut self, bytes: Bytes) -> Result<()>;

    fn write(&mut self, offset: u64, data: &[u8]) -> Result<()>;

    fn read(&mut self, offset: u64, data: &mut [u8]) -> Result<()>;

    fn run(&mut self, op: Op) -> Result<()>;

    /// Replaces f32 `values` by their sum over all ranks, with the same bits on each.
    ///
    /// `exchange` is scratch space, one element per rank larger than `values`.
    fn all_reduce(&mut self, values: Tensor, exchange: Region) -> Result<()>;
}

impl dyn Device + '_ {
    /// Reads a tensor of any float format.
    pub fn read_floats(&mut self, tensor: Tensor) -> Result<Vec<f32>> {
        let mut bytes = vec![0; tensor.bytes()];
        self.read(tensor.offset, &mut bytes)?;
        Ok(tensor.element.decode(&bytes))
    }
}
