//! Reading config.json, and every way in which the hub can say no.

use shardwright_hub::{Denial, Error, Hub, Missing, PinnedConfig};
use shardwright_hub_standin::Fault;

use crate::fixture::*;

#[tokio::test]
async fn a_commit_stays_readable_when_its_branch_moves() {
    let f = Fixture::new();
    let first = f.hub.config(REPO, "main").await.unwrap();
    assert_eq!(first, PinnedConfig { commit: f.commit.clone(), json: CONFIG_JSON.into() });

    let commit = f.publish(REPO, &[(CONFIG, b"{}")]);
    assert_eq!(f.hub.config(REPO, "main").await.unwrap(), PinnedConfig { commit, json: "{}".into() });
    assert_eq!(f.hub.config(REPO, &first.commit).await.unwrap(), first);
}

#[tokio::test]
async fn a_file_from_another_commit_is_refused() {
    let f = Fixture::new();
    (0..2).for_each(|_| f.server.inject(CONFIG, Fault::Header("x-repo-commit", "0".repeat(40))));
    for error in both_errors(&f, &f.hub, REPO, &f.commit).await {
        assert_says(error, &format!("instead of {}", f.commit));
    }
}

#[tokio::test]
async fn a_revision_may_hold_slashes() {
    let f = Fixture::new();
    let commit = f.server.publish_branch(REPO, "refs/pr/1", f.folder_of(&[(CONFIG, b"{}")])).unwrap();
    assert_eq!(f.hub.config(REPO, "refs/pr/1").await.unwrap().commit, commit);
    assert_eq!(f.hub.snapshot(&f.cache(), REPO, "refs/pr/1").await.unwrap().commit(), commit);
}

#[tokio::test]
async fn a_simple_mirror_is_enough() {
    let f = Fixture::new();
    f.server.act_as_simple_mirror();
    let expected = PinnedConfig { commit: f.commit.clone(), json: CONFIG_JSON.into() };
    assert_eq!(f.hub.config(REPO, "main").await.unwrap(), expected);
    f.assert_weights_arrive().await;
    assert!(!f.snapshot().await.has("absent.json").await.unwrap());
    let unknown = f.hub.snapshot(&f.cache(), "acme/typo", &f.commit).await;
    assert!(matches!(unknown, Err(Error::NotFound { missing: Missing::Unspecified(_), .. })), "{unknown:?}");
}

#[tokio::test]
async fn files_are_listed_if_the_hub_can() {
    let f = Fixture::new();
    for revision in ["main", &f.commit] {
        assert_eq!(f.hub.file_names(REPO, revision).await.unwrap(), [CONFIG, WEIGHTS]);
    }
    assert_eq!(f.hub.file_names(REPO, "v9").await, None);
    f.server.act_as_simple_mirror();
    assert_eq!(f.hub.file_names(REPO, "main").await, None);
}

#[tokio::test]
async fn what_is_missing_is_named() {
    let f = Fixture::new();
    f.publish("acme/gguf", &[("model.gguf", b"GGUF")]);
    f.server.issue_token("valid");
    for hub in [f.hub.clone(), f.hub.with_token(Some("valid".into()))] {
        for (repo, revision, expected) in [
            ("acme/typo", "main", Missing::Repo),
            (REPO, "v9", Missing::Revision("v9".into())),
            ("acme/gguf", "main", Missing::Config("main".into())),
        ] {
            for error in both_errors(&f, &hub, repo, revision).await {
                assert!(matches!(&error, Error::NotFound { missing, .. } if *missing == expected), "{error:?}");
                assert_says(error, repo);
            }
        }
    }
}

#[tokio::test]
async fn an_adapter_is_named_as_such() {
    let f = Fixture::new();
    f.publish("acme/lora", &[("adapter_config.json", b"{}")]);
    for error in both_errors(&f, &f.hub, "acme/lora", "main").await {
        assert_says(error, "acme/lora holds only an adapter");
    }
}

#[tokio::test]
async fn a_denial_says_what_is_wrong_with_the_token() {
    let f = Fixture::new();
    f.server.gate(REPO, "hf_member");
    f.server.issue_token("hf_outsider");
    for (token, expected) in [
        (None, Denial::GatedWithoutToken),
        (Some(" "), Denial::GatedWithoutToken),
        (Some("hf_outsider"), Denial::GatedForThisToken),
        (Some("hf_revoked"), Denial::BadToken),
        (Some("hf_two\nlines"), Denial::BadToken),
    ] {
        let hub = f.hub.with_token(token.map(String::from));
        for error in both_errors(&f, &hub, REPO, "main").await {
            assert!(matches!(error, Error::AccessDenied { denial, .. } if denial == expected), "{error:?}");
            assert!(!format!("{error} {error:?} {hub:?}").contains("hf_"));
        }
    }
    f.hub.with_token(Some("hf_member\n".into())).config(REPO, "main").await.unwrap();
}

#[tokio::test]
async fn a_hiccup_is_ridden_out_and_an_outage_is_reported() {
    let mut f = Fixture::new();
    f.server.inject(CONFIG, Fault::Status(429));
    f.server.inject(CONFIG, Fault::CutAfter(5));
    assert_eq!(f.hub.config(REPO, "main").await.unwrap().json, CONFIG_JSON);

    (0..ATTEMPTS).for_each(|_| f.server.inject(CONFIG, Fault::Status(503)));
    assert_says(f.hub.config(REPO, "main").await.unwrap_err(), "it answered 503");

    f.server.stop();
    for error in both_errors(&f, &f.hub, REPO, "main").await {
        assert_says(error, &format!("cannot reach the hub at {}", f.server.endpoint()));
    }
}

#[tokio::test]
async fn a_config_that_is_huge_or_binary_is_refused() {
    let f = Fixture::new();
    for (bytes, cause) in [(vec![b' '; 17 << 20], "larger than 16 MiB"), (vec![0xff], "not UTF-8")] {
        f.publish(REPO, &[(CONFIG, &bytes)]);
        assert_says(f.hub.config(REPO, "main").await.unwrap_err(), cause);
    }
}

#[tokio::test]
async fn a_redirect_loop_ends() {
    let f = Fixture::new();
    (0..20).for_each(|_| f.server.inject(CONFIG, Fault::Header("location", CONFIG.into())));
    assert_says(f.hub.config(REPO, "main").await.unwrap_err(), "redirects in a row");
}

#[test]
fn an_endpoint_must_be_an_http_url() {
    for endpoint in ["", "hub.example", "hub.example:8080", "ftp://hub.example"] {
        assert!(matches!(Hub::new(endpoint, None), Err(Error::InvalidEndpoint { .. })), "{endpoint}");
    }
}

async fn both_errors(f: &Fixture, hub: &Hub, repo: &str, revision: &str) -> [Error; 2] {
    [hub.config(repo, revision).await.unwrap_err(), hub.snapshot(&f.cache(), repo, revision).await.unwrap_err()]
}
