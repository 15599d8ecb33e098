//! The CUDA back end, for sm_80 and newer. The kernels are in `kernels/`, and NVRTC compiles them at start-up.

mod arena;
mod attention;
mod blas;
mod capture;
mod compile;
mod context;
mod device;
mod dispatch;
mod experts;
mod first_use;
mod graph;
mod kernel_names;
mod launch;
mod library;
mod matmul;
mod matmul_choices;
mod module;
mod nccl;
mod norm;
mod overrides;
mod product;
mod staging;
mod state;
mod variant;

pub use self::compile::Program;
pub use self::context::{GpuInfo, gpus};
pub use self::library::Library;
pub use self::matmul::{FP8_BLOCK, Fp8Timing, LEAST_FP8_TOKENS, Timing};
pub use self::matmul_choices::{Fp8Scales, InputScale, SmallProducts, WeightScales};
pub use self::nccl::NcclId;
pub use self::state::Cuda;
pub use self::variant::Variant;
