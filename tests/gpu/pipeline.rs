//! Pipeline stages in processes of their own, which pass activations by NCCL.

use serde_json::Value;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::encoder_decoders as translation;
use shardwright_tests::checks::shrunk::Reference;
use shardwright_tests::encoder_decoders::encoder_decoder;
use shardwright_tests::group::{Group, nodes};
use shardwright_tests::reference::{Agreement, cases};
use shardwright_tests::shrunk::shrunk;

use crate::{TEXT, TOLERANCE, assert_mentions};

/// Decodes are padded to a graph of four.
const SMALL: &str = "--device cuda --max-batch-tokens 16 --max-batch-sequences 8";

fn assert_answers(group: &Group, transport: &str) {
    Agreement::batched(group, &cases("tiny")[..6]).assert_within(TOLERANCE, 20);
    assert_eq!(group.get("/info").1["links"][0]["transport"], transport);
}

fn counted(group: &Group, member: usize, counter: &str) -> Vec<u64> {
    group.members[member].fresh_gpu_report().iter().map(|gpu| gpu[counter].as_u64().unwrap()).collect()
}

#[test]
fn sharded_stages_send_each_value_once_and_agree_on_a_cache_that_fits_the_tightest() {
    let folder = TinyModel::default().in_folder();
    let group = nodes(folder.path(), 2, &format!("{SMALL} --shards 2"))
        .start_with(|rank, launch| launch.on(["2xH100", "2xA10G"][rank]))
        .ready();
    assert_answers(&group, "nccl");
    let info = group.get("/info").1;
    let bytes = |gpu: &Value, name: &str| gpu[name].as_u64().unwrap();
    let gpus = info["gpus"].as_array().unwrap();
    assert!(gpus.len() == 4 && gpus.iter().all(|gpu| bytes(gpu, "heldBytes") <= bytes(gpu, "budgetBytes")), "{gpus:?}");
    assert!(bytes(&gpus[0], "heldBytes") < bytes(&gpus[3], "totalBytes"), "{gpus:?}");

    let before = counted(&group, 1, "receivedBytes");
    group.complete(serde_json::json!({"prompt": Vec::from_iter(100..110), "max_tokens": 1}));
    let half_of_ten_tokens = 10 * TinyModel::default().config["hidden_size"].as_u64().unwrap() * 4 / 2;
    assert_eq!(
        counted(&group, 1, "receivedBytes"),
        Vec::from_iter(before.iter().map(|bytes| bytes + half_of_ten_tokens))
    );
}

#[test]
fn a_member_without_nccl_has_all_use_tcp_unless_nccl_was_asked_for() {
    let folder = TinyModel::default().in_folder();
    let with_leader = |flags: &str| {
        let nodes = nodes(folder.path(), 2, SMALL);
        let members =
            [(0, flags), (1, "--collective copy")].map(|(rank, flags)| nodes.member(rank, flags).on("1xA10G").start());
        Group { members: members.into() }
    };
    let group = with_leader("").ready();
    assert_answers(&group, "tcp");
    assert_mentions(&group.log(), &["slower way by TCP, as node rank 1 does not use NCCL"]);
    assert_mentions(&with_leader("--collective nccl").failures()[0], &["--collective nccl cannot be met"]);
}

#[test]
fn a_link_that_garbles_or_fails_keeps_the_group_from_being_ready() {
    let folder = TinyModel::default().in_folder();
    for (fault, cause) in [("wrong-send:0", "where it should be"), ("fail-send:0", "its link to node rank 1")] {
        let mut group = nodes(folder.path(), 2, SMALL)
            .start_with(|rank, launch| launch.on("1xA10G").env("GPUSIM_FAULT", [fault, ""][rank]));
        group.failures().iter().for_each(|each| assert_mentions(each, &["links check", cause, "--collective copy"]));
    }
}

#[test]
fn a_worker_s_broken_gpu_fails_the_group_and_is_named() {
    let folder = TinyModel::default().in_folder();
    let mut group = nodes(folder.path(), 2, SMALL).ready_on("1xA10G");
    group.members[1].raise_xid(0, 79);
    assert_mentions(&group.failures()[0], &["node rank 1 failed", "fatal XID 79"]);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_send_that_hangs_or_fails_ends_the_request_with_its_cause() {
    let folder = TinyModel::default().in_folder();
    let nodes = nodes(folder.path(), 2, &format!("{SMALL} --stall-timeout 20"));
    let launches = nodes.ready_on("1xA10G").fresh_gpu_report()[0]["kernels"]["ncclSend"]["launches"].as_u64().unwrap();
    // The prompt has two chunks, and the second must not pass for the first.
    let request = serde_json::json!({"prompt": Vec::from_iter(100..120), "max_tokens": 8, "ignore_eos": true});
    for (fault, cause) in [("hang-send", "hung"), ("fail-send", "LAUNCH_FAILED")] {
        let fault = format!("{fault}:0:{}", launches + 1);
        let mut group =
            nodes.start_with(|rank, launch| launch.on("1xA10G").env("GPUSIM_FAULT", [&*fault, ""][rank])).ready();
        assert_eq!(group.post(TEXT, request.clone()).0, 503);
        assert_mentions(&group.failures()[1], &["node rank 0 failed", cause]);
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn hybrids_and_encoder_decoders_match_in_three_stages() {
    for (name, shards) in [("qwen3-next", 2), ("nemotron-h", 1), ("gemma4-e2b", 1), ("deepseek-v3", 1)] {
        let (folder, flags) = (
            shrunk(name).in_folder(),
            format!("--device cuda --shards {shards} --max-batch-tokens 64 --max-batch-sequences 64"),
        );
        let group = nodes(folder.path(), if name == "gemma4-e2b" { 2 } else { 3 }, &flags).ready_on("2xA10G");
        Reference::of(name).assert_matches(name, &group);
    }
    let folder = encoder_decoder("t5").in_folder();
    let group =
        nodes(folder.path(), 3, "--device cuda --max-context 160 --max-batch-tokens 160 --max-batch-sequences 16")
            .ready_on("1xA10G");
    translation::Agreement::batched(&group, &translation::cases("t5")).assert_within("t5", translation::RANDOM_F16);
}
