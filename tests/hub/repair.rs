//! A cached file that is damaged later is downloaded again, or named.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::Path;
use std::sync::Mutex;

use shardwright_hub::{Error, Progress};

use crate::fixture::*;

const LARGE: &str = "large.safetensors";

/// Each gets the file's path in the snapshot.
const DAMAGES: [fn(&Path); 5] = [
    flip_a_byte,
    |path| open(path).set_len(10).unwrap(),
    |path| open(path).set_len(0).unwrap(),
    |path| open(path).set_len(path.metadata().unwrap().len() + 1).unwrap(),
    |path| fs::remove_file(path.canonicalize().unwrap()).unwrap(),
];

fn open(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

fn flip_a_byte(path: &Path) {
    let (file, mut byte) = (open(path), [0]);
    file.read_exact_at(&mut byte, 5).unwrap();
    file.write_all_at(&[byte[0] ^ 1], 5).unwrap();
}

/// Large enough that it is not hashed each time.
fn large() -> Vec<u8> {
    vec![7; 11 << 20]
}

/// A fixture whose cache holds `files`.
async fn with_cached(files: &[(&str, &[u8])]) -> Fixture {
    let mut f = Fixture::new();
    f.commit = f.publish(REPO, &[&[(CONFIG, CONFIG_JSON.as_bytes())], files].concat());
    for file in files.iter().map(|(file, _)| *file).chain([CONFIG]) {
        f.read(file).await.unwrap();
    }
    f
}

async fn progress_of(f: &Fixture, file: &str) -> Vec<Progress> {
    let reports = Mutex::new(Vec::new());
    f.snapshot().await.fetch(file, &|progress| reports.lock().unwrap().push(progress)).await.unwrap();
    reports.into_inner().unwrap()
}

#[tokio::test]
async fn a_damaged_file_is_downloaded_again() {
    for (file, bytes) in [(CONFIG, CONFIG_JSON.into()), (WEIGHTS, weights()), (LARGE, large())] {
        let f = with_cached(&[(file, &bytes)]).await;
        for (index, damage) in DAMAGES.iter().enumerate() {
            damage(&f.entry(file));
            assert!(f.read(file).await.unwrap() == bytes, "{file}, damage {index}");
        }
    }
}

#[tokio::test]
async fn with_the_hub_down_a_damaged_file_is_named() {
    for (file, bytes) in [(CONFIG, CONFIG_JSON.into()), (LARGE, large())] {
        for damage in DAMAGES {
            let mut f = with_cached(&[(file, &bytes)]).await;
            f.server.stop();
            damage(&f.entry(file));
            assert!(f.snapshot().await.has(file).await.unwrap());
            let error = f.read(file).await.map(drop).unwrap_err();
            assert!(matches!(error, Error::Corrupt { .. }), "{error:?}");
            assert_says(&error, &format!("{file} of {REPO} is damaged: it"));
            assert_says(&error, &format!("{} cannot be downloaded again: cannot reach", f.entry(file).display()));
        }
    }
}

#[tokio::test]
async fn a_damaged_file_is_never_taken_for_an_absent_one() {
    let f = with_cached(&[(WEIGHTS, &weights())]).await;
    let snapshot = f.snapshot().await;
    flip_a_byte(&f.entry(WEIGHTS));
    f.server.set_outage(REPO, Some(404));
    assert_says(snapshot.fetch(WEIGHTS, &|_| ()).await.unwrap_err(), "the hub has no such file");
    f.server.set_outage(REPO, None);
    f.assert_weights_arrive().await;
}

#[tokio::test]
async fn a_new_commit_does_not_take_over_a_damaged_blob() {
    let f = with_cached(&[(WEIGHTS, &weights())]).await;
    flip_a_byte(&f.entry(WEIGHTS));
    f.publish(REPO, &[(CONFIG, b"{}"), (WEIGHTS, &weights())]);
    f.assert_weights_arrive().await;
}

#[tokio::test]
async fn two_that_find_the_same_damage_download_once() {
    let f = with_cached(&[(WEIGHTS, &weights())]).await;
    flip_a_byte(&f.entry(WEIGHTS));
    tokio::join!(f.assert_weights_arrive(), f.assert_weights_arrive());
    assert_eq!(f.offsets(), [0, 0]);
}

#[tokio::test]
async fn a_large_file_is_hashed_with_progress_once_and_again_when_it_changes() {
    let f = with_cached(&[(LARGE, &large())]).await;
    let downloads = f.offsets();
    assert_eq!(progress_of(&f, LARGE).await, []);

    // As in a cache that an older version or Python filled.
    fs::remove_dir_all(f.cached(".verified")).unwrap();
    let (reports, size) = (progress_of(&f, LARGE).await, large().len() as u64);
    assert!(reports.len() > 1 && reports.last() == Some(&Progress { done: size, total: Some(size) }), "{reports:?}");
    assert_eq!(progress_of(&f, LARGE).await, []);
    assert_eq!(f.offsets(), downloads);

    let metadata = || f.entry(LARGE).metadata().unwrap();
    let before = metadata();
    flip_a_byte(&f.entry(LARGE));
    // Setting mtime back, as `cp -p` does, shows only in ctime, which moves in ticks.
    loop {
        open(&f.entry(LARGE)).set_modified(before.modified().unwrap()).unwrap();
        if (metadata().ctime(), metadata().ctime_nsec()) != (before.ctime(), before.ctime_nsec()) {
            break;
        }
    }
    assert!(f.read(LARGE).await.unwrap() == large());
}

#[tokio::test]
async fn a_cache_that_cannot_be_written_serves_whole_files_and_names_damaged_ones() {
    let f = with_cached(&[(LARGE, &large())]).await;
    // A file in place of a folder stops even root.
    for folder in [f.cached(".verified"), f.cache_folder().join(".locks")] {
        fs::remove_dir_all(&folder).unwrap();
        write(&folder, b"");
    }
    assert!(f.read(LARGE).await.unwrap() == large());
    flip_a_byte(&f.entry(LARGE));
    let error = f.read(LARGE).await.map(drop).unwrap_err();
    assert_says(&error, &format!("{LARGE} of {REPO} is damaged: its SHA-256 is"));
    assert_says(&error, "choose another folder with HF_HOME");
}

#[tokio::test]
async fn a_copy_in_place_of_a_link_is_checked_if_the_hub_answers() {
    let mut f = with_cached(&[(WEIGHTS, &weights())]).await;
    let replace_link = |f: &Fixture| {
        fs::remove_file(f.entry(WEIGHTS)).unwrap();
        write(&f.entry(WEIGHTS), &weights());
    };
    replace_link(&f);
    f.assert_weights_arrive().await;
    assert!(!f.entry(WEIGHTS).is_symlink());
    flip_a_byte(&f.entry(WEIGHTS));
    f.assert_weights_arrive().await;
    assert_eq!(f.offsets(), [0]);

    replace_link(&f);
    f.server.stop();
    f.assert_weights_arrive().await;
}

#[tokio::test]
async fn blobs_that_others_have_named_or_shared_need_no_request() {
    let f = with_cached(&[(WEIGHTS, &weights())]).await;
    // huggingface_hub shares a blob between repositories under its Xet hash.
    let (blob, shared) =
        (f.entry(WEIGHTS).canonicalize().unwrap(), f.cache_folder().join("blobs").join("a".repeat(64)));
    write(&shared, &weights());
    fs::remove_file(&blob).unwrap();
    symlink(&shared, &blob).unwrap();
    // It names a blob by a mirror's ETag, whatever that is.
    fs::rename(f.entry(CONFIG).canonicalize().unwrap(), f.cached("blobs/5f3c-17")).unwrap();
    fs::remove_file(f.entry(CONFIG)).unwrap();
    symlink("../../blobs/5f3c-17", f.entry(CONFIG)).unwrap();

    let requests = f.server.requests();
    let snapshot = f.hub.snapshot(&f.cache(), REPO, &f.commit).await.unwrap();
    for file in [CONFIG, WEIGHTS] {
        assert_eq!(snapshot.fetch(file, &|_| ()).await.unwrap(), Some(f.entry(file)));
    }
    assert_eq!(f.server.requests(), requests);
}

#[tokio::test]
async fn a_damaged_branch_is_looked_up_again_or_named() {
    for contents in ["", &"0".repeat(40)] {
        let mut f = with_cached(&[]).await;
        write(&f.cached("refs/main"), contents.as_bytes());
        assert_eq!(f.snapshot().await.commit(), f.commit);

        write(&f.cached("refs/main"), contents.as_bytes());
        f.server.stop();
        assert_says(f.hub.snapshot(&f.cache(), REPO, "main").await.unwrap_err(), "refs/main names no cached commit");
    }
}
