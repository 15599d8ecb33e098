//! NVIDIA's libraries, which are loaded at run time.
//!
//! cudarc gives the types and signatures. Its own loader knows neither CUDA 13's sonames nor NCCL's.

use std::sync::OnceLock;

use crate::{Error, Result};

/// Looks a function up, once for each place that names it, and gives it the signature that cudarc declares.
macro_rules! function {
    ($library:ident::$function:ident($($argument:expr),*)) => {{
        use $crate::cuda::library::{Signature, any_type, library_of};
        static ADDRESS: std::sync::OnceLock<$crate::Result<usize>> = std::sync::OnceLock::new();
        let declared: unsafe fn($(any_type!($argument)),*) -> _ = cudarc::$library::sys::$function;
        let address = ADDRESS.get_or_init(|| library_of!($library).address(stringify!($function)));
        address.clone().map(|address| declared.at(address))
    }};
}

/// Calls a function that returns a status, and turns a failure into an [`Error`] that names it.
macro_rules! call {
    ($library:ident::$function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::library::function!($library::$function($($argument),*)).and_then(|function| {
            let status = function($($argument),*);
            // In all these libraries, zero means success.
            if status as u32 == 0 {
                Ok(())
            } else {
                Err($crate::Error::Call { call: stringify!($function), code: format!("{status:?}") })
            }
        })
    };
}

macro_rules! any_type {
    ($argument:expr) => {
        _
    };
}

#[rustfmt::skip]
macro_rules! library_of {
    (driver) => { $crate::cuda::library::Library::Driver };
    (nvrtc) => { $crate::cuda::library::Library::Nvrtc };
    (cublas) => { $crate::cuda::library::Library::Cublas };
    (cublaslt) => { $crate::cuda::library::Library::CublasLt };
    (nccl) => { $crate::cuda::library::Library::Nccl };
}
pub(super) use {any_type, call, function, library_of};

/// The type of one of cudarc's wrappers, which has the parameters of the C function.
pub(super) trait Signature {
    type C;

    /// # Safety
    /// `address` must be that of the function which `self` wraps.
    unsafe fn at(self, address: usize) -> Self::C;
}

/// Implements [`Signature`] for up to so many parameters.
macro_rules! signatures {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<Output, $first, $($rest),*> Signature for unsafe fn($first, $($rest),*) -> Output {
            type C = unsafe extern "C" fn($first, $($rest),*) -> Output;

            unsafe fn at(self, address: usize) -> Self::C {
                // SAFETY: the caller vouches that a C function with these parameters is there.
                unsafe { std::mem::transmute::<usize, Self::C>(address) }
            }
        }
        signatures!($($rest)*);
    };
}
signatures!(A B C D E F G H I J K L M N O P Q R S);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    Driver,
    Nvrtc,
    Cublas,
    CublasLt,
    Nccl,
}

