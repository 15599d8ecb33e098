//! What was released keeps working. These tests need no root, network, simulator or cluster.

mod cache;
mod command_line;
mod fixtures;
mod http;
mod programs;
mod resources;
