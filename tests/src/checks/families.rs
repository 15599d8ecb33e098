//! Each family against the output of transformers.

use crate::families::TRAINED_POSITIONS;
use crate::reference::{Agreement, Case, cases};

/// The largest mean error allowed in the log-probabilities.
pub const MEAN_TOLERANCE: f32 = 0.03;

/// The cases to compare. We choose LongRoPE's factors by the server's context length, and transformers by each
/// sequence's length, so for Phi-3 only long prompts are comparable.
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
