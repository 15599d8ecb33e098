//! The engine against a server in memory.

mod server;
mod sharing;
mod transfers;
