//! The two back ends that run [`Op`]s: one for the CPU and one for CUDA.

#![allow(unsafe_code)]

pub mod check;
mod collective;
pub mod cpu;
pub mod cuda;
mod packed;

pub use collective::Peers;
pub use packed::{Grid, Packer};
pub use shardwright_ops::*;
