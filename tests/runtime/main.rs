//! The `shardwright` binary, as its users meet it.

mod api;
mod bad_models;
mod cpu_output;
mod gpu_efficiency;
mod gpu_faults;
mod gpu_output;
mod hub;
mod lifecycle;
mod plan;

/// The largest error allowed in a log-probability. Beside the float32 reference, the KV cache is
/// rounded to 16 bits, and on a GPU so are the inputs of the matrix products.
const TOLERANCE: f32 = 0.1;

#[track_caller]
fn assert_mentions(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in: {text}");
    }
}
