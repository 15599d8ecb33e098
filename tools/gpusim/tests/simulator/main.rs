//! Drives the installed libraries as the product does, through cudarc and nvml-wrapper.

#![allow(unsafe_code, reason = "the tests call a C library")]

/// Calls a C function.
macro_rules! call {
    ($function:path $(, $argument:expr)* $(,)?) => {{
        // SAFETY: every host pointer that a test passes is null or valid. The simulator checks all else.
        unsafe { $function($($argument),*) }
    }};
}

/// Calls a C function whose first parameter takes the result, which must succeed.
macro_rules! fetch {
    ($function:path $(, $argument:expr)* $(,)?) => {{
        let mut result = std::mem::MaybeUninit::uninit();
        let status = call!($function, result.as_mut_ptr() $(, $argument)*);
        assert_eq!(status as u32, 0, "{} gave {status:?}", stringify!($function));
        // SAFETY: the call succeeded, so it wrote its result.
        unsafe { result.assume_init() }
    }};
}

mod blas;
mod blas_lt;
mod collectives;
mod compiled;
mod counters;
mod device;
mod driver;
mod graphs;
mod host;
mod instructions;
mod kernel_faults;
mod lazy_loading;
mod loading;
mod machine;
mod overlap;
mod point_to_point;
mod shared_memory;
mod streams;
