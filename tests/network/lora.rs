//! SmolLM2 with adapters gives what PEFT gives.

use std::process::Command;

use shardwright_tests::checks::lora::{Folders, TOLERANCE, assert_decodes_within, assert_matches};
use shardwright_tests::server::serve;
use shardwright_tests::{python_with, smollm2};

const ALL: &str = "smollm2-all";
/// In `adapter_model.bin`, with a copy of the head.
const PICKLED: &str = "smollm2-pickled";

#[test]
fn an_adapter_of_every_layer_matches() {
    let folders = Folders::without_base(&[ALL]);
    let server = serve(smollm2(), &format!("--device cpu {}", folders.flags())).ready();
    assert_decodes_within("SmolLM2", &server, &[ALL], TOLERANCE);
    server.assert_within_plan();
}

#[test]
#[ignore = "slow, and installs PyTorch: `make test-full` runs it"]
fn adapters_match_as_peft_has_just_saved_them() {
    let folder = tempfile::TempDir::new().unwrap();
    let mut write = Command::new(python_with("peft"));
    write.args(["-B", concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/reference/lora_adapters.py")]);
    assert!(write.arg(smollm2()).arg(folder.path()).args([ALL, PICKLED]).status().unwrap().success());
    let modules = [ALL, PICKLED].map(|name| format!("{name}={}", folder.path().join(name).display())).join(" ");
    let flags = format!("--served-model-name=base --lora-modules {modules}");
    let server = serve(smollm2(), &format!("--device cpu --shards 2 {flags}")).ready();
    assert_decodes_within("SmolLM2 in bf16", &server, &[ALL, PICKLED], TOLERANCE);
    let server = serve(smollm2(), &format!("--device cpu --dtype float16 {flags}")).ready();
    assert_matches("SmolLM2 in f16", &server, &[ALL, PICKLED]);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn an_adapter_of_every_layer_matches_on_gpus() {
    let folders = Folders::without_base(&[ALL]);
    let flags = "--device cuda --max-context 256 --max-batch-tokens 32 --max-batch-sequences 4";
    let server = serve(smollm2(), &format!("{flags} {}", folders.flags())).on("1xA10G").ready();
    assert_decodes_within("SmolLM2 on a GPU", &server, &[ALL], TOLERANCE);
}
