//! A large file comes in ranges, straight from the storage host.

use shardwright_hub_standin::Fault;

use crate::fixture::*;

const MIB: u64 = 1 << 20;

/// A fixture whose weights take six ranges.
fn with_large_weights() -> (Fixture, Vec<u8>) {
    let (f, bytes) = (Fixture::new(), weights().repeat(6));
    f.publish(REPO, &[(CONFIG, b"{}"), (WEIGHTS, &bytes)]);
    (f, bytes)
}

fn requests_to_the_hub(f: &Fixture) -> usize {
    f.server.requests().iter().filter(|request| !request.to_storage && request.path.ends_with(WEIGHTS)).count()
}

#[tokio::test]
async fn each_range_is_asked_for_once_and_the_hub_only_for_the_link() {
    let (f, bytes) = with_large_weights();
    assert!(f.read(WEIGHTS).await.unwrap() == bytes);
    let mut ranges = Vec::from_iter(f.server.requests().iter().filter_map(|each| Some((each.offset?, each.last))));
    ranges.sort();
    assert_eq!(ranges, Vec::from_iter((0..6).map(|part| (part * MIB, (part < 5).then_some((part + 1) * MIB - 1)))));
    assert_eq!(requests_to_the_hub(&f), 1);
}

#[tokio::test]
async fn an_expired_link_is_replaced_once() {
    let (f, bytes) = with_large_weights();
    f.server.inject(WEIGHTS, Fault::StorageStatus(403));
    assert!(f.read(WEIGHTS).await.unwrap() == bytes);
    assert_eq!(requests_to_the_hub(&f), 2);
}

#[tokio::test]
async fn a_server_that_ignores_ranges_sends_the_file_once() {
    let (f, bytes) = with_large_weights();
    f.server.inject(WEIGHTS, Fault::IgnoreRange);
    assert!(f.read(WEIGHTS).await.unwrap() == bytes);
    assert_eq!(f.offsets(), [0]);
}

#[tokio::test]
async fn each_range_survives_faults_of_its_own() {
    for is_mirror in [false, true] {
        let (f, bytes) = with_large_weights();
        if is_mirror {
            f.server.act_as_simple_mirror();
        }
        for fault in
            [Fault::CutAfter(1000), Fault::RangeFrom(5), Fault::IgnoreRange, Fault::Corrupt, Fault::CutAfter(0)]
        {
            f.server.inject(WEIGHTS, fault);
        }
        assert!(f.read(WEIGHTS).await.unwrap() == bytes);
    }
}