impl Library {
    /// In the order that they are tried. CUDA 12 comes first, as it runs on the drivers of both.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Driver => &["libcuda.so.1", "libcuda.so"],
            Self::Nvrtc => &["libnvrtc.so.12", "libnvrtc.so.13", "libnvrtc.so"],
            Self::Cublas => &["libcublas.so.12", "libcublas.so.13", "libcublas.so"],
            Self::CublasLt => &["libcublasLt.so.12", "libcublasLt.so.13", "libcublasLt.so"],
            Self::Nccl => &["libnccl.so.2", "libnccl.so"],
        }
    }

    /// The name by which it was loaded, or else its usual one.
    pub fn file(self) -> &'static str {
        self.load().map_or(self.names()[0], |(name, _)| name)
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::Driver => "install the NVIDIA driver, or run the container with the NVIDIA container runtime",
            Self::Nccl => "put its folder on LD_LIBRARY_PATH, or use the runtime image",
            _ => "put the folder of its CUDA 12 or 13 version on LD_LIBRARY_PATH, or use the runtime image",
        }
    }

    /// Every function of the library that this crate calls.
    #[rustfmt::skip]
    pub fn symbols(self) -> &'static [&'static str] {
        match self {
            Self::Driver => &[
                "cuCtxSetCurrent", "cuDeviceGet", "cuDeviceGetAttribute", "cuDeviceGetCount", "cuDeviceGetName",
                "cuDeviceGetUuid_v2", "cuDevicePrimaryCtxRelease_v2", "cuDevicePrimaryCtxRetain", "cuDeviceTotalMem_v2",
                "cuDriverGetVersion", "cuEventCreate", "cuEventDestroy_v2", "cuEventRecord", "cuEventSynchronize",
                "cuFuncSetAttribute", "cuGraphDestroy", "cuGraphExecDestroy", "cuGraphInstantiateWithFlags",
                "cuGraphLaunch", "cuGraphUpload", "cuInit", "cuLaunchKernelEx", "cuMemAlloc_v2", "cuMemFreeHost",
                "cuMemFree_v2", "cuMemGetInfo_v2", "cuMemHostAlloc", "cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2",
                "cuMemsetD8Async", "cuModuleGetFunction", "cuModuleLoadData", "cuModuleUnload",
                "cuStreamBeginCapture_v2", "cuStreamCreate", "cuStreamDestroy_v2", "cuStreamEndCapture",
                "cuStreamSynchronize",
            ],
            Self::Nvrtc => &[
                "nvrtcCompileProgram", "nvrtcCreateProgram", "nvrtcDestroyProgram", "nvrtcGetCUBIN",
                "nvrtcGetCUBINSize",
                "nvrtcGetNumSupportedArchs", "nvrtcGetPTX", "nvrtcGetPTXSize", "nvrtcGetProgramLog",
                "nvrtcGetProgramLogSize", "nvrtcGetSupportedArchs", "nvrtcVersion",
            ],
            Self::Cublas => &[
                "cublasCreate_v2", "cublasDestroy_v2", "cublasGemmEx", "cublasSetMathMode", "cublasSetStream_v2",
                "cublasSetWorkspace_v2",
            ],
            Self::CublasLt => &[
                "cublasLtCreate", "cublasLtDestroy", "cublasLtMatmul", "cublasLtMatmulAlgoGetHeuristic",
                "cublasLtMatmulDescCreate", "cublasLtMatmulDescDestroy", "cublasLtMatmulDescSetAttribute",
                "cublasLtMatmulPreferenceCreate", "cublasLtMatmulPreferenceDestroy",
                "cublasLtMatmulPreferenceSetAttribute", "cublasLtMatrixLayoutCreate", "cublasLtMatrixLayoutDestroy",
            ],
            Self::Nccl => &[
                "ncclAllGather", "ncclAllReduce", "ncclCommAbort", "ncclCommInitRank", "ncclGetLastError",
                "ncclGetUniqueId", "ncclRecv", "ncclSend",
            ],
        }
    }

    /// Loads the library, and looks up every function that we call.
    pub fn probe(self) -> Result<()> {
        self.symbols().iter().try_for_each(|symbol| self.address(symbol).map(drop))
    }

    /// Explains `error` if a CUDA 13 library is loaded on an older driver. Such a library loads, and then fails with a
    /// code that does not name the cause.
    pub(super) fn blame_if_newer_than(driver: i32, error: Error) -> Error {
        let newer = [Self::Nvrtc, Self::Cublas].map(Self::file).into_iter().find(|file| file.ends_with(".13"));
        match newer.filter(|_| driver < 13_000 && matches!(error, Error::Call { .. })) {
            Some(library) => Error::DriverTooOld { library, cause: Box::new(error) },
            None => error,
        }
    }

    pub(super) fn address(self, symbol: &'static str) -> Result<usize> {
        let (library, loaded) = self.load()?;
        // SAFETY: the address is only looked up here, and the library is never unloaded.
        let found = unsafe { loaded.get::<usize>(symbol.as_bytes()) };
        found.map(|address| *address).map_err(|_| Error::MissingSymbol { library, symbol })
    }

    fn load(self) -> Result<&'static (&'static str, libloading::Library)> {
        static LOADED: [OnceLock<Option<(&str, libloading::Library)>>; 5] = [const { OnceLock::new() }; 5];
        // SAFETY: this runs the initialisers of NVIDIA's own libraries, which is how they are meant to be loaded.
        let open = |name: &&'static str| Some((*name, unsafe { libloading::Library::new(*name) }.ok()?));
        let loaded = LOADED[self as usize].get_or_init(|| self.names().iter().find_map(open));
        loaded.as_ref().ok_or(Error::MissingLibrary { library: self.names()[0], remedy: self.remedy() })
    }
}
