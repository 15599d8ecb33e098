//! What the user chooses of the devices. The doc comments of the choices are their help text.

use std::num::NonZeroUsize;

use clap::ValueEnum;

pub struct HostConfig {
    pub device: DeviceChoice,
    /// On the CPU, for all ranks together.
    pub threads: Option<NonZeroUsize>,
    pub collective: CollectiveChoice,
    pub matmul: MatmulChoice,
    pub enforce_eager: bool,
    pub disable_launch_overlap: bool,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum DeviceChoice {
    /// CUDA if there is a driver and a GPU, and otherwise the CPU
    #[default]
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum CollectiveChoice {
    /// The first that passes its self-test: NCCL, NCCL without NVLS, NCCL without peer access, copies
    #[default]
    Auto,
    /// The same, but never copies
    Nccl,
    /// Through host memory, and between nodes by TCP: slower, but needs neither NCCL nor peer access
    Copy,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum MatmulChoice {
    /// Whichever the warmup finds faster, for each shape
    #[default]
    Auto,
    /// Our kernel, for every shape whose depth is a multiple of 8
    Own,
    Cublas,
}
