//! A simulated CUDA driver, cuBLAS, NCCL and NVML, stricter than the real ones. See `docs/simulator.md`.
//!
//! A call enters through `api`, and acts on a `context` of one GPU of the `machine`. Work waits in a `queue`, and
//! then runs on the context's `device`. A kernel is parsed by `ptx`, decoded by `isa` and run by `exec`.

#![allow(unsafe_code, reason = "the crate is a C library")]

mod api;
mod collective;
mod context;
mod device;
mod e4m3;
mod exec;
mod format;
mod gemm;
mod handles;
mod heap;
mod isa;
mod machine;
mod matrix;
mod module;
mod pinned;
mod ptx;
mod queue;
mod ranges;
mod scaled_gemm;
mod simd;
mod status;

const MIB: u64 = 1 << 20;
