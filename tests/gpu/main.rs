//! The `shardwright` binary on simulated GPUs. Run `make test-simulator`.

mod beams;
mod collectives;
mod efficiency;
mod encoder_decoders;
mod families;
mod faults;
mod heads;
mod lora;
mod memory;
mod output;
mod overload;
mod pipeline;
mod pooling;
mod quantized;
mod released;
mod shrunk;
mod sliding;
mod speculation;

use shardwright_tests::{TEXT, TOLERANCE, assert_mentions, with};
