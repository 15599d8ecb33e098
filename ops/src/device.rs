//! The interface that every back end implements.

use crate::attention::Heads;
use crate::bytes::{Bytes, Region};
use crate::dtype::Dtype;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::op::Op;
use crate::precision::Precision;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// One rank's GPU or CPU threads. It must stay on the thread that made it.
///
/// Its memory is one allocation, the arena, and tensors are offsets into that. Work runs in the order given, and may be
/// asynchronous until the next [`read`](Self::read).
pub trait Device {
    fn precision(&self) -> Precision;

    /// The format of 16-bit weights.
    fn dtype(&self) -> Dtype {
        self.precision().dtype
    }

    /// The format in which matrix products take their input: f32 on the CPU, and 16 bits on a GPU.
    fn activation_dtype(&self) -> Element;

    /// The most tokens in one tile of attention: in decoding, and in prefill. None if the device does not use split-KV
    /// for these heads.
    fn attention_tile(&self, _heads: Heads) -> Option<[usize; 2]> {
        None
    }

    /// Replaces the arena with a new one, full of zeros.
    fn allocate(&mut self, bytes: Bytes) -> Result<()>;

    fn write(&mut self, offset: u64, data: &[u8]) -> Result<()>;

    fn read(&mut self, offset: u64, data: &mut [u8]) -> Result<()>;

    fn run(&mut self, op: Op) -> Result<()>;

    /// Sums `values` over all ranks. They are `[rows, columns]`, f32 or the activation dtype. Every rank gets the same
    /// bits.
    ///
    /// The result is `[parts × rows, columns]`. With one part it is the sum. Otherwise it is each rank's values, and
    /// [`FusedAddRmsNorm`](crate::FusedAddRmsNorm) adds them up as it reads them, which saves a launch.
    ///
    /// `exchange` is scratch space. It must be larger than `values` by at least one element for each rank.
    fn all_reduce(&mut self, values: Tensor, exchange: Region) -> Result<Tensor>;

    /// Where [`all_reduce`](Self::all_reduce) leaves its result for these arguments. It does no work.
    fn all_reduce_output(&self, values: Tensor, exchange: Region) -> Tensor;

    /// `rows` is `[ranks, columns]`, with this rank's row filled in. Fills in the other ranks' rows.
    fn all_gather(&mut self, rows: Tensor) -> Result<()>;

    /// The GPU address of `tensor`, for a library such as NCCL. It is valid until the next
    /// [`allocate`](Self::allocate).
    fn data_ptr(&self, tensor: Tensor) -> Result<u64> {
        Err(Error::InvalidOp(format!("{tensor:?} is not on a GPU")))
    }
}

impl dyn Device + '_ {
    /// Reads a tensor of any float format.
    pub fn read_floats(&mut self, tensor: Tensor) -> Result<Vec<f32>> {
        let mut bytes = vec![0; tensor.bytes()];
        self.read(tensor.offset, &mut bytes)?;
        Ok(tensor.element.decode(&bytes))
    }
}

impl Op {
    /// Checks that the shapes agree, and that the tensors are not empty, lie in the arena and do not overlap.
    pub fn validate(&self, device: &dyn Device, arena_bytes: usize) -> Result<()> {
        let formats = Formats { precision: device.precision(), activation: device.activation_dtype() };
        let mut tensors = self.tensors();
        tensors.sort_by_key(|tensor| tensor.offset);
        let placed = tensors.iter().all(|tensor| tensor.count() > 0 && tensor.span().end <= arena_bytes)
            && tensors.windows(2).all(|pair| pair[0].span().end <= pair[1].span().start);
        if placed && self.shapes_agree(formats) { Ok(()) } else { Err(Error::InvalidOp(format!("{self:?}"))) }
    }
}
