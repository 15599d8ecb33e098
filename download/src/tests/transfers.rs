//! One process, and a server that may misbehave.

use std::fs;
use std::sync::Arc;

use tokio::sync::watch;

use super::server::{Fault, MANY_CONNECTIONS, MIB, Server, cache, names_beside};
use crate::error::Error;
use crate::growing::GrowingFile;
use crate::observer::Observer;

#[derive(Default)]
struct Watcher {
    file: watch::Sender<Option<Arc<GrowingFile>>>,
    done: watch::Sender<u64>,
}

impl Watcher {
    async fn file(&self) -> Arc<GrowingFile> {
        self.file.subscribe().wait_for(Option::is_some).await.unwrap().clone().unwrap()
    }
}

impl Observer for Watcher {
    fn progress(&self, done: u64, _: Option<u64>) {
        self.done.send_replace(done);
    }

    fn started(&self, file: Arc<GrowingFile>) {
        self.file.send_replace(Some(file));
    }
}

#[tokio::test]
async fn every_size_arrives_from_every_kind_of_server_despite_cuts() {
    for size in [0, 1, MIB - 1, MIB, MIB + 1, 5 * MIB + 7] {
        for (ignores_ranges, knows_size) in [(false, true), (true, true), (false, false), (true, false)] {
            let server = Server::new(size).with_faults([MIB / 2, 3 * MIB / 2, 0].map(Fault::CutAfter));
            let (server, (_cache, path)) =
                (Server { ignores_ranges, size: knows_size.then_some(size), ..server }, cache());
            if size < MIB && !knows_size {
                server.faults.lock().unwrap().truncate(2);
            }
            server.assert_arrives(&path).await;
            assert_eq!(names_beside(&path), ["file", "file.lock", "file.verified"]);
        }
    }
}

#[tokio::test]
async fn files_share_sixteen_connections() {
    let (_turn, servers) = (MANY_CONNECTIONS.lock().await, [Server::new(20 * MIB), Server::new(20 * MIB)]);
    let caches = [cache(), cache()];
    servers.iter().for_each(|server| _ = server.held.send_replace(0..u64::MAX));
    let release = async {
        let open = || servers.each_ref().map(|server| server.starts().len());
        while open().iter().sum::<usize>() < 16 {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        assert_eq!(open().iter().sum::<usize>(), 16);
        servers.iter().for_each(|server| _ = server.held.send_replace(0..0));
    };
    tokio::join!(servers[0].assert_arrives(&caches[0].1), servers[1].assert_arrives(&caches[1].1), release);
    assert_eq!(servers.map(|server| server.starts().len()), [20, 20]);
}

#[tokio::test]
async fn a_reader_waits_for_its_bytes_and_they_are_requested_first() {
    let (_turn, server, watcher) = (MANY_CONNECTIONS.lock().await, Server::new(40 * MIB), Watcher::default());
    let (_cache, path) = cache();
    server.held.send_replace(0..39 * MIB);
    let read = async {
        server.await_requests(16).await;
        let (file, reader, mut bytes) = (watcher.file().await, watcher.file().await, [0; 10]);
        let read = tokio::task::spawn_blocking(move || reader.read_exact_at(&mut bytes, 39 * MIB).map(|()| bytes));
        while !file.is_awaited() {
            tokio::task::yield_now().await;
        }
        // This frees one connection.
        server.held.send_replace(MIB..39 * MIB);
        assert_eq!(read.await.unwrap().unwrap(), server.bytes[39 * MIB as usize..][..10]);
        assert_eq!(server.starts()[16], 39 * MIB);
        server.held.send_replace(0..0);
    };
    tokio::join!(server.download_observed(&path, &watcher), read).0.unwrap();
}

#[tokio::test]
async fn a_cancelled_download_fails_its_readers_and_is_resumed_from_its_first_gap() {
    let _turn = MANY_CONNECTIONS.lock().await;
    let (server, watcher, (_cache, path)) = (Server::new(4 * MIB), Watcher::default(), cache());
    server.held.send_replace(2 * MIB + 1..3 * MIB);
    let mut done = watcher.done.subscribe();
    tokio::select! {
        outcome = server.download_observed(&path, &watcher) => panic!("it ended: {outcome:?}"),
        _ = done.wait_for(|done| *done == 3 * MIB + 100_000) => {}
    }
    assert!(watcher.file().await.read_exact_at(&mut [0], 3 * MIB - 1).is_err());
    assert_eq!(names_beside(&path), ["file.incomplete", "file.lock"]);

    server.held.send_replace(0..0);
    server.assert_arrives(&path).await;
    assert_eq!(server.starts()[4..], [2 * MIB + 100_000, 3 * MIB]);
}

#[tokio::test]
async fn a_damaged_download_is_repeated_once_and_never_kept() {
    let (server, (_cache, path)) =
        (Server::new(1000).with_faults([Fault::Corrupt, Fault::Corrupt, Fault::Corrupt]), cache());
    let error = server.download(&path).await.unwrap_err().to_string();
    assert!(error.contains("the file arrived damaged twice") && error.contains("its SHA-256 is"), "{error}");
    assert_eq!(names_beside(&path), ["file.lock"]);
    server.assert_arrives(&path).await;
}

#[tokio::test]
async fn a_wrong_length_is_refused_even_without_a_hash() {
    for (size, ignores_ranges, cause) in [(2000, false, "only 1000 of 2000 bytes"), (500, true, "longer than the 500")]
    {
        let (server, (_cache, path)) =
            (Server { size: Some(size), sha256: None, ignores_ranges, ..Server::new(1000) }, cache());
        let error = server.download(&path).await.unwrap_err().to_string();
        assert!(error.contains(cause) && !path.exists(), "{error}");
    }
}

#[tokio::test]
async fn a_permanent_error_is_not_retried() {
    let (server, (_cache, path)) = (Server::new(5 * MIB).with_faults([Fault::Permanent]), cache());
    assert!(
        matches!(server.download(&path).await, Err(Error::Remote(cause)) if cause.to_string() == "it was replaced")
    );
    assert_eq!(server.starts(), [0]);
}

#[tokio::test]
async fn a_cached_file_needs_no_request_unless_it_is_damaged() {
    let (server, (_cache, path)) = (Server::new(1000), cache());
    server.assert_arrives(&path).await;
    server.assert_arrives(&path).await;
    fs::remove_file(path.with_extension("verified")).unwrap();
    server.assert_arrives(&path).await;
    assert_eq!(server.starts(), [0]);
    for damaged in [&[7; 1000][..], &server.bytes[..999]] {
        fs::write(&path, damaged).unwrap();
        server.assert_arrives(&path).await;
    }
}
