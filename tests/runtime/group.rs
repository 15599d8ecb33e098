//! The members of a group start in any order, admit only their like, and fail and drain as one.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use shardwright_hub_standin::StandIn;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::group::{Group, KEY_VARIABLE, nodes};
use shardwright_tests::server::{Server, eventually, serve};
use shardwright_tests::shrunk::shrunk;

use crate::{TEXT, assert_mentions};

/// Tests wait for a message or an exit, so only a frozen member ever meets this.
const IMPATIENT: &str = "--stall-timeout 10";

fn await_log(server: &Server, phrase: &str) {
    eventually(phrase, || server.log().contains(phrase).then_some(()));
}

fn short_request() -> Value {
    json!({"prompt": "go", "max_tokens": 4, "ignore_eos": true})
}

/// It has layers enough for three stages.
fn deep_model() -> tempfile::TempDir {
    shrunk("qwen3-next").in_folder()
}

#[test]
fn members_may_come_and_go_in_any_order_until_all_are_there() {
    let folder = deep_model();
    let nodes = nodes(folder.path(), 3, "");
    let (last, first_leader) = (nodes.member(2, "").start(), nodes.member(0, "").start());
    await_log(&first_leader, "node rank 2 (127.0.0.1) has joined");
    assert_mentions(&nodes.member(2, "").refusal(), &["node rank 2 (127.0.0.1) has joined already"]);
    for member in [&first_leader, &last] {
        eventually("the phase", || (member.get("/readyz").1["phase"] == "waiting").then_some(()));
    }
    drop(first_leader);

    let leader = nodes.member(0, "").start();
    await_log(&leader, "node rank 2 (127.0.0.1) has joined");
    drop(last);
    await_log(&leader, "node rank 2 has left");
    let group = Group { members: vec![leader, nodes.member(1, "").start(), nodes.member(2, "").start()] }.ready();
    group.complete(short_request());

    let (status, refusal) = group.members[1].post(TEXT, short_request());
    assert_eq!(status, 503);
    assert_mentions(&refusal.to_string(), &["a worker", "leader"]);
}

#[test]
fn a_member_that_differs_is_refused_by_name_and_the_leader_goes_on_waiting() {
    let (hub, model) = (StandIn::start().unwrap(), TinyModel::default());
    let folders = [model.in_folder(), model.with_file("notes.json", json!({})).in_folder()];
    let commit = hub.publish("test/tiny", folders[0].path()).unwrap();
    let other_commit = hub.publish_branch("test/tiny", "next", folders[1].path()).unwrap();
    let nodes = nodes("test/tiny", 2, "--max-context 128");
    let member = |rank, flags| nodes.member(rank, flags).env("HF_ENDPOINT", hub.endpoint());
    let leader = member(0, "").start();

    assert_mentions(&member(1, "").env(KEY_VARIABLE, "a guess").refusal(), &["another SHARDWRIGHT_GROUP_KEY"]);
    assert_mentions(&member(1, "--revision next").refusal(), &["another commit", &commit, &other_commit]);
    assert_mentions(&member(1, "--max-context 64").refusal(), &["another plan (--max-context)", "64", "128"]);
    assert_mentions(&member(1, "--shards 2").refusal(), &["another plan (--shards)"]);
    assert_mentions(&leader.log(), &["refused node rank 1 (127.0.0.1): it has another commit"]);
    assert!(!leader.is_ready());
    Group { members: vec![leader, member(1, "").start()] }.ready().complete(short_request());
}

#[test]
fn strangers_at_the_group_s_port_learn_nothing_and_harm_nothing() {
    let folder = TinyModel::default().in_folder();
    let nodes = nodes(folder.path(), 2, "");
    let group = nodes.ready();
    let wrong_proof = [&b"shardwright\n"[..], &[7; 64], &[255; 4]].concat();
    for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[255; 100_000], &wrong_proof, b""] {
        let (mut socket, mut answer) = (TcpStream::connect(("127.0.0.1", nodes.master_port)).unwrap(), Vec::new());
        // The leader may hang up before it has all of them.
        let _ = socket.write_all(bytes).and_then(|()| socket.read_to_end(&mut answer));
        assert!(answer.iter().skip(12 + 32).all(|byte| *byte == 0), "{answer:?}");
        group.complete(short_request());
    }
}

#[test]
fn a_crowd_of_silent_strangers_does_not_keep_a_worker_out() {
    let folder = TinyModel::default().in_folder();
    let nodes = nodes(folder.path(), 2, "");
    let leader = nodes.member(0, "").start();
    await_log(&leader, "workers join at");
    let _crowd = Vec::from_iter((0..40).map(|_| TcpStream::connect(("127.0.0.1", nodes.master_port)).unwrap()));
    Group { members: vec![leader, nodes.member(1, "").start()] }.ready().complete(short_request());
}

