//! Checks both communicators, NCCL and shared memory, on data whose sum is known.

mod copy;
mod nccl;
mod ranks;

pub use self::copy::ranks_on_one_gpu;
pub use self::nccl::nccl_between;
