//! Several processes and one cache, on a file system whose `flock` reaches no other machine.

use std::fs;

use tokio::sync::watch;

use super::server::{MIB, Server, cache, names_beside, policy};
use crate::lease::{self, Lease};
use crate::lock::Lock;
use crate::observer::Observer;
use crate::partial::PartialFile;

#[tokio::test]
async fn one_writes_and_the_other_shows_its_progress_for_longer_than_a_lease_lasts() {
    let (server, (_cache, path), seen) = (Server::new(2 * MIB), cache(), watch::Sender::new(0));
    server.held.send_replace(MIB..2 * MIB);
    let second = async {
        server.await_requests(2).await;
        // The second then locks another file, as if it were on another machine.
        fs::remove_file(path.with_extension("lock")).unwrap();
        server.download_observed(&path, &|done, _| _ = seen.send_replace(done)).await.unwrap();
    };
    let release = async {
        seen.subscribe().wait_for(|done| *done == MIB).await.unwrap();
        while Lease::read(&path).unwrap().renewals < 8 {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        server.held.send_replace(0..0);
    };
    tokio::join!(server.assert_arrives(&path), second, release);
    assert_eq!(server.starts(), [0, MIB]);
}

#[tokio::test]
async fn the_download_of_a_killed_process_is_resumed_from_what_it_had_synced() {
    let (server, (_cache, path)) = (Server { sha256: None, ..Server::new(5000) }, cache());
    fs::create_dir(path.parent().unwrap()).unwrap();
    Lease { token: 7, renewals: 3, done: 3000, synced: 1000 }.create(&path).unwrap();
    fs::write(lease::own_copy(&path, 7), [&server.bytes[..1000], &[0; 4000]].concat()).unwrap();
    server.assert_arrives(&path).await;
    assert_eq!(server.starts(), [1000]);
    assert_eq!(names_beside(&path), ["file", "file.lock"]);
}

#[tokio::test]
async fn a_live_holder_that_is_taken_over_says_so_and_gets_the_file_all_the_same() {
    struct Flag(watch::Sender<bool>);
    impl Observer for Flag {
        fn progress(&self, _: u64, _: Option<u64>) {}

        fn taken_over(&self) {
            self.0.send_replace(true);
        }
    }
    // With no hash, only the takeover itself can show that the copy has lost bytes.
    let (server, (_cache, path)) = (Server { sha256: None, ..Server::new(2 * MIB) }, cache());
    let flag = Flag(watch::Sender::new(false));
    server.held.send_replace(MIB..2 * MIB);
    let take_over = async {
        server.await_requests(2).await;
        // What another process does with a lease that has not been renewed.
        let lease = Lease::read(&path).unwrap();
        lease::hand_on(&path, lease.token, 0).unwrap();
        lease.remove(&path).unwrap();
        server.held.send_replace(0..0);
    };
    tokio::join!(server.download_observed(&path, &flag), take_over).0.unwrap();
    assert!(*flag.0.borrow() && fs::read(&path).unwrap() == server.bytes);
}

#[tokio::test]
async fn a_lease_that_was_never_written_expires_too() {
    let (server, (_cache, path)) = (Server::new(5000), cache());
    fs::create_dir(path.parent().unwrap()).unwrap();
    fs::write(lease::lease_path(&path), "").unwrap();
    server.assert_arrives(&path).await;
}

#[tokio::test]
async fn two_that_both_think_they_hold_the_lock_write_a_copy_each() {
    let (server, (_cache, path), ignore) = (Server::new(5000), cache(), |_, _| ());
    let first = Lock::beside(&path, None, &ignore).await.unwrap();
    ["lock", "lease"].into_iter().for_each(|extension| fs::remove_file(path.with_extension(extension)).unwrap());
    let second = Lock::beside(&path, None, &ignore).await.unwrap();

    let [kept, discarded] = [&first, &second].map(|lock| PartialFile::open(lock, server.size).unwrap());
    kept.complete(&server, policy(), true, &ignore).await.unwrap();
    discarded.discard().unwrap();
    kept.finish_as(&path).unwrap();
    assert!(fs::read(&path).unwrap() == server.bytes);
    drop(first);
    assert_eq!(Lease::read(&path).unwrap().token, second.holder().token);
}
