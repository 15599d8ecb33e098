//! When NCCL fails its self-test, the server steps down no further than it must, and says where it is.

use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::reference::{Agreement, cases};
use shardwright_tests::server::{Launch, Server, serve};
use tempfile::TempDir;

use crate::{TOLERANCE, assert_mentions};

const WITHOUT_NVLS: &str = "NCCL_NVLS_ENABLE=0";
const WITHOUT_P2P: &str = "NCCL_P2P_DISABLE=1";
const COPY: &str = "--collective copy";

fn launch(model: &TempDir, flags: &str, fault: &str) -> Launch {
    let flags = format!("--device cuda --shards 2 --max-batch-tokens 16 {flags}");
    serve(model.path(), &flags).on("2xA10G").env("GPUSIM_FAULT", fault)
}

#[track_caller]
fn assert_stepped(server: &Server, steps: &[&str], [collective, mode]: [&str; 2]) {
    let log = server.log();
    let taken: Vec<_> = log.split("restarting with ").skip(1).filter_map(|rest| rest.split(',').next()).collect();
    assert_eq!(taken, steps, "{log}");
    let info = server.get("/info").1;
    assert_eq!([&info["collective"], &info["collectiveMode"]], [collective, mode]);
    assert_eq!(server.get("/readyz").1["collectiveMode"], mode);
    assert_eq!(server.metric(&format!("collective_info{{mode=\"{mode}\"}}")), 1.0);
    Agreement::batched(server, &cases("tiny")[..4]).assert_within(TOLERANCE, 10);
}

#[test]
fn sound_nccl_is_used_whole_and_broken_nvls_costs_only_nvls() {
    let model = TinyModel::default().in_folder();
    assert_stepped(&launch(&model, "", "").ready(), &[], ["nccl", "nccl"]);
    let server = launch(&model, "", "broken-nvls:1").ready();
    assert_stepped(&server, &[WITHOUT_NVLS], ["nccl", "nccl-no-nvls"]);
    assert_mentions(&server.log(), &["NCCL says", "failed to bind NVLink SHARP"]);
}

#[test]
fn peer_access_that_hangs_is_turned_off() {
    let model = TinyModel::default().in_folder();
    let server = launch(&model, "--stall-timeout 20", "broken-p2p:1").env("NCCL_NVLS_ENABLE", "0").ready();
    assert_stepped(&server, &[WITHOUT_P2P], ["nccl", "nccl-no-p2p"]);
    assert_mentions(&server.log(), &["hung"]);
}

#[test]
fn the_copy_collective_comes_last_and_never_if_nccl_was_asked_for() {
    let model = TinyModel::default().in_folder();
    let server = launch(&model, "--collective auto", "wrong-collective:1").ready();
    assert_stepped(&server, &[WITHOUT_NVLS, WITHOUT_P2P, COPY], ["copy", "copy"]);
    assert_mentions(&server.log(), &["all-reduce check", "where it should be"]);
    let cause = launch(&model, "--collective nccl", "wrong-collective:1").env("NCCL_NVLS_ENABLE", "0").refusal();
    assert_mentions(&cause, &["all-reduce check", "rank 1"]);
}

#[test]
fn a_variable_that_the_user_set_is_left_alone() {
    let model = TinyModel::default().in_folder();
    let server = launch(&model, "", "broken-nvls:1").env("NCCL_NVLS_ENABLE", "1").env("NCCL_P2P_DISABLE", "0").ready();
    assert_stepped(&server, &[COPY], ["copy", "copy"]);
}
