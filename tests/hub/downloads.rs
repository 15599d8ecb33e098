//! A file arrives whole or not at all, whatever happens on the way.

use std::fs;
use std::sync::Mutex;
use std::time::Duration;

use sha2::{Digest, Sha256};
use shardwright_hub::{Error, Progress, RetryPolicy};
use shardwright_hub_standin::Fault;
use tokio::sync::Notify;

use crate::fixture::*;

fn leave_partial(f: &Fixture, bytes: &[u8]) {
    write(&f.cached(&format!("blobs/{:x}.incomplete", Sha256::digest(weights()))), bytes);
}

#[tokio::test]
async fn progress_rises_from_what_was_there_to_the_total() {
    let f = Fixture::new();
    leave_partial(&f, &weights()[..1000]);
    let reports = Mutex::new(Vec::new());
    f.snapshot().await.fetch(WEIGHTS, &|progress| reports.lock().unwrap().push(progress)).await.unwrap();

    let reports = reports.into_inner().unwrap();
    let at = |done| Progress { done, total: Some(WEIGHT_BYTES) };
    assert_eq!((reports[0], reports[reports.len() - 1]), (at(1000), at(WEIGHT_BYTES)));
    assert!(reports.len() > 2 && reports.is_sorted_by_key(|progress| progress.done));
    assert_eq!(f.offsets(), [1000]);
    f.assert_weights_arrive().await;
}

#[tokio::test]
async fn cuts_are_resumed_for_as_long_as_the_download_gets_further() {
    let f = Fixture::new();
    (0..6).for_each(|_| f.server.inject(WEIGHTS, Fault::CutAfter(1000)));
    f.assert_weights_arrive().await;
    assert_eq!(f.offsets(), [0, 1000, 2000, 3000, 4000, 5000, 6000]);
}

#[tokio::test]
async fn a_download_that_gets_nowhere_gives_up_and_keeps_its_bytes() {
    let f = Fixture::new();
    f.server.inject(WEIGHTS, Fault::CutAfter(1000));
    (1..ATTEMPTS).for_each(|_| f.server.inject(WEIGHTS, Fault::CutAfter(0)));
    assert!(matches!(f.read(WEIGHTS).await, Err(Error::Unreachable { .. })));
    assert!(!f.snapshot().await.folder().join(WEIGHTS).exists());

    f.assert_weights_arrive().await;
    assert_eq!(f.offsets(), [0, 1000, 1000, 1000, 1000]);
}

#[tokio::test]
async fn a_stalled_download_is_resumed() {
    let mut f = Fixture::new();
    f.hub = f.hub.with_retry_policy(RetryPolicy { stall: Duration::from_secs(1), ..retry_policy() });
    f.server.inject(WEIGHTS, Fault::StallAfter(1000));
    f.assert_weights_arrive().await;
    assert!(f.offsets().contains(&1000));
}

#[tokio::test]
async fn passing_errors_of_the_hub_and_of_storage_are_retried() {
    let f = Fixture::new();
    for fault in [Fault::Status(429), Fault::Status(500), Fault::StorageStatus(403), Fault::StorageStatus(404)] {
        f.server.inject(WEIGHTS, fault);
    }
    f.assert_weights_arrive().await;
    assert_eq!(f.offsets(), [0, 0, 0]);
}

#[tokio::test]
async fn a_range_other_than_the_one_asked_for_is_never_appended() {
    for (fault, offsets) in [(Fault::IgnoreRange, vec![1000]), (Fault::RangeFrom(500), vec![1000, 0])] {
        let f = Fixture::new();
        leave_partial(&f, &weights()[..1000]);
        f.server.inject(WEIGHTS, fault);
        f.assert_weights_arrive().await;
        assert_eq!(f.offsets(), offsets);
    }
}

#[tokio::test]
async fn what_an_earlier_run_left_is_verified() {
    let too_long = [weights(), vec![0]].concat();
    for (left, offsets) in [(weights(), vec![]), (vec![7; 1000], vec![1000, 0]), (too_long, vec![0])] {
        let f = Fixture::new();
        leave_partial(&f, &left);
        f.assert_weights_arrive().await;
        assert_eq!(f.offsets(), offsets);
    }
}

#[tokio::test]
async fn damaged_bytes_never_reach_the_snapshot() {
    for (fault, times, cause) in
        [(Fault::Corrupt, 2, "its SHA-256 is"), (Fault::Header("x-linked-size", "10".into()), 1, "longer than")]
    {
        let f = Fixture::new();
        (0..times).for_each(|_| f.server.inject(WEIGHTS, fault.clone()));
        assert_says(f.read(WEIGHTS).await.unwrap_err(), cause);
        assert!(!f.snapshot().await.folder().join(WEIGHTS).exists());
        f.assert_weights_arrive().await;
    }
}

#[tokio::test]
async fn a_file_shorter_than_announced_is_refused() {
    let f = Fixture::new();
    let snapshot = f.snapshot().await;
    f.server.inject(CONFIG, Fault::Header("x-linked-size", "999".into()));
    assert_says(snapshot.fetch(CONFIG, &|_| ()).await.unwrap_err(), "of 999 bytes");
}

#[tokio::test]
async fn the_token_goes_to_the_hub_and_never_to_storage() {
    let mut f = Fixture::new();
    f.server.gate(REPO, "key");
    f.hub = f.hub.with_token(Some("key".into()));
    f.read(CONFIG).await.unwrap();
    f.assert_weights_arrive().await;
    assert_eq!(f.offsets(), [0]);
    for request in f.server.requests() {
        assert_eq!(request.token.is_none(), request.to_storage, "{request:?}");
    }
}

#[tokio::test]
async fn a_waiting_fetch_takes_over_from_one_that_is_cancelled() {
    let f = Fixture::new();
    f.server.inject(WEIGHTS, Fault::StallAfter(1000));
    let snapshot = f.snapshot().await;
    let (first_has_bytes, second_sees_them) = (Notify::new(), Notify::new());
    let notify = |event: &Notify, progress: Progress| {
        if progress.done == 1000 {
            event.notify_one();
        }
    };

    let first = async {
        let report = |progress| notify(&first_has_bytes, progress);
        tokio::select! {
            outcome = snapshot.fetch(WEIGHTS, &report) => panic!("the stalled fetch ended: {outcome:?}"),
            () = second_sees_them.notified() => assert_eq!(f.offsets(), [0]),
        }
    };
    let second = async {
        first_has_bytes.notified().await;
        snapshot.fetch(WEIGHTS, &|progress| notify(&second_sees_them, progress)).await
    };
    let ((), path) = tokio::join!(first, second);
    assert!(fs::read(path.unwrap().unwrap()).unwrap() == weights());
    assert_eq!(f.offsets(), [0, 1000]);
}

#[tokio::test]
async fn the_futures_can_be_spawned() {
    let f = Fixture::new();
    let (hub, cache) = (f.hub.clone(), f.cache());
    let task = tokio::spawn(async move {
        let snapshot = hub.snapshot(&cache, REPO, &hub.config(REPO, "main").await?.commit).await?;
        Ok::<_, Error>(snapshot.has(WEIGHTS).await? && snapshot.fetch(WEIGHTS, &|_| ()).await?.is_some())
    });
    assert!(task.await.unwrap().unwrap());
}
