//! The Python clients and frameworks, on real weights and on a scripted model. The cases are in `tests/clients`.

use std::path::Path;
use std::process::Command;

use shardwright_tests::pooling::{embedder, reranker};
use shardwright_tests::server::serve;
use shardwright_tests::{agent, fetch_model, python_with_clients, smollm2};

const LITELLM_DOWNLOADS: &str = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES";

fn run(module: &str, flags: &str) {
    run_on(smollm2(), module, flags);
}

fn run_on(model: &Path, module: &str, flags: &str) {
    let server =
        serve(model, &format!("--served-model-name org/smol --max-context 1024 {flags}")).with_key("key").ready();
    let output = Command::new(python_with_clients())
        .args(["-B", "-W", "ignore", "-m", "unittest", module])
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/clients"))
        .envs([("SERVER_URL", server.address.as_str()), ("SERVER_KEY", "key"), ("NO_PROXY", "*")])
        // Without these, LiteLLM would download its settings, and the Agents SDK would send traces to OpenAI.
        .envs(LITELLM_DOWNLOADS.split(' ').map(|name| (format!("LITELLM_LOCAL_{name}"), "True")))
        .env("OPENAI_AGENTS_DISABLE_TRACING", "1")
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
fn embeddings_and_reranking() {
    run_on(embedder("bert").in_folder().path(), "test_pooling.Embeddings", "--max-context 64");
    run_on(reranker("bert").in_folder().path(), "test_pooling.Reranking", "--max-context 64");
}

#[test]
fn huggingface_hub() {
    run("test_huggingface_hub", "");
}

#[test]
fn agents_in_each_sdk_and_framework_think_call_a_tool_and_answer() {
    let folder = agent::model().in_folder();
    for module in ["test_responses", "test_anthropic", "test_frameworks"] {
        run_on(folder.path(), module, "");
    }
}

#[test]
fn the_smallest_real_model_completes_a_forced_tool_loop_through_each_chat_api() {
    run("test_tool_loop.Forced", "");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_real_model_chooses_its_calls_through_each_chat_api() {
    run_on(&fetch_model("HuggingFaceTB/SmolLM2-1.7B-Instruct"), "test_tool_loop.Chosen", "");
}

#[test]
fn the_openapi_document_and_the_metrics() {
    // One shard has no metric of the collective.
    run("test_documents", "--shards 2");
}
