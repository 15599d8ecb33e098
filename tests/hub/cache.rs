//! What is kept on disk, and what it spares.

use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};
use shardwright_hub::{Cache, Error};
use shardwright_hub_standin::Fault;

use crate::fixture::*;

#[tokio::test]
async fn the_layout_is_that_of_huggingface_hub() {
    let f = Fixture::new();
    let commit = f.publish(REPO, &[(CONFIG, b""), ("sub folder/a#b.safetensors", &weights())]);
    assert_eq!(f.read(CONFIG).await.unwrap(), b"");
    assert!(f.read("sub folder/a#b.safetensors").await.unwrap() == weights());
    assert_eq!(f.snapshot().await.fetch("absent.json", &|_| ()).await.unwrap(), None);

    let target = |file| fs::read_link(f.cached(&format!("snapshots/{commit}/{file}"))).unwrap();
    // This is git's object id of an empty file.
    assert_eq!(target(CONFIG), Path::new("../../blobs/e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"));
    let blob = format!("../../../blobs/{:x}", Sha256::digest(weights()));
    assert_eq!(target("sub folder/a#b.safetensors"), Path::new(&blob));
    assert_eq!(fs::read_to_string(f.cached("refs/main")).unwrap(), commit);
    assert!(f.cached(&format!(".no_exist/{commit}/absent.json")).is_file());
}

#[tokio::test]
async fn a_cached_commit_needs_no_request() {
    let f = Fixture::new();
    let use_model = async || {
        let snapshot = f.hub.snapshot(&f.cache(), REPO, &f.commit).await.unwrap();
        for (file, exists) in [(CONFIG, true), (WEIGHTS, true), ("absent.json", false)] {
            assert_eq!(snapshot.has(file).await.unwrap(), exists);
            assert_eq!(snapshot.fetch(file, &|_| ()).await.unwrap(), exists.then(|| snapshot.folder().join(file)));
        }
        f.server.requests()
    };
    assert_eq!(use_model().await, use_model().await);
}

#[tokio::test]
async fn asking_for_a_file_does_not_download_it() {
    let f = Fixture::new();
    assert!(f.snapshot().await.has(WEIGHTS).await.unwrap());
    assert!(f.server.requests().iter().all(|request| request.method == "HEAD"));
}

#[tokio::test]
async fn a_cached_branch_serves_while_the_hub_is_down() {
    let mut f = Fixture::new();
    f.read(CONFIG).await.unwrap();
    f.assert_weights_arrive().await;
    f.server.stop();
    f.assert_weights_arrive().await;
    assert!(matches!(f.snapshot().await.has("unheard-of.json").await, Err(Error::Unreachable { .. })));
}

#[tokio::test]
async fn a_moved_branch_changes_new_snapshots_only_and_reuses_blobs() {
    let f = Fixture::new();
    let old = f.snapshot().await;
    f.assert_weights_arrive().await;
    let commit = f.publish(REPO, &[(CONFIG, b"{}"), (WEIGHTS, &weights())]);

    let old_config = old.fetch(CONFIG, &|_| ()).await.unwrap().unwrap();
    assert_eq!(fs::read_to_string(old_config).unwrap(), CONFIG_JSON);
    assert_eq!(f.snapshot().await.commit(), commit);
    assert_eq!(f.read(CONFIG).await.unwrap(), b"{}");
    f.assert_weights_arrive().await;
    assert_eq!(f.offsets(), [0]);
}

#[tokio::test]
async fn a_deleted_blob_is_downloaded_again() {
    let f = Fixture::new();
    f.assert_weights_arrive().await;
    fs::remove_dir_all(f.cached("blobs")).unwrap();
    f.assert_weights_arrive().await;
    assert_eq!(f.offsets(), [0, 0]);
}

#[tokio::test]
async fn names_that_would_leave_the_cache_are_refused_before_any_request() {
    let f = Fixture::new();
    let snapshot = f.snapshot().await;
    let requests = f.server.requests();
    for repo in ["", "..", "../x", "/x", "a/b/c", "a--b", "a/b?c", "a/é"] {
        assert!(matches!(f.hub.snapshot(&f.cache(), repo, "main").await, Err(Error::InvalidId { .. })), "{repo}");
    }
    for name in ["", ".", "..", "../x", "/x", "a/../../x", "a//b", "a\\b", "a\0", &"a".repeat(256)] {
        assert!(matches!(f.hub.snapshot(&f.cache(), REPO, name).await, Err(Error::InvalidId { .. })), "{name}");
        assert!(matches!(snapshot.fetch(name, &|_| ()).await, Err(Error::InvalidId { .. })), "{name}");
        assert!(matches!(snapshot.has(name).await, Err(Error::InvalidId { .. })), "{name}");
    }
    assert_eq!(f.server.requests(), requests);
}

#[tokio::test]
async fn a_commit_or_etag_that_is_a_path_is_not_used_as_one() {
    let f = Fixture::new();
    f.server.inject(CONFIG, Fault::Header("x-repo-commit", "../../../outside".into()));
    assert_says(f.hub.snapshot(&f.cache(), REPO, "main").await.unwrap_err(), "names no commit");

    f.server.inject(WEIGHTS, Fault::Header("x-linked-etag", "\"../../../outside\"".into()));
    f.assert_weights_arrive().await;
    let blob = f.snapshot().await.folder().join(WEIGHTS).canonicalize().unwrap();
    assert!(blob.starts_with(f.cached("blobs").canonicalize().unwrap()), "{blob:?}");
}

#[tokio::test]
async fn a_cache_that_cannot_be_written_is_named() {
    let f = Fixture::new();
    let file = f.scratch.path().join("not-a-folder");
    write(&file, b"");
    let error = f.hub.snapshot(&Cache::at(&file), REPO, "main").await.unwrap_err();
    assert_says(error, &format!("cannot use {}", file.display()));
}
