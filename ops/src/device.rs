use crate::{Bytes, Dtype, Element, Error, Heads, Op, Precision, Region, Result, Tensor};

/// Where one rank computes. It stays on the thread that made it.
///
/// Work is done in the order given, and may still be under way until the next [`read`](Self::read).
pub trait Device {
    fn precision(&self) -> Precision;

    /// The format of 16-bit weights.
    fn dtype(&self) -> Dtype {
        self.precision().dtype
    }

    /// The format in which matrix products take their input.
    fn activation_dtype(&self) -> Element;

    /// The most tokens of a sequence that one block of [`PagedAttention`] takes, if the device works from a [`SplitKv`].
    fn attention_tile(&self, _heads: Heads) -> Option<usize> {
        None
    }

    /// Frees the arena, and takes a new one full of zeros.
    fn allocate(&mut self, bytes: Bytes) -> Result<()>;

    fn write(&mut self, offset: u64, data: &[u8]) -> Result<()>;

    fn read(&mut self, offset: u64, data: &mut [u8]) -> Result<()>;

    fn run(&mut self, op: Op) -> Result<()>;

    /// Sums `values`, which are f32 or operands, over all ranks, with the same bits on each.
    ///
    /// The result is one or more parts of the shape of `values`, stacked, which [`FusedAddRmsNorm`] adds up as it
    /// reads them. `exchange` is scratch space, at least one element per rank larger than `values`.
    fn all_reduce(&mut self, values: Tensor, exchange: Region) -> Result<Tensor>;

    /// Where [`all_reduce`](Self::all_reduce) leaves its result for these arguments. It does no work.
    fn all_reduce_output(&self, values: Tensor, exchange: Region) -> Tensor;

    /// `rows` has one for each rank. Fills in those of the other ranks.
    fn all_gather(&mut self, rows: Tensor) -> Result<()>;

    /// The GPU address of `tensor`, for a library such as NCCL. It is valid until the next [`allocate`](Self::allocate).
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
