//! The `shardwright` binary, on the CPU, with tiny models. These tests need nothing but cargo.

mod access;
mod api;
mod bad_models;
mod beams;
mod chat;
mod command_line;
mod connections;
mod cpu_output;
mod encoder_decoder_api;
mod encoder_decoders;
mod families;
mod grammars;
mod group;
mod hub;
mod large_cache;
mod lifecycle;
mod limits;
mod lora;
mod memory;
mod overload;
mod pipeline;
mod plan;
mod pooling;
mod pooling_api;
mod prefix_cache;
mod quantized;
mod sampling;
mod shrunk;
mod sliding;
mod speculation;
mod structured;
mod vllm_parameters;

use shardwright_tests::{CHAT, MESSAGES, RESPONSES, TEXT, TOLERANCE, assert_mentions, with};
