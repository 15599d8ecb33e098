//! Each family against the output of transformers.

use crate::families::TRAINED_POSITIONS;
use crate::reference::{Agreement, Case, cases};

/// The largest mean error allowed in the log-probabilities.
pub const MEAN_TOLERANCE: f32 = 0.03;

/// LongRoPE goes by the context served, and transformers by the sequence, so they agree on those that are long enough.
pub fn reference(name: &str) -> Vec<Case> {
    let mut cases = cases(&format!("families/{name}"));
    cases.retain(|case| name != "phi3" || case.prompt_ids.len() > TRAINED_POSITIONS);
    cases
}

#[track_caller]
pub fn assert_agrees(what: &str, agreement: Agreement, tolerance: f32) {
    println!("{what}: mean error {:.4}, {agreement:?}", agreement.mean_error());
    let agrees = agreement.wrong_tokens == 0 && agreement.mean_error() < tolerance;
    assert!(agrees && agreement.compared >= 48, "{what}: {agreement:?}");
}
