use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use shardwright_tests::assert_mentions;
use shardwright_tests::stores::{Action, Authority, PASSWORD, Proxy, S3, USER};
use tempfile::TempDir;

use crate::{HOST, SHARD, Variables, answer, assert_same, large_model, model, plan, refusal, serve};

fn at(endpoint: &str) -> Variables {
    vec![("AWS_ENDPOINT_URL", endpoint.to_owned())]
}

fn keys(endpoint: &str, id: &str, secret: &str) -> Variables {
    [at(endpoint), vec![("AWS_ACCESS_KEY_ID", id.to_owned()), ("AWS_SECRET_ACCESS_KEY", format!("{secret}\n"))]]
        .concat()
}

fn login(endpoint: &str) -> Variables {
    keys(endpoint, USER, PASSWORD)
}

#[test]
fn a_model_is_sized_without_its_weights_and_read_in_ranges_that_survive_a_cut() {
    let (s3, folder) = (S3::start(HOST, None), large_model(1));
    let uri = s3.upload(folder.path(), "team/my model+1");
    let is_first = AtomicBool::new(true);
    let proxy =
        Proxy::start(&s3.address, move |request| match request.contains(SHARD) && is_first.swap(false, Relaxed) {
            true => Action::CutAfter(50_000),
            false => Action::Pass,
        });
    plan(&format!("{uri}/"), &login(&proxy.endpoint())).unwrap();
    assert!(!proxy.requests().concat().contains(".safetensors"));

    assert_same(&uri, folder.path(), &login(&proxy.endpoint()));
    let ranges = Vec::from_iter(proxy.requests().into_iter().filter(|request| request.contains(SHARD)));
    assert!(ranges.len() > 4 && ranges.iter().all(|request| request.contains("if-match: ")), "{ranges:?}");
}

#[test]
fn what_is_wrong_with_the_address_or_the_credentials_is_named() {
    let (s3, folder) = (S3::start(HOST, None), model().in_folder());
    let (uri, good) = (s3.upload(folder.path(), "all/tiny"), login(&s3.endpoint));
    s3.put("gguf/model-Q4.gguf", &folder.path().join(SHARD));
    let talkative = Proxy::start(&s3.address, |_| Action::answer("200 OK", "<a>an internal page</b>"));
    for (uri, variables, words) in [
        (&*uri, keys(&s3.endpoint, USER, "wrong-password"), "the secret key is wrong (SignatureDoesNotMatch)"),
        (&uri, keys(&s3.endpoint, "nobody", PASSWORD), "the access key is unknown"),
        (&uri, at(&s3.endpoint), "No credentials were found"),
        (&uri, login(&s3.address), "the endpoint must be a URL"),
        (&uri, login(&format!("https://{}", s3.address)), "does not speak TLS"),
        (&uri, login(&talkative.endpoint()), "not that of an S3 store"),
        ("s3://absent/tiny", good.clone(), "there is no such bucket"),
        ("s3://models/all/tin", good.clone(), "has no config.json, nor any"),
        ("s3://models/all", good.clone(), "but its folder tiny has"),
        ("s3://models/gguf", good.clone(), "It has GGUF (model-Q4.gguf)"),
        ("s3://models/../tiny", good.clone(), "'..'"),
        ("s3://minio:9000/models", good.clone(), "expected s3://BUCKET/FOLDER"),
    ] {
        let error = plan(uri, &variables).unwrap_err();
        assert_mentions(&error, &[uri, words]);
        assert!(!error.contains("-password") && !error.contains("internal"), "{error}");
    }
    s3.delete(&format!("all/tiny/{SHARD}"));
    assert_mentions(&refusal(&uri, "", &good), &[&format!("has no {SHARD}")]);
}