#[test]
fn flags_that_cannot_make_a_group_are_refused() {
    let folder = TinyModel::default().in_folder();
    let cases = [
        ("--nnodes 2", "the same secret in SHARDWRIGHT_GROUP_KEY"),
        ("--nnodes 2 -pp 1", "must be equal"),
        ("--nnodes 0", "must be from 1 to 64"),
        ("--nnodes 3", "the pipeline-parallel size must be from 1 to 2 for this model"),
        ("--nnodes 2 --node-rank 2", "--node-rank must be below the plan's number of nodes, which is 2"),
        ("--max-nodes 2 --node-rank 1", "which is 1"),
        ("--headless", "--node-rank is above 0"),
    ];
    for (flags, cause) in cases {
        assert_mentions(&serve(folder.path(), flags).env(KEY_VARIABLE, "").refusal(), &[cause]);
    }
}

/// Has `harm` befall a worker of three members, while a request waits. Returns the others' termination messages.
fn lose_worker(node_rank: usize, harm: impl Fn(&Server) + Sync) -> Vec<String> {
    let folder = deep_model();
    let mut group = nodes(folder.path(), 3, IMPATIENT).ready();
    let worker = group.members.remove(node_rank);
    worker.signal("STOP");
    std::thread::scope(|scope| {
        let request = scope.spawn(|| group.post(TEXT, short_request()));
        group.await_metric("requests_running", 1.0);
        harm(&worker);
        assert_eq!(request.join().unwrap().0, 503);
    });
    group.failures()
}

#[test]
fn a_worker_that_dies_fails_the_requests_and_all_name_it() {
    for cause in lose_worker(1, |worker| worker.signal("KILL")) {
        assert_mentions(&cause, &["node rank 1 (127.0.0.1) has gone"]);
    }
}

#[test]
fn a_worker_that_freezes_fails_the_requests_and_all_name_it() {
    for cause in lose_worker(2, |_| ()) {
        assert_mentions(&cause, &["node rank 2 (127.0.0.1) is frozen or cut off", "5 s"]);
    }
}

#[test]
fn an_idle_group_notices_a_lost_leader_and_the_operator_is_told_whose_fault_it_is() {
    let folder = TinyModel::default().in_folder();
    let plan = r#"{"version":2,"shards":1,"maxContextTokens":64,"minConcurrentSequences":1,"maxBatchTokens":16,"maxBatchSequences":4}"#;
    for lost in [0, 1] {
        let mut group = nodes(folder.path(), 2, &format!("--plan {plan}")).ready();
        drop(group.members.remove(lost));
        let report: Value = serde_json::from_str(&group.failures()[0]).unwrap();
        assert_eq!((&report["cause"], &report["nodeRank"]), (&json!("failed"), &json!(lost)));
    }
}

#[test]
fn a_worker_whose_weights_are_bad_keeps_the_leader_from_being_ready() {
    let mut model = TinyModel::default();
    model.values("model.layers.1.mlp.down_proj.weight")[0] = f32::NAN;
    let folder = model.in_folder();
    let mut group = nodes(folder.path(), 2, "").start_with(|_, launch| launch);
    let causes = group.failures();
    assert_mentions(&causes[0], &["node rank 1 failed", "layers.1.mlp.down_proj", "NaN"]);
    assert!(!group.log().contains("\"ready\""), "{}", group.log());
}

#[test]
fn a_signal_to_any_member_drains_them_all() {
    let folder = TinyModel::default().in_folder();
    for signalled in [&[0][..], &[1], &[1, 0]] {
        let mut group = nodes(folder.path(), 2, "").ready();
        // While the worker is stopped, the request cannot end.
        group.members[1].signal("STOP");
        std::thread::scope(|scope| {
            let request = json!({"prompt": "go", "max_tokens": 200, "ignore_eos": true});
            let reply = scope.spawn(|| group.reply(TEXT, request));
            group.await_metric("requests_running", 1.0);
            signalled.iter().for_each(|rank| group.members[*rank].terminate());
            group.members[1].signal("CONT");
            assert_eq!(reply.join().unwrap()["usage"]["completion_tokens"], 200);
        });
        assert!(group.members.iter_mut().all(|member| member.wait() == 0), "{signalled:?}");
        assert!(group.log().contains("draining") && !group.log().contains("second signal"), "{}", group.log());
    }
}
