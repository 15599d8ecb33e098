//! The two back ends that run [`Op`]s, one for the CPU and one for CUDA, and the [`Communicator`] between their ranks.

#![allow(unsafe_code)]

mod blocks;
pub mod check;
mod communicator;
pub mod cpu;
pub mod cuda;
mod packed;
mod shared_memory;
mod signal;
mod task_queue;

pub use blocks::block_scale;
pub use communicator::Communicator;
pub use packed::{Packer, ScaleAndZero};
pub use shardwright_ops::*;
pub use shared_memory::{SharedMemoryCommunicator, single_rank};
pub use task_queue::TaskQueue;
