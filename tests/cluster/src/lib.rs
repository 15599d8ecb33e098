//! What the end-to-end tests stand on: one cluster with the chart installed, and a [`Scene`] for each test.

mod cluster;
mod model;
mod scene;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use cluster::{Cluster, OPERATOR_NAMESPACE};
pub use model::Model;
pub use scene::Scene;

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(180);

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// Something that `cargo build --workspace` or `make gpusim` leaves, by its path from this profile's folder.
pub fn built(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "{} is missing; `make test` builds it", path.display());
    path
}

/// Polls until `check` gives a value.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &str) {
    assert!(text.contains(words), "expected {words:?} in: {text}");
}
