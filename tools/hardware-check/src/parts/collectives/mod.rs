//! Checks both communicators, NCCL and shared memory, on data whose sum is known; and sends between stages.

mod copy;
mod nccl;
mod pipeline;
mod ranks;

pub use self::copy::ranks_on_one_gpu;
pub use self::nccl::nccl_between;
pub use self::pipeline::send_between;
