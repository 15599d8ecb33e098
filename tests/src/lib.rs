//! Fixtures for the suites that drive the built binaries.

pub mod agent;
pub mod checks;
pub mod fuzz;
pub mod group;
pub mod reference;
pub mod server;
pub mod stores;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub use shardwright_tiny_models::{
    adapters, checkpoint, encoder_decoders, families, heads, pooling, quantized, shrunk, twins,
};

pub const TEXT: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const EMBEDDINGS: &str = "/v1/embeddings";
pub const RERANK: &str = "/v1/rerank";

/// The largest error allowed in a log-probability. The reference is in float32, whereas our KV cache is
/// rounded to 16 bits, and on a GPU so are the inputs of the matrix products.
pub const TOLERANCE: f32 = 0.1;

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[track_caller]
pub fn assert_mentions(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in: {text}");
    }
}

/// A request with more parameters.
pub fn with(mut request: serde_json::Value, more: serde_json::Value) -> serde_json::Value {
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

/// Runs `work` on every item, each in a thread of its own.
pub fn concurrently<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(items.iter().map(|item| scope.spawn(|| work(item))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Real weights, downloaded into the usual cache on first use.
pub fn smollm2() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| fetch_model(SMOLLM2));
    &FOLDER
}

/// Downloads a model into the usual cache, and returns its folder.
pub fn fetch_model(repo: &str) -> PathBuf {
    let output = Command::new(binary("fetch-model")).arg(repo).output().unwrap();
    assert!(output.status.success(), "cannot fetch {repo}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// A Python that has the official clients, installed on first use.
pub fn python_with_clients() -> &'static Path {
    static PYTHON: LazyLock<PathBuf> = LazyLock::new(|| python_with("clients"));
    &PYTHON
}

/// A Python that has one of the groups of `install-tools`.
pub fn python_with(group: &str) -> PathBuf {
    let install = |argument| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/install-tools");
        let output = Command::new(script).arg(argument).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    install(group);
    Path::new(install("path").trim()).join(group).join("bin/python")
}

/// A program of this workspace, from the same profile as the running test.
pub fn binary(name: &str) -> PathBuf {
    built(&format!("../{name}"))
}

/// The simulated driver's folder, for `LD_LIBRARY_PATH`.
pub fn gpusim() -> PathBuf {
    built("../../gpusim")
}

fn built(relative: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().with_file_name("").join(relative);
    path.canonicalize().unwrap_or_else(|_| panic!("{} is not built; run the tests with `make test`", path.display()))
}