#[test]
fn a_commit_holds_until_a_file_of_the_model_changes_and_then_serves_only_from_the_cache() {
    let (s3, folder, cache) = (S3::start(HOST, None), model().in_folder(), TempDir::new().unwrap());
    let (uri, variables) = (s3.upload(folder.path(), "tiny"), login(&s3.endpoint));
    let first = serve(&uri, cache.path(), "", &variables).ready();
    let pinned = format!("--revision {}", first.get("/info").1["commit"].as_str().unwrap());

    for key in ["tiny/README.md", "tiny/checkpoint-500/config.json", "tiny-2/config.json"] {
        s3.put(key, &folder.path().join("config.json"));
    }
    serve(&uri, TempDir::new().unwrap().path(), &pinned, &variables).ready();

    s3.put(&format!("tiny/{SHARD}"), &large_model(1).path().join(SHARD));
    assert_mentions(&refusal(&uri, &pinned, &variables), &["objects were replaced", "replan"]);
    let down = Proxy::start(&s3.address, |_| Action::CutAfter(0));
    assert_eq!(answer(&serve(&uri, cache.path(), &pinned, &login(&down.endpoint())).ready()), answer(&first));
    assert!(down.requests().is_empty());
    assert_mentions(&plan(&uri, &login(&down.endpoint())).unwrap_err(), &["the connection was cut"]);
}

#[test]
fn an_object_that_is_replaced_during_its_download_is_named() {
    let (s3, other) = (Arc::new(S3::start(HOST, None)), large_model(2));
    let uri = s3.upload(large_model(1).path(), "tiny");
    let (store, is_first) = (Arc::downgrade(&s3), AtomicBool::new(true));
    let replacement = other.path().join(SHARD);
    let proxy = Proxy::start(&s3.address, move |request| {
        if request.contains(SHARD) && !request.contains("bytes=0-") && is_first.swap(false, Relaxed) {
            store.upgrade().unwrap().put(&format!("tiny/{SHARD}"), &replacement);
        }
        Action::Pass
    });
    let cause = refusal(&uri, "", &login(&proxy.endpoint()));
    assert_mentions(&cause, &[&format!("the object tiny/{SHARD} was replaced"), "replan"]);
}

#[test]
fn a_workload_identity_is_exchanged_for_credentials() {
    let (s3, folder) = (S3::start(HOST, None), model().in_folder());
    let (uri, token) = (s3.upload(folder.path(), "tiny"), folder.path().join("token"));
    let (provider, path) =
        (s3.identity_provider(|request| request.contains("trusted-token")), token.display().to_string());
    let irsa = vec![
        ("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/models".to_owned()),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", path.clone()),
        ("AWS_ENDPOINT_URL_STS", provider.endpoint()),
    ];
    let pod_identity = vec![
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", provider.endpoint()),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", path),
    ];
    for (identity, name) in [(irsa, "web identity"), (pod_identity, "EKS Pod Identity")] {
        let variables = [at(&s3.endpoint), identity].concat();
        assert_mentions(&plan(&uri, &variables).unwrap_err(), &["TOKEN_FILE", "No such file"]);
        fs::write(&token, "other-token").unwrap();
        let error = plan(&uri, &variables).unwrap_err();
        assert_mentions(&error, &[name, "InvalidIdentityToken"]);
        assert!(!error.contains("other-token"), "{error}");

        fs::write(&token, "trusted-token").unwrap();
        assert_same(&uri, folder.path(), &variables);
        fs::remove_file(&token).unwrap();
    }
}

#[test]
fn a_private_ca_is_trusted_only_when_it_is_given() {
    let authority = Authority::create();
    let s3 = S3::start(HOST, Some(&authority));
    let (uri, file) = (s3.upload(model().in_folder().path(), "tiny"), authority.pem_file());
    assert_mentions(&plan(&uri, &login(&s3.endpoint)).unwrap_err(), &["certificate"]);
    for ca in
        [("AWS_CA_BUNDLE", file.display().to_string()), ("SHARDWRIGHT_HUB_CA", fs::read_to_string(&file).unwrap())]
    {
        plan(&uri, &[login(&s3.endpoint), vec![ca]].concat()).unwrap();
    }
}
