//! Tiny checkpoints with seeded random weights, of every family and quantised format.

pub mod checkpoint;
pub mod families;
pub mod quantized;
mod tokenizer;
