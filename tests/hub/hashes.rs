//! Small files are checked as they arrive, against whatever kind of ETag the hub or a mirror gives.

use std::fs;

use sha1::Sha1;
use sha2::{Digest, Sha256};
use shardwright_hub::Error;
use shardwright_hub_standin::Fault;

use crate::fixture::*;

/// What `git hash-object` prints for [`CONFIG_JSON`].
const GIT_HASH: &str = "230d5f4da0da586aad26ead694ea67cd15bd6df1";

#[derive(Clone, Copy, Debug)]
enum Way {
    IntoMemory,
    IntoCache,
}

const WAYS: [Way; 2] = [Way::IntoMemory, Way::IntoCache];

/// Gets config.json with this ETag in place of the hub's, while its first `damaged` downloads are damaged.
async fn get(f: &Fixture, way: Way, etag: Option<&str>, damaged: usize) -> Result<Vec<u8>, Error> {
    if let Some(etag) = etag {
        (0..5).for_each(|_| f.server.inject(CONFIG, Fault::Header("x-linked-etag", etag.into())));
    }
    (0..damaged).for_each(|_| f.server.inject(CONFIG, Fault::Corrupt));
    match way {
        Way::IntoMemory => Ok(f.hub.config(REPO, "main").await?.json.into()),
        Way::IntoCache => f.read(CONFIG).await,
    }
}

#[tokio::test]
async fn a_small_file_that_arrives_damaged_is_downloaded_again() {
    for (way, is_mirror) in WAYS.into_iter().flat_map(|way| [(way, false), (way, true)]) {
        let f = Fixture::new();
        if is_mirror {
            f.server.act_as_simple_mirror();
        }
        // From a simple mirror, the first download into memory serves only to find that it names no commit.
        let damaged = if is_mirror && matches!(way, Way::IntoMemory) { 2 } else { 1 };
        assert_eq!(get(&f, way, None, damaged).await.unwrap(), CONFIG_JSON.as_bytes(), "{way:?}");
    }
}

#[tokio::test]
async fn the_config_of_a_commit_is_checked_though_only_head_gives_its_hash() {
    let f = Fixture::new();
    f.server.act_as_simple_mirror();
    f.server.inject(CONFIG, Fault::Corrupt);
    assert_eq!(f.hub.config(REPO, &f.commit).await.unwrap().json, CONFIG_JSON);
}

#[tokio::test]
async fn a_small_file_that_arrives_damaged_twice_is_named_and_not_kept() {
    for way in WAYS {
        let f = Fixture::new();
        let error = get(&f, way, None, 2).await.unwrap_err();
        assert!(matches!(&error, Error::Corrupt { file, .. } if file == CONFIG), "{error:?}");
        assert_says(error, &format!("not {GIT_HASH}; check any mirror"));
        assert!(!f.cached(&format!("blobs/{GIT_HASH}")).exists());
        assert_eq!(get(&f, way, None, 0).await.unwrap(), CONFIG_JSON.as_bytes());
    }
}

#[tokio::test]
async fn a_resumed_small_file_is_checked_whole() {
    for (left, offsets) in [(&CONFIG_JSON[..5], vec![Some(5)]), ("wrong", vec![Some(5), None])] {
        let f = Fixture::new();
        write(&f.cached(&format!("blobs/{GIT_HASH}.incomplete")), left.as_bytes());
        assert_eq!(f.read(CONFIG).await.unwrap(), CONFIG_JSON.as_bytes());
        let downloads = f.server.requests().into_iter().filter(|get| get.method == "GET" && get.path.contains("/api/"));
        assert_eq!(downloads.map(|get| get.offset).collect::<Vec<_>>(), offsets);
    }
}

#[tokio::test]
async fn every_kind_of_hash_is_checked() {
    let in_sha256_repo = Sha256::digest(format!("blob {}\0{CONFIG_JSON}", CONFIG_JSON.len()));
    let etags = [
        format!("W/\"{GIT_HASH}\""),
        format!("\"{:x}\"", Sha1::digest(CONFIG_JSON)),
        format!("{:x}", Sha256::digest(CONFIG_JSON)),
        format!("\"{in_sha256_repo:x}\""),
    ];
    for (way, etag) in WAYS.into_iter().flat_map(|way| etags.iter().map(move |etag| (way, etag))) {
        let mut f = Fixture::new();
        assert_eq!(get(&f, way, Some(etag), 1).await.unwrap(), CONFIG_JSON.as_bytes(), "{way:?}, {etag}");
        if let Way::IntoCache = way {
            f.server.stop();
            assert_eq!(f.read(CONFIG).await.unwrap(), CONFIG_JSON.as_bytes(), "{etag}");
        }
    }
}

#[tokio::test]
async fn an_etag_that_is_no_hash_works_and_later_damage_is_still_found() {
    let (md5_like, weak_like_a_hash) = (format!("\"{}\"", "a".repeat(32)), format!("W/\"{}\"", "a".repeat(40)));
    for etag in ["", "\"5f3c-17\"", "W/\"17-abc\"", &md5_like, &weak_like_a_hash] {
        for way in WAYS {
            let f = Fixture::new();
            assert_eq!(get(&f, way, Some(etag), 0).await.unwrap(), CONFIG_JSON.as_bytes(), "{way:?}, {etag}");
            if let Way::IntoCache = way {
                fs::write(f.entry(CONFIG), CONFIG_JSON.to_uppercase()).unwrap();
                assert_eq!(f.read(CONFIG).await.unwrap(), CONFIG_JSON.as_bytes(), "{etag}");
            }
        }
    }
}

#[tokio::test]
async fn a_weak_sha256_is_not_excused_by_two_equal_downloads() {
    for way in WAYS {
        let etag = format!("W/\"{:x}\"", Sha256::digest(CONFIG_JSON));
        assert_says(get(&Fixture::new(), way, Some(&etag), 2).await.unwrap_err(), "its SHA-256 is");
    }
}
