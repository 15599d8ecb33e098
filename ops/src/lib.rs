//! Tensors and ops, as plain data.
//!
//! The planner lowers a model to [`Op`]s, and the kernels run them; neither depends on the other. A [`Device`] owns one
//! arena. An op names [`Tensor`]s in it, and allocates nothing.

mod bytes;
mod device;
mod dtype;
mod error;
mod experts;
pub mod fp8;
mod logits;
mod matmul;
mod op;
mod precision;
mod split_kv;
mod tensor;

pub use bytes::*;
pub use device::*;
pub use dtype::*;
pub use error::*;
pub use experts::*;
pub use logits::*;
pub use matmul::*;
pub use op::*;
pub use precision::*;
pub use split_kv::*;
pub use tensor::*;
