//! After a 429 with a `RateLimit` header, the hub gets no request until the limit is reset.

use shardwright_hub::{Error, Hub};
use shardwright_hub_standin::Fault;

use crate::fixture::*;

#[tokio::test]
async fn a_download_waits_for_the_reset() {
    let mut f = Fixture::new();
    f.hub = Hub::new(&f.server.endpoint(), None).unwrap();
    f.server.inject(WEIGHTS, Fault::RateLimit(2));
    f.assert_weights_arrive().await;
    // The stand-in would have answered an earlier one with another 429.
    let lookups =
        f.server.requests().into_iter().filter(|request| !request.to_storage && request.path.ends_with(WEIGHTS));
    assert_eq!(lookups.count(), 2);
}

/// As the operator reads configs: through clones of one client, with each model's token, and again after each failure.
#[tokio::test]
async fn a_long_pause_is_reported_at_once_and_kept_by_all_that_share_the_token() {
    let f = Fixture::new();
    let hub = Hub::new(&f.server.endpoint(), None).unwrap();
    f.server.inject(CONFIG, Fault::RateLimit(250));
    let first = hub.with_token(None).config(REPO, "main").await.unwrap_err();
    assert!(matches!(first, Error::Unreachable { retry_after: Some(wait), .. } if wait.as_secs() > 60), "{first:?}");
    assert_says(&first, "429 Too Many Requests, and its rate limit allowed no request for 24");

    let second = hub.with_token(None).config("acme/other", "main").await.unwrap_err();
    assert_eq!(second.to_string(), first.to_string());
    assert_eq!(f.server.requests().len(), 1);

    f.server.issue_token("key");
    assert_eq!(hub.with_token(Some("key".into())).config(REPO, "main").await.unwrap().json, CONFIG_JSON);
}
