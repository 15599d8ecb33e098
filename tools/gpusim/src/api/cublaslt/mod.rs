//! cuBLASLt, for products of E4M3 matrices.

mod descriptors;
mod problem;

use std::ffi::c_int;
use std::thread;
use std::time::Duration;

use descriptors::{Alignments, Preference};
use problem::Problem;

use super::cublas::{BlasStatus, cublas};
use super::{Out, put};
use crate::MIB;
use crate::context::Context;
use crate::device::Device;
use crate::handles::Handle;
use crate::queue::{Work, forbid_during_capture};
use crate::status::{Result, Status, require};

const MATMUL: &str = "cublasLtMatmul";
/// 12.9.1. Scales for vectors and blocks came with 12.9.
const VERSION: usize = 120901;
const KERNEL_BYTES: u64 = 32 * MIB;
/// The workspace that the algorithm asks for, if the preference allows that much.
const WORKSPACE_BYTES: u64 = MIB;
/// The alignment that FP8 kernels need of every pointer and leading dimension, in bytes.
const ALIGNMENT: u64 = 16;

/// A `cublasLtMatmulAlgo_t`, which is opaque to the caller. It records the preference, for a launch to check.
#[repr(C)]
struct Algorithm {
    signature: [u8; 8],
    workspace_bytes: u64,
    alignments: Alignments,
    unused: [u64; 2],
}

#[repr(C)]
struct HeuristicResult {
    algorithm: Algorithm,
    workspace_bytes: u64,
    state: BlasStatus,
    waves: f32,
    reserved: [c_int; 4],
}

impl Algorithm {
    const SIGNATURE: [u8; 8] = *b"gpusimLt";

    fn new(workspace_bytes: u64, alignments: Alignments) -> Self {
        Self { signature: Self::SIGNATURE, workspace_bytes, alignments, unused: [0; 2] }
    }

    fn check(&self, addresses: [u64; 4], workspace_bytes: usize) -> Result {
        require!(self.signature == Self::SIGNATURE, InvalidValue, "the algorithm is not from the heuristic");
        let needed = self.workspace_bytes;
        require!(workspace_bytes as u64 >= needed, InvalidValue, "the algorithm needs a workspace of {needed} bytes");
        for ((name, address), alignment) in "ABCD".chars().zip(addresses).zip(self.alignments) {
            require!(address.is_multiple_of(alignment), NotSupported, "{name} is not aligned to {alignment} bytes");
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    VERSION
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtCreate(handle: Out<Handle>) -> BlasStatus {
    cublas("cublasLtCreate", || {
        let context = Context::current()?;
        forbid_during_capture("creating a cuBLASLt handle")?;
        context.load_once("cuBLASLt")?;
        put(handle, || Ok(context.blas_lt_handles.insert(())))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtDestroy(handle: Handle) -> BlasStatus {
    cublas("cublasLtDestroy", || {
        let context = Context::current()?;
        forbid_during_capture("destroying a cuBLASLt handle")?;
        context.blas_lt_handles.remove(handle).map(drop)
    })
}

/// There is one algorithm, so only the first result is written.
#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    handle: Handle,
    operation: Handle,
    a_layout: Handle,
    b_layout: Handle,
    c_layout: Handle,
    d_layout: Handle,
    preference: Handle,
    requested: c_int,
    results: Out<HeuristicResult>,
    returned: Out<c_int>,
) -> BlasStatus {
    cublas("cublasLtMatmulAlgoGetHeuristic", || {
        let context = Context::current()?;
        context.blas_lt_handles.get(handle)?;
        let returned = returned.ok_or_else(|| Status::InvalidValue.because("the result pointer is null"))?.write(0);
        require!(requested > 0, InvalidValue, "{requested} algorithms are requested");
        let Preference { max_workspace_bytes, alignments } = Preference::get(preference)?;
        let problem = Problem::new(context.gpu, operation, [a_layout, b_layout, c_layout, d_layout])?;
        let aligned = alignments.iter().all(|&alignment| alignment >= ALIGNMENT);
        require!(aligned, NotSupported, "every matrix must be aligned to {ALIGNMENT} bytes");
        context.load_once(format_args!("the candidates for {problem}"))?;
        let workspace_bytes = max_workspace_bytes.min(WORKSPACE_BYTES);
        let algorithm = Algorithm::new(workspace_bytes, alignments);
        let state = BlasStatus::Success;
        put(results, || Ok(HeuristicResult { algorithm, workspace_bytes, state, waves: 1.0, reserved: [0; 4] }))?;
        *returned = 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmul(
    handle: Handle,
    operation: Handle,
    alpha: Option<&f32>,
    a: u64,
    a_layout: Handle,
    b: u64,
    b_layout: Handle,
    beta: Option<&f32>,
    c: u64,
    c_layout: Handle,
    d: u64,
    d_layout: Handle,
    algorithm: Option<&Algorithm>,
    workspace: u64,
    workspace_bytes: usize,
    stream: Handle,
) -> BlasStatus {
    cublas(MATMUL, || {
        let (context, stream) = Context::with_stream(stream)?;
        let gpu = context.gpu;
        context.blas_lt_handles.get(handle)?;
        let (Some(&alpha), Some(&beta)) = (alpha, beta) else {
            return Err(Status::InvalidValue.because("alpha or beta is null"));
        };
        let problem = Problem::new(gpu, operation, [a_layout, b_layout, c_layout, d_layout])?;
        algorithm.unwrap_or(&Algorithm::new(0, [ALIGNMENT; 4])).check([a, b, c, d], workspace_bytes)?;
        require!(workspace.is_multiple_of(256), InvalidValue, "the workspace is not aligned to 256 bytes");
        let product = problem.product([a, b, c, d], alpha, beta)?;
        context.charge_once(&context.blas_lt_kernels, "loading cuBLASLt", KERNEL_BYTES)?;
        context.load_once(format_args!("{MATMUL} for {problem}"))?;
        let multiply = move |on: &Device| {
            if gpu.faults.slow_fp8 {
                thread::sleep(delay(problem.sizes));
            }
            let mut heap = on.heap.lock();
            if workspace_bytes > 0 {
                heap.check(workspace, workspace_bytes)
                    .map_err(|error| error.illegal_in("the workspace of cuBLASLt"))?;
            }
            product.run(&mut heap, gpu.faults.wrong_fp8)
        };
        context.submit(&stream, Work::launch(MATMUL, multiply))
    })
}

/// What `slow-fp8` adds to a product: more than an interpreted kernel takes for it, also on a busy host.
fn delay([m, n, k]: [c_int; 3]) -> Duration {
    Duration::from_secs_f64(0.25 + 20e-9 * f64::from(m) * f64::from(n) * f64::from(k))
}
