//! cuBLASLt's descriptors. They are host memory, and belong to no context.

use std::ffi::{c_int, c_uint};

use bytemuck::Pod;
use parking_lot::Mutex;

use crate::api::cublas::{BlasStatus, cublas};
use crate::api::{Out, put};
use crate::handles::{Handle, Table};
use crate::matrix::OP_N;
use crate::scaled_gemm::{ScaleMode, Scales};
use crate::status::{Error, Result, Status, require};

const TRANSA: c_uint = 3;
const TRANSB: c_uint = 4;
const A_SCALE_POINTER: c_uint = 17;
const B_SCALE_POINTER: c_uint = 18;
const FAST_ACCUM: c_uint = 25;
const A_SCALE_MODE: c_uint = 31;
const B_SCALE_MODE: c_uint = 32;

const MAX_WORKSPACE_BYTES: c_uint = 1;
const REDUCTION_SCHEME_MASK: c_uint = 3;
const MIN_ALIGNMENT_A_BYTES: c_uint = 5;
const MIN_ALIGNMENT_D_BYTES: c_uint = 8;

static OPERATIONS: Table<Mutex<Operation>> = Table::new("a matmul descriptor");
static LAYOUTS: Table<Layout> = Table::new("a matrix layout");
static PREFERENCES: Table<Mutex<Preference>> = Table::new("a matmul preference");

/// Of A, B, C and D, in bytes.
pub type Alignments = [u64; 4];

/// A `cublasLtMatmulDesc_t`. Its pairs are for A and B.
#[derive(Clone, Copy)]
pub struct Operation {
    pub compute_type: c_uint,
    pub scale_type: c_uint,
    pub transposes: [c_uint; 2],
    pub scales: [Scales; 2],
}

/// A matrix as it lies in memory, before any transposition.
#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    pub datatype: c_uint,
    pub rows: c_int,
    pub columns: c_int,
    pub leading: c_int,
}

#[derive(Clone, Copy)]
pub struct Preference {
    pub max_workspace_bytes: u64,
    pub alignments: Alignments,
}

impl Operation {
    pub fn get(handle: Handle) -> Result<Self> {
        Ok(*OPERATIONS.get(handle).map_err(invalid)?.lock())
    }
}

impl Layout {
    pub fn get(handle: Handle) -> Result<Self> {
        Ok(*LAYOUTS.get(handle).map_err(invalid)?)
    }
}

