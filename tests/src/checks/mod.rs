//! Checks that both the CPU suite and the GPU suite make.

pub mod encoder_decoders;
pub mod families;
pub mod heads;
pub mod lora;
pub mod pooling;
pub mod prompts;
pub mod quantized;
pub mod shrunk;
pub mod sliding;
pub mod speculation;
