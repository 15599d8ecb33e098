//! Where a tensor's elements are in its file.

use safetensors::Dtype as Type;

pub struct TensorInfo {
    pub name: String,
    pub kind: Type,
    pub shape: Vec<u64>,
    /// In elements. `None` if the tensor is contiguous, in row-major order.
    pub strides: Option<Vec<u64>>,
    /// Of the first element, in bytes from the start of the file.
    pub offset: u64,
}
