use std::fs::File;
use std::io;
use std::sync::LazyLock;

use serde::Serialize;
use sha2::{Digest, Sha256};

/// Tells this build of the operator from any other, which its version number does not. `None` if it cannot be read.
pub static OPERATOR_DIGEST: LazyLock<Option<String>> = LazyLock::new(|| {
    let mut hash = Sha256::new();
    io::copy(&mut std::env::current_exe().and_then(File::open).ok()?, &mut hash).ok()?;
    Some(format!("{:.16x}", hash.finalize()))
});

/// A short fingerprint that stays the same from one run of the operator to the next.
pub fn digest(value: &impl Serialize) -> String {
    format!("{:.16x}", Sha256::digest(to_json(value)))
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("Kubernetes objects are JSON")
}
