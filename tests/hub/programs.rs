//! What takes a process of its own: the environment, and a race between processes.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use sha2::{Digest, Sha256};
use shardwright_hub::Hub;
use shardwright_hub_standin::Fault;

use crate::fixture::*;

const FETCH_MODEL: &str = env!("CARGO_BIN_EXE_fetch-model");

fn command(f: &Fixture, program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.env("HF_ENDPOINT", f.server.endpoint()).env("HF_HOME", f.scratch.path());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn fetch_model(f: &Fixture) -> Command {
    let mut command = command(f, FETCH_MODEL);
    command.arg(REPO);
    command
}

#[track_caller]
fn printed_folder(output: std::io::Result<Output>) -> PathBuf {
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[test]
fn fetch_model_takes_what_serving_needs_and_no_more() {
    let f = Fixture::new();
    let index = br#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"}}"#;
    let needed: [(&str, &[u8]); 5] = [
        ("1.safetensors", b"1"),
        ("2.safetensors", b"2"),
        (CONFIG, b"{}"),
        ("model.safetensors.index.json", index),
        ("tokenizer.json", b"{}"),
    ];
    f.publish(REPO, &[&needed[..], &[("pytorch_model.bin", b"pickle")]].concat());
    let folder = printed_folder(fetch_model(&f).output());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), needed.len());
    for (file, bytes) in needed {
        assert_eq!(fs::read(folder.join(file)).unwrap(), bytes);
    }
}

#[test]
fn the_environment_chooses_the_cache() {
    let f = Fixture::new();
    let names = ["HF_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME"];
    for (first, below) in ["", "hub", "huggingface/hub", ".cache/huggingface/hub"].into_iter().enumerate() {
        let set = names[first..].iter().map(|name| (name, f.scratch.path().join(name)));
        let folder = printed_folder(fetch_model(&f).env_remove("HF_HOME").envs(set).output());
        let cache = f.scratch.path().join(names[first]).join(below);
        assert_eq!(folder, cache.join("models--acme--tiny/snapshots").join(&f.commit));
    }
}

#[test]
fn the_token_comes_from_the_variable_or_else_the_file() {
    let f = Fixture::new();
    f.server.gate(REPO, "key");
    write(&f.scratch.path().join("token"), b"key\n");
    let refused = fetch_model(&f).env("HF_TOKEN", "revoked").output().unwrap();
    assert_says(String::from_utf8_lossy(&refused.stderr), "expired or revoked");
    printed_folder(fetch_model(&f).output());
}

#[test]
fn plain_http_needs_no_certificates() {
    let f = Fixture::new();
    let nothing = f.scratch.path().join("nothing");
    printed_folder(fetch_model(&f).env("SSL_CERT_FILE", &nothing).env("SSL_CERT_DIR", &nothing).output());
}

#[test]
fn requests_go_through_the_proxy_of_the_environment() {
    // A proxy for plain HTTP gets ordinary requests, so a second stand-in can play one.
    let (f, proxy) = (Fixture::new(), Fixture::new());
    proxy.server.act_as_simple_mirror();
    printed_folder(fetch_model(&f).env("HTTP_PROXY", proxy.server.endpoint()).output());
    assert_eq!(f.server.requests(), []);
}

#[test]
fn falling_back_on_the_cache_is_logged() {
    let mut f = Fixture::new();
    let folder = printed_folder(fetch_model(&f).output());
    f.server.stop();
    let output = fetch_model(&f).output().unwrap();
    assert_says(String::from_utf8_lossy(&output.stderr), &format!("using the cached commit {}", f.commit));
    assert_eq!(printed_folder(Ok(output)), folder);
}

#[test]
fn processes_that_race_download_each_byte_once() {
    let f = Fixture::new();
    // The pause after the cut keeps the winner busy while the others arrive.
    f.server.inject(WEIGHTS, Fault::CutAfter(1000));
    let racers: Vec<_> = (0..4).map(|_| fetch_model(&f).spawn().unwrap()).collect();
    for racer in racers {
        assert!(fs::read(printed_folder(racer.wait_with_output()).join(WEIGHTS)).unwrap() == weights());
    }
    assert_eq!(f.offsets(), [0, 1000]);
}

#[test]
fn a_process_that_is_killed_leaves_its_bytes_to_the_next() {
    let f = Fixture::new();
    f.server.inject(WEIGHTS, Fault::StallAfter(1000));
    let mut killed = fetch_model(&f).spawn().unwrap();
    let lease = f.cached(&format!("blobs/{:x}.lease", Sha256::digest(weights())));
    // Its last number counts the bytes that are synced.
    while !fs::read_to_string(&lease).is_ok_and(|text| text.ends_with("01000\n")) {
        assert_eq!(killed.try_wait().unwrap(), None);
        std::thread::sleep(Duration::from_millis(20));
    }
    killed.kill().unwrap();
    killed.wait().unwrap();
    assert!(fs::read(printed_folder(fetch_model(&f).output()).join(WEIGHTS)).unwrap() == weights());
    assert_eq!(f.offsets(), [0, 1000]);
    assert_eq!(fs::read_dir(f.cached("blobs")).unwrap().count(), 2);
}

#[tokio::test]
async fn the_stand_in_runs_as_a_program() {
    let f = Fixture::new();
    let serving = |folder: &Path| {
        let mut command = command(&f, env!("CARGO_BIN_EXE_hub-standin"));
        command.args(["--listen", "127.0.0.1:0", &format!("{REPO}={}", folder.display())]);
        command
    };
    let refused = serving(&f.scratch.path().join("nothing")).output().unwrap();
    assert_says(String::from_utf8_lossy(&refused.stderr), "cannot read");

    let mut server = serving(&f.folder_of(&[(CONFIG, b"[]")])).spawn().unwrap();
    let endpoint = BufReader::new(server.stdout.take().unwrap()).lines().next();
    let config = async { Hub::new(&endpoint?.ok()?, None).ok()?.config(REPO, "main").await.ok() }.await;
    server.kill().unwrap();
    server.wait().unwrap();
    assert_eq!(config.unwrap().json, "[]");
}
