//! Tiny checkpoints with seeded random weights, of every family and quantised format.

pub mod adapters;
pub mod checkpoint;
mod drafts;
pub mod encoder_decoders;
pub mod families;
pub mod heads;
mod layers;
pub mod pooling;
pub mod quantized;
pub mod shrunk;
mod tokenizer;
mod torch;
pub mod twins;
mod vocabulary;
