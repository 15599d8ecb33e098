//! The two collectives, on known data.

mod copy;
mod nccl;
mod ranks;

pub use self::copy::ranks_on_one_gpu;
pub use self::nccl::nccl_between;
