//! Support for the end-to-end tests: one cluster with the chart installed, and a [`TestEnv`] for each test.

mod cluster;
mod gateway;
mod mirror;
mod model;
pub mod nodes;
mod testenv;
mod watch;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub use cluster::{CHART, Cluster, OPERATOR_NAMESPACE, RUNTIME_IMAGE, in_network};
pub use gateway::{Answer, Client, agent};
pub use mirror::PrivateMirror;
pub use model::Model;
pub use testenv::TestEnv;
pub use watch::Watch;

/// Only a failing test waits this long.
const TIMEOUT: Duration = Duration::from_secs(180);

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// Something that `cargo build --workspace` or `make gpusim` leaves, by its path from this profile's folder.
pub fn built(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "{} is missing; `make test` builds it", path.display());
    path
}

pub fn manifest(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "shardwright.dev/v1alpha1", "kind": "InferenceModel", "metadata": {"name": name}, "spec": spec})
}

/// Polls until `check` gives a value.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Takes a request from the audit log, such as `get deployments/llama`.
pub fn is_write(request: &str) -> bool {
    !["get ", "list ", "watch "].iter().any(|verb| request.starts_with(verb))
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &str) {
    assert!(text.contains(words), "expected {words:?} in: {text}");
}
