use serde::Serialize;
use sha2::{Digest, Sha256};

/// A short fingerprint that stays the same from one run of the operator to the next.
pub fn digest(value: &impl Serialize) -> String {
    format!("{:.16x}", Sha256::digest(to_json(value)))
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("Kubernetes objects are JSON")
}
