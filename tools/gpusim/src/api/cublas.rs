//! cuBLAS. Its matrices are column-major.

use std::ffi::{c_int, c_uint};

use parking_lot::Mutex;

use super::{Out, driver, put};
use crate::MIB;
use crate::context::{BlasHandle, Context};
use crate::device::Device;
use crate::format::Format;
use crate::gemm::{self, Element, Factor};
use crate::handles::Handle;
use crate::heap::Heap;
use crate::machine::{Traffic, wrong_value};
use crate::matrix::{Matrix, OP_N};
use crate::queue::{Work, forbid_during_capture};
use crate::status::{Result, Status, require};

const GEMM: &str = "cublasGemmEx";

const HANDLE_BYTES: u64 = 8 * MIB;
const KERNEL_BYTES: u64 = 64 * MIB;
const OWN_WORKSPACE_BYTES: u64 = 32 * MIB;

pub const R_32F: c_uint = 0;
pub const R_16F: c_uint = 2;
pub const R_16BF: c_uint = 14;
pub const COMPUTE_32F: c_uint = 68;
const COMPUTE_32F_PEDANTIC: c_uint = 69;
const DISALLOW_REDUCED_PRECISION_REDUCTION: c_uint = 16;

/// A `cublasStatus_t`.
#[repr(u32)]
pub enum BlasStatus {
    Success = 0,
    NotInitialized = 1,
    AllocFailed = 3,
    InvalidValue = 7,
    ExecutionFailed = 13,
    NotSupported = 15,
}

