//! `shardwright plan`, and what `serve` makes of a plan.

use std::process::Command;

use serde_json::{Value, json};
use shardwright_hub_standin::StandIn;
use shardwright_tests::binary;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::serve;
use tempfile::TempDir;

use crate::assert_mentions;

/// Plans Llama-2-70B from a repo that holds nothing but its config. Two more are there to be drafts.
fn plan(flags: &str) -> (i32, String) {
    let (hub, folder) = (StandIn::start().unwrap(), TempDir::new().unwrap());
    for (repo, config) in [
        ("70b", include_str!("../../planner/tests/configs/llama-2-70b.json")),
        ("13b", include_str!("../../planner/tests/configs/llama-2-13b.json")),
        ("llama-3", include_str!("../../planner/tests/configs/llama-3.1-8b.json")),
    ] {
        std::fs::create_dir(folder.path().join(repo)).unwrap();
        std::fs::write(folder.path().join(repo).join("config.json"), config).unwrap();
        hub.publish(&format!("test/{repo}"), folder.path().join(repo)).unwrap();
    }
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
fn a_draft_model_is_counted_or_refused() {
    let report = |flags: &str| serde_json::from_str::<Value>(&plan(&format!("{flags} --output json")).1).unwrap();
    let flags = "--gpu-type Custom --gpu-memory 81920 --gpus-per-node 8 --shards 4";
    let [without, with] = [flags, &format!("{flags} --draft-model test/13b")].map(report);
    assert_eq!(with["speculation"], json!({"method": "draft", "numSpeculativeTokens": 7}));
    let bytes = |part: &str| with["ranks"][0][format!("{part}Bytes")].as_u64().unwrap();
    // A quarter of 13.02 billion parameters, and 10 KV heads in each of 40 layers.
    assert_eq!(bytes("draftWeight") / 10_000_000, 650);
    assert_eq!(bytes("draftKvCache"), with["kvCacheTokens"].as_u64().unwrap() * 40 * 2 * 10 * 128 * 2);
    assert!(with["kvCacheTokens"].as_u64() < without["kvCacheTokens"].as_u64() && without.get("speculation").is_none());

    let (code, text) = plan(&format!("{flags} --draft-model test/llama-3"));
    assert_eq!(code, 2);
    assert_mentions(&text, &["another vocabulary", "128256", "32000"]);
    let (code, text) = plan("--gpu-type A10G --gpus-per-node 4 --max-nodes 4 --speculation ngram");
    assert_eq!(code, 0);
    assert_mentions(&text, &["Fits on 2 nodes", "does not speculate"]);
}

#[test]
fn more_nodes_are_suggested_and_then_planned() {
    let report = |flags: &str| serde_json::from_str::<Value>(&plan(&format!("{flags} --output json")).1).unwrap();
    let suggested = report("--gpu-type A10G --gpus-per-node 4")["alternatives"].as_array().unwrap().clone();
    assert!(suggested.contains(&json!({"kind": "nodes", "nodes": 2, "shards": 4})), "{suggested:?}");

    let two = report("--gpu-type A10G --gpus-per-node 4 --max-nodes 4");
    assert_eq!((&two["nodes"], &two["shards"], two["ranks"].as_array().unwrap().len()), (&json!(2), &json!(4), 8));
    assert!(
        two["hostMemoryBytes"].as_u64().unwrap()
            < report("--gpu-type A10G --gpus-per-node 8")["hostMemoryBytes"].as_u64().unwrap()
    );
    let (code, text) = plan("--gpu-type A10G --gpus-per-node 4 --max-nodes 4");
    assert_eq!(code, 0);
    assert_mentions(&text, &["Node 1\nGPU 0 ", "Fits on 2 nodes of 4 × NVIDIA-A10G", "40 + 40 layers"]);
}

#[test]
fn bad_input_exits_with_2_and_its_cause() {
    let cases = [
        ("--gpu-type Custom --gpus-per-node 4", "add --gpu-memory"),
        ("--gpu-type A10G --gpus-per-node 0", "--gpus-per-node"),
        ("--gpu-type A10G --gpus-per-node 4 --max-nodes 0", "maxNodes must be from 1 to 64"),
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

#[test]
fn a_server_refuses_a_plan_version_that_it_does_not_know() {
    let folder = TinyModel::default().in_folder();
    let termination_log = folder.path().join("termination");
    let mut command = Command::new(binary("shardwright"));
    command.arg("serve").arg(folder.path()).args(["--port", "0", "--plan-version", "999"]);
    assert_eq!(command.arg("--termination-log").arg(&termination_log).output().unwrap().status.code(), Some(1));
    let cause = std::fs::read_to_string(termination_log).unwrap();
    assert_mentions(&cause, &["plan version 999 is unknown"]);

    let known = cause.split_whitespace().last().unwrap();
    for version in ["1", known] {
        serve(folder.path(), &format!("--device cpu --plan-version {version}")).ready();
    }
}

/// `--plan`, with these fields changed.
fn plan_flag(changes: Value) -> String {
    let mut document = json!({
        "version": 2, "shards": 1, "maxContextTokens": 48, "minConcurrentSequences": 1,
        "maxBatchTokens": 16, "maxBatchSequences": 4,
    });
    document.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    format!("--plan {document}")
}

#[test]
fn a_server_is_sized_by_a_plan_document_as_by_the_flags() {
    let folder = TinyModel::default().in_folder();
    let planned =
        |flags: &str| serve(folder.path(), &format!("--device cpu {flags}")).ready().get("/info").1["plan"].take();
    let by_document = planned(&plan_flag(json!({"shards": 2, "minConcurrentSequences": 3, "kvCacheDtype": "fp8"})));
    let flags = "--shards 2 --max-context 48 --min-concurrent-sequences 3 --max-batch-tokens 16 \
                 --max-batch-sequences 4 --kv-cache-dtype fp8";
    assert_eq!(by_document["shards"], 2);
    assert_eq!(by_document, planned(flags));
}

#[test]
fn a_server_refuses_a_bad_plan_document_or_one_beside_sizing_flags() {
    let folder = TinyModel::default().in_folder();
    let termination_log = folder.path().join("termination");
    let run = |flags: String| {
        let mut command = Command::new(binary("shardwright"));
        command.arg("serve").arg(folder.path()).args(["--port", "0", "--device", "cpu"]).args(flags.split(' '));
        command.arg("--termination-log").arg(&termination_log).output().unwrap()
    };
    for (changes, code, words) in [
        (json!({"version": 999}), 1, "plan version 999 is unknown"),
        (json!({"stages": 2}), 1, "unknown field `stages`"),
        (json!({"shards": 0}), 3, "shards must be from 1"),
    ] {
        assert_eq!(run(plan_flag(changes)).status.code(), Some(code), "{words}");
        let report: Value = serde_json::from_slice(&std::fs::read(&termination_log).unwrap()).unwrap();
        assert_eq!(report["cause"], "invalidPlan");
        assert_mentions(report["message"].as_str().unwrap(), &[words]);
    }
    for (flag, value) in [("--max-context", "48"), ("--kv-cache-dtype", "auto"), ("--plan-version", "2")] {
        let refused = run(format!("{} {flag} {value}", plan_flag(json!({}))));
        assert_eq!(refused.status.code(), Some(2));
        assert_mentions(&String::from_utf8_lossy(&refused.stderr), &["cannot be used with", flag]);
    }
}
