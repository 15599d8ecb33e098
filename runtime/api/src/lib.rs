//! The HTTP API. `openai` and `tgi` each parse a body into a `GenerationRequest`, and format the resulting `Generation`
//! as their reply.

mod access;
mod admission;
mod api_key;
mod connections;
mod constraint;
mod error;
mod fields;
#[cfg(test)]
mod fuzz;
mod generation;
mod grammar;
mod json_size;
mod json_writer;
mod limits;
mod openai;
mod pools;
mod probes;
mod prompt;
mod request;
mod response;
mod routes;
mod server;
mod tgi;
mod tokenize;

pub use self::connections::serve;
pub use self::pools::STACK_BYTES;
pub use self::server::{ApiConfig, Server, Service};
