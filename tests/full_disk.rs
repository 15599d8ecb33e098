//! Downloads to a disk that is too small, or read-only. Mounting one needs root, or user namespaces, which many hosts turn off.

use std::fs;
use std::path::Path;
use std::process::Command;

use shardwright_hub_standin::StandIn;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::{assert_mentions, binary};
use tempfile::TempDir;

const REPO: &str = "acme/tiny";

/// Runs `script` with a tmpfs of `size` as the cache. `$0` is `program`, and `$1` the repository.
fn with_small_cache(hub: &StandIn, home: &Path, size: &str, script: &str, program: &str) -> (Option<i32>, String) {
    let mount = format!(r#"mkdir "$HF_HOME/hub" && mount -t tmpfs -o size={size} tmpfs "$HF_HOME/hub""#);
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", &format!("{mount} && {script}")]);
    command.arg(binary(program)).arg(REPO).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    let output = command.env("HF_ENDPOINT", hub.endpoint()).env("HF_HOME", home).output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
fn the_server_names_a_full_disk() {
    let (hub, model, home) = (StandIn::start().unwrap(), TinyModel::default().in_folder(), TempDir::new().unwrap());
    hub.publish(REPO, model.path()).unwrap();
    let script = r#"exec "$0" serve "$1" --port 0 --device cpu"#;
    let (code, log) = with_small_cache(&hub, home.path(), "200k", script, "shardwright");
    assert_eq!(code, Some(1), "{log}");
    assert_mentions(&log, &["error: ", "full", home.path().join("hub").to_str().unwrap()]);
}

#[test]
fn a_full_disk_is_named_and_the_download_resumes_once_there_is_room() {
    const BYTES: u64 = 1_000_000;
    let (hub, model, home) = (StandIn::start().unwrap(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let weights: Vec<u8> = (0..BYTES as u32 / 4).flat_map(u32::to_le_bytes).collect();
    fs::write(model.path().join("config.json"), "{}").unwrap();
    fs::write(model.path().join("model.safetensors"), &weights).unwrap();
    hub.publish(REPO, model.path()).unwrap();

    let script =
        r#"! "$0" "$1" && mount -o remount,size=4m "$HF_HOME/hub" && cp "$("$0" "$1")/model.safetensors" "$HF_HOME""#;
    let (code, log) = with_small_cache(&hub, home.path(), "512k", script, "fetch-model");
    assert_eq!(code, Some(0), "{log}");
    assert!(fs::read(home.path().join("model.safetensors")).unwrap() == weights);

    let downloads = hub.requests().into_iter().filter(|request| request.to_storage && request.method == "GET");
    let offsets: Vec<u64> = downloads.map(|request| request.offset.unwrap_or(0)).collect();
    let [0, kept @ 1..BYTES] = offsets[..] else { panic!("no resumed download in {offsets:?}") };
    let (blobs, needed) = (home.path().join("hub/models--acme--tiny/blobs"), BYTES - kept);
    assert_mentions(&log, &[&format!("{} is full, and this file needs {needed} more bytes", blobs.display())]);
}

#[test]
fn a_damaged_file_is_replaced_without_room_for_two_or_named_on_a_read_only_disk() {
    let (hub, model, home) = (StandIn::start().unwrap(), TempDir::new().unwrap(), TempDir::new().unwrap());
    fs::write(model.path().join("config.json"), "{}").unwrap();
    fs::write(model.path().join("model.safetensors"), vec![7; 11 << 20]).unwrap();
    hub.publish(REPO, model.path()).unwrap();

    let script = r#"folder=$("$0" "$1") && damage() { printf x 1<>"$folder/model.safetensors"; } &&
        damage && "$0" "$1" && cp "$folder/model.safetensors" "$HF_HOME" &&
        damage && mount -o remount,ro "$HF_HOME/hub" && ! "$0" "$1""#;
    let (code, log) = with_small_cache(&hub, home.path(), "12m", script, "fetch-model");
    assert_eq!(code, Some(0), "{log}");
    assert!(fs::read(home.path().join("model.safetensors")).unwrap() == vec![7; 11 << 20]);
    assert_mentions(&log, &["model.safetensors of acme/tiny is damaged", "Read-only file system", "HF_HOME"]);
}
