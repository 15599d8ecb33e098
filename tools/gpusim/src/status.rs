//! How a call fails: the driver's code for the caller, and a cause for the person who reads stderr.

use std::ffi::CStr;
use std::fmt::Display;
use std::io::Write;

macro_rules! statuses {
    ($($variant:ident = $code:literal, $name:literal, $description:literal;)*) => {
        /// A `CUresult`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum Status {
            $($variant = $code,)*
        }

        impl Status {
            /// The name and the description of a code.
            pub fn describe(code: u32) -> Option<(&'static CStr, &'static CStr)> {
                match code {
                    $($code => Some(($name, $description)),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    Success = 0, c"CUDA_SUCCESS", c"no error";
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"initialization error";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"no kernel image is available for the device";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX", c"a PTX JIT compilation failed";
    UnsupportedPtxVersion = 222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", c"the PTX is newer than the driver";
    OperatingSystem = 304, c"CUDA_ERROR_OPERATING_SYSTEM", c"an OS call failed";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE", c"the operation cannot be performed in the present state";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"named symbol not found";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"an illegal memory access was encountered";
    ContextIsDestroyed = 709, c"CUDA_ERROR_CONTEXT_IS_DESTROYED", c"context is destroyed";
    IllegalInstruction = 715, c"CUDA_ERROR_ILLEGAL_INSTRUCTION", c"an illegal instruction was encountered";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS", c"misaligned address";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"unspecified launch failure";
    NotPermitted = 800, c"CUDA_ERROR_NOT_PERMITTED", c"operation not permitted";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"operation not supported";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"not permitted while a stream is capturing";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"an earlier error invalidated the capture";
    CaptureImplicit = 906, c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", c"the legacy stream would depend on a capture";
    CapturedEvent = 907, c"CUDA_ERROR_CAPTURED_EVENT", c"the event was last recorded in a capturing stream";
    CaptureWrongThread = 908, c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", c"another thread began the capture";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN", c"unknown error";
}

#[derive(Clone, Debug)]
pub struct Error {
    pub status: Status,
    /// Empty for a failure that is routine, or was explained before.
    pub cause: String,
}

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

impl Status {
    #[cold]
    pub fn because(self, cause: impl Display) -> Error {
        Error { status: self, cause: cause.to_string() }
    }

    pub fn quietly(self) -> Error {
        Error { status: self, cause: String::new() }
    }
}

impl Error {
    /// Turns an error about an address into `ILLEGAL_ADDRESS`, the sticky fault of the work that used it.
    pub fn illegal_in(self, work: impl Display) -> Self {
        Status::IllegalAddress.because(format_args!("{work}: {}", self.cause))
    }
}

/// Fails with a status and a formatted cause, unless the condition holds.
macro_rules! require {
    ($condition:expr, $status:ident, $($cause:tt)+) => {
        if !$condition {
            return Err($crate::status::Status::$status.because(format_args!($($cause)+)));
        }
    };
}
pub(crate) use require;

/// Prints a line in one write, so that ranks do not interleave. A closed stderr is no failure.
pub fn print_error(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("gpusim: {message}\n").as_bytes());
}
