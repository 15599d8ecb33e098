//! The hub client, against the stand-in.

mod cache;
mod config;
mod downloads;
mod fixture;
mod hashes;
mod programs;
mod ranges;
mod rate_limits;
mod repair;
mod sentence_transformers;
