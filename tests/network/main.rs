//! What needs the network: real weights, the official Python clients, and `cargo install`. Run `make test-network`.

mod clients;
mod encoder_decoders;
mod install;
mod lora;
mod pipeline;
mod pooling;
mod smollm2;
mod speculation;
