//! What can go wrong in a back end.

use crate::bytes::Bytes;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load {library}: {remedy}")]
    MissingLibrary { library: &'static str, remedy: &'static str },
    #[error("{library} has no `{symbol}`: it is too old")]
    MissingSymbol { library: &'static str, symbol: &'static str },
    #[error("{cause}: {library} is of CUDA 13, and the driver is older. Use CUDA 12's libraries, or a driver from 580")]
    DriverTooOld { library: &'static str, cause: Box<Error> },
    #[error("{call} failed with {code}")]
    Call { call: &'static str, code: String },
    #[error("the NVIDIA driver sees no GPU")]
    NoGpu,
    #[error("NVRTC cannot compile the kernels: {0}")]
    Compile(String),
    #[error("{variable}: {problem}")]
    Setting { variable: &'static str, problem: String },
    #[error("out of memory while taking {0}")]
    OutOfMemory(Bytes),
    #[error("cannot start a compute thread: {0}")]
    Thread(String),
    #[error("another rank has stopped")]
    PeerStopped,
    #[error("the {kernel} kernel gave {got} where the CPU op gives {expected} (element {index}, seed {seed})")]
    WrongResult { kernel: &'static str, seed: u64, index: usize, got: f32, expected: f32 },
    /// A fault in the caller, not in the user's input.
    #[error("invalid op: {0}")]
    InvalidOp(String),
}

impl Error {
    /// Whether a library call failed with this status.
    pub fn is(&self, status: impl std::fmt::Debug) -> bool {
        matches!(self, Self::Call { code, .. } if *code == format!("{status:?}"))
    }
}