impl Preference {
    pub fn get(handle: Handle) -> Result<Self> {
        Ok(*PREFERENCES.get(handle).map_err(invalid)?.lock())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescCreate(out: Out<Handle>, compute_type: c_uint, scale_type: c_uint) -> BlasStatus {
    let operation = Operation { compute_type, scale_type, transposes: [OP_N; 2], scales: Default::default() };
    cublas("cublasLtMatmulDescCreate", || put(out, || Ok(OPERATIONS.insert(Mutex::new(operation)))))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescDestroy(operation: Handle) -> BlasStatus {
    cublas("cublasLtMatmulDescDestroy", || OPERATIONS.remove(operation).map(drop).map_err(invalid))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulDescSetAttribute(
    operation: Handle,
    attribute: c_uint,
    value: *const u8,
    size: usize,
) -> BlasStatus {
    cublas("cublasLtMatmulDescSetAttribute", || {
        // SAFETY: the caller gives `size` readable bytes.
        let value = unsafe { bytes(value, size) }?;
        let operation = OPERATIONS.get(operation).map_err(invalid)?;
        let Operation { transposes, scales, .. } = &mut *operation.lock();
        match attribute {
            TRANSA => transposes[0] = read(value)?,
            TRANSB => transposes[1] = read(value)?,
            A_SCALE_POINTER => scales[0].address = read(value)?,
            B_SCALE_POINTER => scales[1].address = read(value)?,
            A_SCALE_MODE => scales[0].mode = scale_mode(read(value)?)?,
            B_SCALE_MODE => scales[1].mode = scale_mode(read(value)?)?,
            // Sums are in f32 either way.
            FAST_ACCUM => _ = read::<i8>(value)?,
            _ => return Err(not_simulated(attribute)),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutCreate(
    out: Out<Handle>,
    datatype: c_uint,
    rows: u64,
    columns: u64,
    leading: i64,
) -> BlasStatus {
    cublas("cublasLtMatrixLayoutCreate", || {
        let (Ok(rows), Ok(columns), Ok(leading)) = (rows.try_into(), columns.try_into(), leading.try_into()) else {
            return Err(Status::NotSupported.because("a size does not fit 32 bits"));
        };
        put(out, || Ok(LAYOUTS.insert(Layout { datatype, rows, columns, leading })))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutDestroy(layout: Handle) -> BlasStatus {
    cublas("cublasLtMatrixLayoutDestroy", || LAYOUTS.remove(layout).map(drop).map_err(invalid))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceCreate(out: Out<Handle>) -> BlasStatus {
    let preference = Preference { max_workspace_bytes: 0, alignments: [256; 4] };
    cublas("cublasLtMatmulPreferenceCreate", || put(out, || Ok(PREFERENCES.insert(Mutex::new(preference)))))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceDestroy(preference: Handle) -> BlasStatus {
    cublas("cublasLtMatmulPreferenceDestroy", || PREFERENCES.remove(preference).map(drop).map_err(invalid))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulPreferenceSetAttribute(
    preference: Handle,
    attribute: c_uint,
    value: *const u8,
    size: usize,
) -> BlasStatus {
    cublas("cublasLtMatmulPreferenceSetAttribute", || {
        // SAFETY: the caller gives `size` readable bytes.
        let value = unsafe { bytes(value, size) }?;
        let preference = PREFERENCES.get(preference).map_err(invalid)?;
        let Preference { max_workspace_bytes, alignments } = &mut *preference.lock();
        match attribute {
            MAX_WORKSPACE_BYTES => *max_workspace_bytes = read(value)?,
            // The simulator never uses split-K, so any mask of reduction schemes is satisfied.
            REDUCTION_SCHEME_MASK => _ = read::<u32>(value)?,
            MIN_ALIGNMENT_A_BYTES..=MIN_ALIGNMENT_D_BYTES => {
                alignments[(attribute - MIN_ALIGNMENT_A_BYTES) as usize] = read::<u32>(value)?.into();
            }
            _ => return Err(not_simulated(attribute)),
        }
        Ok(())
    })
}

/// # Safety
/// `value` is null, or points at `size` bytes that outlive the result.
unsafe fn bytes<'a>(value: *const u8, size: usize) -> Result<&'a [u8]> {
    require!(!value.is_null(), InvalidValue, "the value is null");
    // SAFETY: by this function's contract.
    Ok(unsafe { std::slice::from_raw_parts(value, size) })
}

fn read<T: Pod>(value: &[u8]) -> Result<T> {
    let (size, given) = (size_of::<T>(), value.len());
    require!(given == size, InvalidValue, "the attribute has {size} bytes, not {given}");
    Ok(bytemuck::pod_read_unaligned(value))
}

/// Reads a `cublasLtMatmulMatrixScale_t`.
fn scale_mode(code: c_uint) -> Result<ScaleMode> {
    match code {
        0 => Ok(ScaleMode::Scalar),
        3 => Ok(ScaleMode::OuterVector),
        4 => Ok(ScaleMode::Vector128),
        5 => Ok(ScaleMode::Block128x128),
        _ => Err(Status::NotSupported.because(format_args!("scale mode {code} is not simulated"))),
    }
}

fn not_simulated(attribute: c_uint) -> Error {
    Status::NotSupported.because(format_args!("attribute {attribute} is not simulated"))
}

/// cuBLASLt reports an unknown descriptor as an invalid value, not as an invalid handle.
fn invalid(error: Error) -> Error {
    Error { status: Status::InvalidValue, ..error }
}
