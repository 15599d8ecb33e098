//! Serving by hub id.

use std::fs;
use std::net::TcpListener;

use serde_json::json;
use shardwright_hub_standin::{Fault, StandIn};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::families::family;
use shardwright_tests::reference::{Agreement, cases};
use shardwright_tests::server::{eventually, serve};
use tempfile::TempDir;

use crate::{TOLERANCE, assert_mentions};

const REPO: &str = "test/tiny";
const WEIGHTS: &str = "model.safetensors";

fn publish(model: TinyModel) -> (StandIn, String, TempDir) {
    let (hub, folder) = (StandIn::start().unwrap(), model.in_folder());
    let commit = hub.publish(REPO, folder.path()).unwrap();
    (hub, commit, folder)
}

#[test]
fn a_model_is_downloaded_with_progress_and_then_served_from_the_cache_alone() {
    let ((mut hub, commit, _folder), cache) =
        (publish(TinyModel { files: 2, ..TinyModel::default() }), TempDir::new().unwrap());
    let endpoint = hub.endpoint();
    let launch = |flags: &str| serve(REPO, flags).env("HF_ENDPOINT", &endpoint).env("HF_HOME", cache.path());
    let first = launch("").ready();
    assert_mentions(&first.log(), &["model-1.safetensors: ", "(100%)"]);
    assert_eq!([&first.get("/info").1["commit"], &first.get("/v1/models").1["data"][0]["id"]], [commit.as_str(), REPO]);

    hub.stop();
    Agreement::batched(&launch(&format!("--revision {commit}")).ready(), &cases("tiny")).assert_within(TOLERANCE, 50);
}

#[test]
fn a_cache_that_knows_nothing_of_the_rarer_template_files_serves_while_the_hub_is_down() {
    let mut base_model = TinyModel::default();
    base_model.settings["chat_template"].take();
    let ((mut hub, commit, _folder), cache) = (publish(base_model), TempDir::new().unwrap());
    let endpoint = hub.endpoint();
    let launch =
        || serve(REPO, &format!("--revision {commit}")).env("HF_ENDPOINT", &endpoint).env("HF_HOME", cache.path());
    drop(launch().ready());
    fs::remove_file(cache.path().join(format!("hub/models--test--tiny/.no_exist/{commit}/chat_template.json")))
        .unwrap();
    hub.stop();
    assert_mentions(&launch().ready().log(), &["as if test/tiny had no chat_template.json"]);
}

#[test]
fn a_hub_that_is_down_is_waited_for_only_once() {
    let ((hub, commit, _folder), cache) = (publish(TinyModel::default()), TempDir::new().unwrap());
    let launch = || serve(REPO, "").env("HF_ENDPOINT", hub.endpoint()).env("HF_HOME", cache.path());
    drop(launch().ready());
    fs::remove_file(cache.path().join(format!("hub/models--test--tiny/.no_exist/{commit}/modules.json"))).unwrap();
    hub.set_outage(REPO, Some(503));
    let before = hub.requests().len();
    drop(launch().ready());
    assert_eq!(hub.requests().len() - before, 3);
}

#[test]
fn a_damaged_cache_is_named_while_the_hub_is_down_and_repaired_once_it_is_up() {
    let ((hub, commit, _folder), cache) = (publish(TinyModel::default()), TempDir::new().unwrap());
    let launch =
        || serve(REPO, &format!("--revision {commit}")).env("HF_ENDPOINT", hub.endpoint()).env("HF_HOME", cache.path());
    drop(launch().ready());
    let snapshot = cache.path().join("hub/models--test--tiny/snapshots").join(&commit);
    let read = |file| fs::read(snapshot.join(file)).unwrap();
    let files = ["model.safetensors", "tokenizer.json", "tokenizer_config.json", "config.json"];
    let whole = files.map(read);
    let flip_a_bit = |file| {
        let mut bytes = read(file);
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        fs::write(snapshot.join(file), bytes).unwrap();
    };

    flip_a_bit(files[0]);
    // Unlike a 503, this is not retried.
    hub.set_outage(REPO, Some(403));
    assert_mentions(&launch().refusal(), &["model.safetensors of test/tiny is damaged", "cannot be downloaded again"]);

    files[1..].iter().copied().for_each(flip_a_bit);
    hub.set_outage(REPO, None);
    assert_mentions(&launch().ready().log(), &files.map(|file| format!("{file} again")).each_ref().map(String::as_str));
    assert!(files.map(read) == whole);
}

#[test]
fn the_ranks_load_what_has_arrived_and_waiting_for_the_rest_is_no_hang() {
    let (hub, _, folder) = publish(TinyModel { files: 2, ..TinyModel::default() });
    let size = |file| folder.path().join(file).metadata().unwrap().len();
    let (first, second) = (size("model-0.safetensors"), size("model-1.safetensors"));
    hub.inject("model-1.safetensors", Fault::StallAfter(second / 2));
    let launch = serve(REPO, "--shards 3 --stall-timeout 3").env("HF_ENDPOINT", hub.endpoint());
    let server = launch.env("HF_HUB_DOWNLOAD_TIMEOUT", "7").start();

    eventually("loading during the download", || {
        let is_loading = server.log().contains("loading the weights");
        let (report, weights) = (server.get("/livez").1, json!([first + second / 2, first + second]));
        let is_stalled = json!([report["weights"]["doneBytes"], report["weights"]["totalBytes"]]) == weights;
        (is_loading && is_stalled && report["phase"] == "downloading").then_some(())
    });
    eventually("the rest", || server.is_ready().then_some(()));
    assert!(server.get("/readyz").1.get("weights").is_none());
    Agreement::batched(&server, &cases("tiny")).assert_within(TOLERANCE, 50);
}