pub fn cublas(function: &str, body: impl FnOnce() -> Result) -> BlasStatus {
    match driver(function, body) {
        Status::Success => BlasStatus::Success,
        Status::NotInitialized | Status::InvalidContext | Status::InvalidHandle => BlasStatus::NotInitialized,
        Status::OutOfMemory => BlasStatus::AllocFailed,
        Status::InvalidValue => BlasStatus::InvalidValue,
        Status::NotSupported => BlasStatus::NotSupported,
        _ => BlasStatus::ExecutionFailed,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(handle: Out<Handle>) -> BlasStatus {
    cublas("cublasCreate", || {
        let context = Context::current()?;
        forbid_during_capture("creating a cuBLAS handle")?;
        context.load_once("cuBLAS")?;
        put(handle, || {
            Ok(context.blas_handles.insert(BlasHandle {
                stream: Mutex::new(Handle::NULL),
                workspace: Mutex::default(),
                own_workspace: Mutex::default(),
                _charge: context.gpu.charge("a cuBLAS handle", HANDLE_BYTES)?,
            }))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(handle: Handle) -> BlasStatus {
    cublas("cublasDestroy", || {
        let context = Context::current()?;
        forbid_during_capture("destroying a cuBLAS handle")?;
        context.blas_handles.remove(handle).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(handle: Handle, stream: Handle) -> BlasStatus {
    cublas("cublasSetStream", || {
        let handle = Context::with_stream(stream)?.0.blas_handles.get(handle)?;
        *handle.stream.lock() = stream;
        // The real one forgets the caller's workspace here too.
        *handle.workspace.lock() = None;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetWorkspace_v2(handle: Handle, address: u64, size: usize) -> BlasStatus {
    cublas("cublasSetWorkspace", || {
        let context = Context::current()?;
        let handle = context.blas_handles.get(handle)?;
        require!(address.is_multiple_of(256), InvalidValue, "the workspace is not aligned to 256 bytes");
        if size > 0 {
            context.device.heap.lock().check(address, size)?;
        }
        *handle.workspace.lock() = Some((address, size));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetMathMode(handle: Handle, mode: c_uint) -> BlasStatus {
    cublas("cublasSetMathMode", || {
        Context::current()?.blas_handles.get(handle)?;
        // Sums are in f32 in every mode.
        require!(mode & !DISALLOW_REDUCED_PRECISION_REDUCTION <= 3, InvalidValue, "unknown math mode {mode}");
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGemmEx(
    handle: Handle,
    a_operation: c_uint,
    b_operation: c_uint,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: Option<&f32>,
    a: u64,
    a_type: c_uint,
    lda: c_int,
    b: u64,
    b_type: c_uint,
    ldb: c_int,
    beta: Option<&f32>,
    c: u64,
    c_type: c_uint,
    ldc: c_int,
    compute_type: c_uint,
    algorithm: c_int,
) -> BlasStatus {
    cublas(GEMM, || {
        let handle = Context::current()?.blas_handles.get(handle)?;
        let (context, stream) = Context::with_stream(*handle.stream.lock())?;
        require!(m >= 0 && n >= 0 && k >= 0, InvalidValue, "a size is negative: m {m}, n {n}, k {k}");
        require!(matches!(algorithm, -1..=23 | 99..=115), InvalidValue, "unknown algorithm {algorithm}");
        let (Some(&alpha), Some(&beta)) = (alpha, beta) else {
            return Err(Status::InvalidValue.because("alpha or beta is null"));
        };
        let (element, output) = types(a_type, b_type, c_type, compute_type)?;
        let product = Product {
            element,
            output,
            a: Matrix::new("A", a, 2, a_operation, (m, k), lda)?,
            b: Matrix::new("B", b, 2, b_operation, (k, n), ldb)?,
            c: Matrix::new("C", c, output.size(), OP_N, (m, n), ldc)?,
            alpha,
            beta,
        };
        if m == 0 || n == 0 {
            return Ok(());
        }
        let gpu = context.gpu;
        context.charge_once(&context.blas_kernels, "loading cuBLAS", KERNEL_BYTES)?;
        context.load_once(format_args!("{GEMM} for {element} into {output} at m {m}, n {n}, k {k}"))?;
        let workspace = *handle.workspace.lock();
        if workspace.is_none() {
            context.charge_once(&handle.own_workspace, "the workspace of cuBLAS", OWN_WORKSPACE_BYTES)?;
        }
        let multiply = move |on: &Device| {
            let mut heap = on.heap.lock();
            if let Some((address, size @ 1..)) = workspace {
                heap.check(address, size).map_err(|error| error.illegal_in("the workspace of cuBLAS"))?;
            }
            product.run(&mut heap, gpu.faults.wrong_gemm)
        };
        context.submit(&stream, Work::launch(GEMM, multiply))
    })
}

/// The type of A and B, and that of C.
fn types(a: c_uint, b: c_uint, c: c_uint, compute: c_uint) -> Result<(Element, Format)> {
    require!(matches!(compute, COMPUTE_32F | COMPUTE_32F_PEDANTIC), NotSupported, "the sums must be in f32");
    match (a, b, c) {
        (R_16F, R_16F, R_32F) => Ok((Element::F16, Format::F32)),
        (R_16F, R_16F, R_16F) => Ok((Element::F16, Format::F16)),
        (R_16BF, R_16BF, R_32F) => Ok((Element::Bf16, Format::F32)),
        (R_16BF, R_16BF, R_16BF) => Ok((Element::Bf16, Format::Bf16)),
        _ => Err(Status::NotSupported.because("A and B must both be f16 or both bf16, and C of their type or f32")),
    }
}

/// `C = alpha A B + beta C`.
struct Product {
    element: Element,
    output: Format,
    a: Matrix,
    b: Matrix,
    c: Matrix,
    alpha: f32,
    beta: f32,
}

impl Product {
    fn run(&self, heap: &mut Heap, corrupt: bool) -> Result<Traffic> {
        let Self { element, output, ref a, ref b, ref c, alpha, beta } = *self;
        let left = Factor { bits: a.elements(heap)?, element, count: a.rows, strides: a.strides };
        let strides = (b.strides.1, b.strides.0);
        let right = Factor { bits: b.elements(heap)?, element, count: b.columns, strides };
        let mut values = gemm::multiply(&left, &right, a.columns);
        let reread = c.blend(heap, output, &mut values, alpha, beta)?;
        if corrupt {
            values.iter_mut().for_each(|value| *value = wrong_value(*value));
        }
        c.store(heap, output, &values)?;
        Ok(Traffic::ideal(a.size() + b.size() + reread, c.size()))
    }
}
