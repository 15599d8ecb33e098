//! The exported C functions. Each keeps the name, signature and pointer rules of NVIDIA's.

mod context;
mod cublas;
mod cublaslt;
mod device;
mod graph;
mod launch;
mod memory;
mod nccl;
mod nvml;
mod stream;

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::status::{Result, Status, print_error, require};

static INITIALISED: AtomicBool = AtomicBool::new(false);

/// A pointer through which a call returns a value.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Checks the pointer first, so that a call which cannot return its handle makes none.
fn put<T>(out: Out<T>, value: impl FnOnce() -> Result<T>) -> Result {
    let out = out.ok_or_else(|| Status::InvalidValue.because("the result pointer is null"))?;
    out.write(value()?);
    Ok(())
}

/// Runs the body of an exported function: prints why it failed, and lets no panic reach the caller.
fn boundary(function: &str, body: impl FnOnce() -> Result) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    match outcome.unwrap_or_else(|_| Err(Status::Unknown.because("the simulator has a bug"))) {
        Ok(()) => Status::Success,
        Err(error) => {
            if !error.cause.is_empty() {
                print_error(format_args!("{function}: {}", error.cause));
            }
            error.status
        }
    }
}

/// Like [`boundary`], for a function that needs `cuInit` first.
fn driver(function: &str, body: impl FnOnce() -> Result) -> Status {
    boundary(function, || initialised().and_then(|()| body()))
}

fn initialised() -> Result {
    require!(INITIALISED.load(Ordering::Acquire), NotInitialized, "cuInit has not succeeded");
    Ok(())
}

/// # Safety
/// `pointer` is null, or a C string that outlives the result.
unsafe fn text<'a>(pointer: *const c_char) -> Result<&'a str> {
    require!(!pointer.is_null(), InvalidValue, "the string is null");
    // SAFETY: by this function's contract.
    unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|_| Status::InvalidValue.because("the string is not UTF-8"))
}
