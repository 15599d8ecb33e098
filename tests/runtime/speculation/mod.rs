//! Speculative decoding.

mod caches;
mod heads;
mod output;
mod setup;

/// The rows of a step do not change what each computes, beyond the order of f32 sums and so the rounding of keys.
const TOLERANCE: f64 = 0.02;
