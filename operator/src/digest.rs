use serde::Serialize;
use sha2::{Digest, Sha256};

/// A short fingerprint that stays the same from one run of the operator to the next.
pub fn digest(value: &impl Serialize) -> String {
    let json = serde_json::to_vec(value).expect("Kubernetes objects are JSON");
    format!("{:.16x}", Sha256::digest(json))
}
