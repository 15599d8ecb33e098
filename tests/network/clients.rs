//! The official Python clients, on real weights. The cases are in `tests/clients`.

use std::process::Command;

use shardwright_tests::server::serve;
use shardwright_tests::{python_with_clients, smollm2};

fn run(module: &str, flags: &str) {
    let server =
        serve(smollm2(), &format!("--served-model-name org/smol --max-context 1024 {flags}")).with_key("key").ready();
    let output = Command::new(python_with_clients())
        .args(["-B", "-m", "unittest", module])
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/clients"))
        .envs([("SERVER_URL", server.address.as_str()), ("SERVER_KEY", "key"), ("NO_PROXY", "*")])
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !report.contains("Ran 0 tests"), "{report}");
}

#[test]
fn openai() {
    run("test_openai", "");
}

#[test]
fn huggingface_hub() {
    run("test_huggingface_hub", "");
}

#[test]
fn the_openapi_document_and_the_metrics() {
    // One shard has no metric of the collective.
    run("test_documents", "--shards 2");
}
