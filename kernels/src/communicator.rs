//! How the ranks of one tensor-parallel group exchange data.

use std::sync::Arc;

use crate::task_queue::TaskQueue;
use crate::{Device, Region, Result, Tensor};

/// One rank's end of its tensor-parallel group, like a process group in `torch.distributed`.
///
/// A back end knows the other ranks only through this, so they may be threads or processes. Every rank must call the
/// collectives in the same order. Once a rank has dropped its end, the others' calls must fail instead of hanging.
pub trait Communicator {
    /// From 0 to `world_size() - 1`.
    fn rank(&self) -> usize;

    fn world_size(&self) -> usize;

    /// Blocks the calling thread until every rank has called this.
    fn barrier(&self) -> Result<()>;

    /// Does [`Device::all_reduce`] on the memory of `device`, and leaves the result at
    /// [`all_reduce_output`](Self::all_reduce_output).
    fn all_reduce(&self, device: &mut dyn Device, values: Tensor, exchange: Region) -> Result<()>;

    /// Answers [`Device::all_reduce_output`]. By default the sum replaces `values`.
    fn all_reduce_output(&self, values: Tensor, _exchange: Region) -> Tensor {
        values
    }

    /// Does [`Device::all_gather`] on the memory of `device`. `rows` is `[world_size, columns]`.
    fn all_gather(&self, device: &mut dyn Device, rows: Tensor) -> Result<()>;

    /// Whether the all-reduce and all-gather are queued on the GPU's stream, so that a CUDA graph can hold them.
    /// Otherwise they go through the host, which waits for the GPU first.
    fn is_stream_ordered(&self) -> bool {
        false
    }

    /// Offers a CPU rank's tasks for work stealing. Returns whether other ranks will run some while they wait.
    fn share_tasks(&self, _queue: Arc<TaskQueue>) -> bool {
        false
    }
}
