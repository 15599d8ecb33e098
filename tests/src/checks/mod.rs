//! Checks that both the CPU suite and the GPU suite make.

pub mod families;
pub mod prompts;
pub mod quantized;
pub mod sliding;
