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
mod limits;
mod openai;
mod probes;
mod prompt;
mod request;
mod routes;
mod server;
mod tgi;
mod tokenize;

pub use self::connections::Connections;
pub use self::routes::routes;
pub use self::server::{ApiConfig, Server, Service};
