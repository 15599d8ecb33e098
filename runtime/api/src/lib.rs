//! The HTTP API. Each dialect (`openai`, `responses`, `anthropic` and `tgi`) reads a body into its own serde types, turns
//! those into a `GenerationRequest`, and formats the resulting `Generation` as its reply. `pooling` has the
//! routes of embedders and rerankers, which generate nothing.

mod access;
mod adapters;
mod admission;
mod anthropic;
mod api_key;
mod blocks;
mod body;
mod chat;
mod choice;
mod connections;
mod constraint;
mod cors;
mod decoding;
mod defaults;
mod drain;
mod encoder_input;
mod error;
#[cfg(test)]
mod fuzz;
mod generation;
mod generation_config;
mod grammar;
mod ids;
mod json_writer;
mod limits;
mod load;
mod openai;
mod openapi;
mod pooling;
mod pooling_config;
mod pools;
mod probes;
mod prompt;
mod request;
mod response;
mod responses;
mod routes;
mod sampling;
mod server;
mod submission;
mod tgi;
mod token_ids;
mod tokenize;

pub use self::adapters::{Adapters, ListedAdapter};
pub use self::connections::serve;
pub use self::defaults::RequestDefaults;
pub use self::pooling_config::{PoolingConfig, PoolingFiles};
pub use self::pools::STACK_BYTES;
pub use self::server::{ApiConfig, Server, Service};
