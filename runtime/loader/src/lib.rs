//! Model loading: where a model's files come from, and reading each rank's weights out of them.

mod blocks;
mod checkpoint;
mod files;
mod fp8;
mod importance;
mod json_syntax;
mod local_file;
mod lora;
mod names;
mod quantized;
mod source;
mod stacked_experts;
mod storage;
mod stored_tensor;
mod tensor_info;
#[cfg(test)]
mod tests;
mod text_file;
mod torch;
mod weight_downloads;
mod weight_file;
mod weights;

pub use checkpoint::Checkpoint;
pub use files::{COMPRESSED_LAYERS, ModelFiles, read_text_file};
pub use fp8::fp8_scales;
pub use lora::{AdapterError, AdapterSource, LoraAdapter, LoraBase, LoraModule, PeftConfig};
pub use source::HubOptions;
pub use weight_downloads::WeightDownloads;
pub use weights::{WeightReader, WeightSource};
