//! `shardwright plan`.

use std::process::Command;

use serde_json::{Value, json};
use shardwright_hub_standin::StandIn;
use shardwright_tests::binary;
use tempfile::TempDir;

use crate::assert_mentions;

/// Plans Llama-2-70B from a repo that holds nothing but its config.
fn plan(flags: &str) -> (i32, String) {
    let (hub, folder) = (StandIn::start().unwrap(), TempDir::new().unwrap());
    std::fs::write(folder.path().join("config.json"), include_str!("../../planner/tests/configs/llama-2-70b.json"))
        .unwrap();
    hub.publish("test/70b", folder.path()).unwrap();
    let mut command = Command::new(binary("shardwright"));
    command.args(["plan", "test/70b"]).args(flags.split(' ')).env("HF_ENDPOINT", hub.endpoint());
    let output = command.env("HF_HOME", folder.path()).env_remove("HF_TOKEN").output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn people_get_a_bar_for_each_gpu_and_the_alternatives() {
    let (code, text) = plan("--gpu-type A10G --gpus-per-node 4");
    assert_eq!(
        (code, text.lines().filter(|line| line.starts_with("GPU ") && line.contains("█│█")).count()),
        (3, 4),
        "{text}"
    );
    assert_mentions(&text, &["does not fit", "Alternatives:\n  8 × NVIDIA-A10G\n"]);

    let (code, text) = plan("--gpu-type NVIDIA-A10G --gpus-per-node 8");
    assert_eq!(code, 0);
    assert_mentions(&text, &["GPU 7 ", "Fits on 8 × NVIDIA-A10G", "sequences of 4096"]);
}

#[test]
fn programs_get_json() {
    let report = |flags: &str| serde_json::from_str::<Value>(&plan(&format!("{flags} --output json")).1).unwrap();
    let fits = report("--gpu-type Custom --gpu-memory 81920 --gpus-per-node 8");
    assert_eq!([&fits["fits"], &fits["shards"], &fits["maxContextTokens"]], [&json!(true), &json!(2), &json!(4096)]);
    let bytes = |part: &str| fits["ranks"][1][format!("{part}Bytes")].as_u64().unwrap();
    assert!(["weight", "kvCache", "workspace", "reserve"].map(bytes).iter().sum::<u64>() <= bytes("budget"));
    assert_eq!(bytes("kvCache"), fits["kvCacheTokens"].as_u64().unwrap() * 80 * 2 * 4 * 128 * 2);

    let rejected = report("--gpu-type A10G --gpus-per-node 8 --shards 4");
    assert_eq!([&rejected["fits"], &rejected["reason"]], [&json!(false), &json!("InsufficientGpuMemory")]);
    assert_eq!(rejected["alternatives"][0], json!({"kind": "shards", "shards": 8}));
}

#[test]
fn bad_input_exits_with_2_and_its_cause() {
    let cases = [
        ("--gpu-type Custom --gpus-per-node 4", "add --gpu-memory"),
        ("--gpu-type A10G --gpus-per-node 0", "--gpus-per-node"),
        ("--gpu-type A10G --gpus-per-node 4 --memory-fraction NaN", "memoryFraction must be"),
        ("--gpu-type A10G --gpus-per-node 4 --max-context 5000", "from 1 to 4096"),
        ("--gpu-type A10G --gpus-per-node 4 --revision absent", "absent"),
    ];
    for (flags, cause) in cases {
        let (code, text) = plan(flags);
        assert_eq!(code, 2, "{text}");
        assert_mentions(&text, &[cause]);
    }
}