#[test]
fn bytes_that_fail_their_hash_are_never_served() {
    let (hub, _, folder) = publish(TinyModel::default());
    let size = folder.path().join(WEIGHTS).metadata().unwrap().len();
    let launch = || serve(REPO, "").env("HF_ENDPOINT", hub.endpoint()).env("HF_HUB_DOWNLOAD_TIMEOUT", "3");
    // The wrong byte is a weight's sign and exponent. The stall gives the ranks time to load it.
    let (middle, inject) = ((size / 2) | 1, |fault| hub.inject(WEIGHTS, fault));
    inject(Fault::CutAfter(middle));
    inject(Fault::CorruptAndStallAfter(size - middle - 1));
    let server = launch().ready();
    assert_mentions(&server.log(), &["loading the weights again"]);
    Agreement::batched(&server, &cases("tiny")).assert_within(TOLERANCE, 50);

    // Here it is in the header.
    inject(Fault::CorruptAndStallAfter(middle));
    Agreement::batched(&launch().ready(), &cases("tiny")).assert_within(TOLERANCE, 50);

    for _ in 0..2 {
        inject(Fault::CutAfter(middle - 1));
        inject(Fault::Corrupt);
    }
    assert_mentions(&launch().refusal(), &["model.safetensors of test/tiny is damaged", "arrived damaged twice"]);
}

#[test]
fn a_server_whose_download_is_taken_over_loads_again_and_serves() {
    let ((hub, _, folder), cache) = (publish(TinyModel::default()), TempDir::new().unwrap());
    hub.inject(WEIGHTS, Fault::StallAfter(folder.path().join(WEIGHTS).metadata().unwrap().len() / 2));
    let server = serve(REPO, "").env("HF_ENDPOINT", hub.endpoint()).env("HF_HOME", cache.path()).start();
    eventually("loading", || server.log().contains("loading the weights").then_some(()));
    // As another pod does if the lease has not been renewed: it renames the copy, and cuts it to what was synced.
    let blobs = fs::read_dir(cache.path().join("hub/models--test--tiny/blobs")).unwrap();
    let mut paths = blobs.map(|entry| entry.unwrap().path());
    let copy = paths.find(|path| path.extension().is_some_and(|extension| extension == "incomplete")).unwrap();
    let taken = copy.with_extension("").with_extension("incomplete");
    fs::File::options().write(true).open(&copy).unwrap().set_len(100).unwrap();
    fs::rename(copy, taken).unwrap();

    eventually("the rest", || server.is_ready().then_some(()));
    assert_mentions(&server.log(), &["another process has taken over", "loading the weights again"]);
    Agreement::batched(&server, &cases("tiny")).assert_within(TOLERANCE, 50);
}

#[test]
fn a_shard_that_is_missing_is_named_while_another_stalls() {
    let (hub, folder) = (StandIn::start().unwrap(), TinyModel { files: 2, ..TinyModel::default() }.in_folder());
    fs::remove_file(folder.path().join("model-1.safetensors")).unwrap();
    hub.publish(REPO, folder.path()).unwrap();
    hub.inject("model-0.safetensors", Fault::StallAfter(10));
    assert_mentions(&serve(REPO, "").env("HF_ENDPOINT", hub.endpoint()).refusal(), &["has no model-1.safetensors"]);
}

#[test]
fn a_gated_repo_needs_its_token() {
    let (hub, _, _folder) = publish(TinyModel::default());
    hub.gate(REPO, "hf_secret");
    let launch = || serve(REPO, "").env("HF_ENDPOINT", hub.endpoint());
    assert_mentions(&launch().refusal(), &[REPO, "gated", "token"]);
    assert!(!launch().env("HF_TOKEN", "hf_secret").ready().log().contains("hf_secret"));
}

#[test]
fn an_unsupported_model_is_refused_by_name_before_its_weights_are_downloaded() {
    let falcon = family("gemma3").with("architectures", json!(["FalconForCausalLM"]));
    let biased = family("qwen3-moe").with("attention_bias", true);
    for (model, name) in [(falcon, "FalconForCausalLM"), (biased, "attention_bias")] {
        let (hub, _, _folder) = publish(model);
        assert_mentions(&serve(REPO, "").env("HF_ENDPOINT", hub.endpoint()).refusal(), &[name, "not supported"]);
        let requests = format!("{:?}", hub.requests());
        assert!(requests.contains("config.json") && !requests.contains("safetensors"), "{requests}");
    }
}

#[test]
fn the_port_opens_before_the_hub_answers_and_sigterm_is_obeyed_meanwhile() {
    let silent_hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut server = serve(REPO, "").env("HF_ENDPOINT", format!("http://{}", silent_hub.local_addr().unwrap())).start();
    assert_eq!((server.get("/livez").0, server.get("/readyz")), (200, (503, json!({"phase": "planning"}))));
    assert_eq!(server.post("/v1/completions", json!({"prompt": "a"})).0, 503);
    server.terminate();
    assert_eq!(server.wait(), 0);
}
