//! A download cache that a release filled still serves, with the hub down.

use std::fs;
use std::path::Path;

use serde_json::json;
use shardwright_hub_standin::StandIn;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{Server, serve};
use tempfile::TempDir;

use crate::fixtures::{RELEASES, TINY_REPO, WEIGHTS, path, recording, restore_cache, snapshot_in};

fn serve_from(cache: &Path, hub: &StandIn, revision: &str) -> Server {
    let launch = serve(TINY_REPO, &format!("--device cpu --revision {revision}"));
    launch.env("HF_HUB_CACHE", cache).env("HF_ENDPOINT", hub.endpoint()).ready()
}

fn record(release: &str, hub: &StandIn) {
    let (cache, model) = (path(&format!("{release}/cache")), TinyModel::default().in_folder());
    hub.publish(TINY_REPO, model.path()).unwrap();
    serve_from(&cache, hub, "main");
    fs::remove_file(snapshot_in(&cache).join(WEIGHTS).canonicalize().unwrap()).unwrap();
}

#[test]
fn a_released_cache_serves_with_the_hub_down() {
    let hub = StandIn::start().unwrap();
    if let Some(release) = recording() {
        return record(&release, &hub);
    }
    hub.set_outage(TINY_REPO, Some(503));
    for release in RELEASES {
        let cache = TempDir::new().unwrap();
        restore_cache(release, cache.path());
        let commit = snapshot_in(cache.path()).file_name().unwrap().to_str().unwrap().to_owned();

        // A pod names the commit, and needs no hub at all. A branch is looked up first.
        for (revision, asks_hub) in [(commit.as_str(), false), ("main", true)] {
            let requests = hub.requests().len();
            let server = serve_from(cache.path(), &hub, revision);
            let chat = json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2, "ignore_eos": true});
            assert_eq!(server.reply("/v1/chat/completions", chat)["usage"]["completion_tokens"], 2);
            assert_eq!(hub.requests().len() > requests, asks_hub, "{release}, {revision}: {:?}", hub.requests());
        }
    }
}
