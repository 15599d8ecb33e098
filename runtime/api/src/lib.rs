//! The HTTP API. Each dialect (`openai`, `responses`, `anthropic` and `tgi`) reads a body into its own serde types, turns
//! those into a `GenerationRequest`, and formats the resulting `Generation` as its reply.

mod access;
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
mod defaults;
mod error;
#[cfg(test)]
mod fuzz;
mod generation;
mod grammar;
mod ids;
mod json_writer;
mod limits;
mod openai;
mod openapi;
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
mod tokenize;

pub use self::connections::serve;
pub use self::defaults::RequestDefaults;
pub use self::pools::STACK_BYTES;
pub use self::server::{ApiConfig, Server, Service};
