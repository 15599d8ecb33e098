//! LoRA adapters in S3 and in a registry.

use serde_json::json;
use shardwright_tests::checks::lora::{Folders, assert_matches};
use shardwright_tests::stores::{PASSWORD, Registry, S3, USER};
use tempfile::TempDir;

use crate::{HOST, serve};

#[test]
fn each_adapter_is_read_with_its_own_credentials_or_else_the_process_s() {
    let (folders, s3, registry) = (Folders::new(&["q", "k", "v"]), S3::start(HOST, None), Registry::start(HOST, None));
    let [q, k] = ["q", "k"].map(|name| s3.upload(&folders.path(name), name));
    let v = format!("oci://{}", registry.push_files(&folders.path("v"), "v:1"));
    let login = json!({"DOCKER_AUTH_CONFIG": Registry::login(&registry.address, PASSWORD)});
    let list = json!({"adapters": [
        {"name": "k", "model": k},
        {"name": "v", "model": v, "variables": login},
        {"name": "denied", "model": k, "variables": {"AWS_SECRET_ACCESS_KEY": "hunter2"}},
    ]});
    std::fs::write(folders.path("list"), list.to_string()).unwrap();

    let flags = format!("--dtype float16 --served-model-name=base --lora-modules q={q} --lora-modules-file");
    let (flags, cache) = (format!("{flags} {}", folders.path("list").display()), TempDir::new().unwrap());
    let own = [("AWS_ENDPOINT_URL", &*s3.endpoint), ("AWS_ACCESS_KEY_ID", USER), ("AWS_SECRET_ACCESS_KEY", PASSWORD)];
    let own = own.map(|(name, value)| (name, value.to_owned())).into();
    let server = serve(folders.base().to_str().unwrap(), cache.path(), &flags, &own).ready();
    let reports = server.get("/adapters").1;
    assert_eq!([0, 1, 2, 3].map(|at| &reports[at]["state"]), ["Ready", "Ready", "Ready", "Unavailable"], "{reports}");
    assert!(reports[2]["commit"].as_str().unwrap().starts_with("sha256:") && !server.log().contains("hunter2"));
    assert_matches("S3 and OCI", &server, &["q", "k", "v"]);
}
