//! Models in a real S3 store and a real registry, both in the cluster's network.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};
use shardwright_cluster::{Cluster, TestEnv, assert_mentions, built, eventually, in_network, manifest};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::stores::{Action, PASSWORD, Proxy, Registry, S3, USER};

use crate::{continuation, with};

const HOST: &str = "10.200.0.1";
const SHARD: &str = "model-1.safetensors";

/// Runs `test` in the cluster's network, with the folder of a small model.
fn scene(namespace: &'static str, test: fn(&TestEnv, &Path)) {
    Cluster::shared().pack_runtime();
    in_network(move || test(&TestEnv::new(namespace), TinyModel { files: 2, ..Default::default() }.in_folder().path()));
}

fn set_secret(testenv: &TestEnv, name: &str, data: Value) {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data});
    testenv.try_kubectl("apply -f -", &secret).unwrap();
}

fn set_keys(testenv: &TestEnv, secret: &str) {
    set_secret(testenv, "s3", json!({"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": format!("{secret}\n")}));
}

fn in_s3(uri: &str, endpoint: &str) -> Value {
    json!({"device": "cpu", "model": {"s3": {"uri": uri, "endpoint": endpoint, "credentialsSecretRef": {"name": "s3"}}}})
}

fn in_registry(reference: &str) -> Value {
    let oci = json!({"reference": reference, "plainHttp": true, "pullSecretRef": {"name": "registry"}});
    json!({"device": "cpu", "model": {"oci": oci}})
}

/// `explain`, with `variables` as the operator's own. The result is all of its output.
fn explain(testenv: &TestEnv, spec: Value, variables: &[(&str, &str)]) -> String {
    let file = testenv.cluster.scratch_folder().join("model.json");
    fs::write(&file, manifest("explained", spec).to_string()).unwrap();
    let program = built("shardwright-operator");
    let line = format!("{} explain -n {} -f {}", program.display(), testenv.namespace, file.display());
    let output = testenv.cluster.command(&line).envs(variables.iter().copied()).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn a_model_in_s3_is_pinned_and_served_and_each_fault_is_named() {
    scene("s3", |testenv, folder| {
        let s3 = S3::start(HOST, None);
        let spec = in_s3(&s3.upload(folder, "tiny"), &s3.endpoint);
        set_keys(testenv, "wrong-password");
        let model = testenv.try_apply_spec("tiny", spec.clone()).unwrap();
        assert_mentions(&model.becomes("Planned=False", "ModelAccessDenied"), "the secret key is wrong");
        s3.delete(&format!("tiny/{SHARD}"));
        set_keys(testenv, PASSWORD);
        assert_mentions(&model.becomes("Planned=False", "ModelNotFound"), &format!("has no {SHARD}"));
        assert_eq!(testenv.workloads(), "");

        s3.upload(folder, "tiny");
        model.becomes("Ready=True", "Serving");
        continuation(&model, "tiny");
        assert_mentions(&explain(testenv, spec, &[]), "Runs on the CPU");
        let (pods, commit) = (model.pod_names(), model.plan()["commit"].take());
        assert!(model.pods()[0]["spec"]["containers"][0]["args"].as_array().unwrap().contains(&commit));
        assert_eq!(testenv.kubectl("get jobs -o name"), "");
        let shown = testenv.kubectl("get imodel,deployments,pods,events -o yaml") + &testenv.operator_log();
        assert!(!shown.contains("-password"));

        s3.upload(TinyModel { files: 2, ..TinyModel::llama3() }.in_folder().path(), "tiny");
        model.edit(json!({"maxContextTokens": 32}));
        assert_mentions(&model.becomes("Planned=False", "SourceChanged"), "replan");
        assert_eq!(model.pod_names(), pods);
        testenv.kubectl("annotate imodel/tiny shardwright.dev/replan=1");
        model.becomes("Planned=True", "Fits");
        assert_ne!(model.plan()["commit"], commit);
    });
}

#[test]
fn the_operators_own_credentials_are_not_lent() {
    scene("not-lent", |testenv, folder| {
        let (s3, registry) = (S3::start(HOST, None), Registry::start(HOST, None));
        let (uri, reference) = (s3.upload(folder, "tiny"), registry.push_files(folder, "tiny:1"));
        let login = Registry::login(&registry.address, PASSWORD);
        let own = [("AWS_ACCESS_KEY_ID", USER), ("AWS_SECRET_ACCESS_KEY", PASSWORD), ("DOCKER_AUTH_CONFIG", &login)];
        set_secret(testenv, "s3", json!({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}));
        assert_mentions(&explain(testenv, in_s3(&uri, &s3.endpoint), &own), "No credentials were found");
        let anonymous = json!({"device": "cpu", "model": {"oci": {"reference": reference, "plainHttp": true}}});
        assert_mentions(&explain(testenv, anonymous, &own), "wants a login");

        set_secret(testenv, "registry", json!({".dockerconfigjson": login}));
        assert_mentions(&explain(testenv, in_registry(&reference), &[]), "Runs on the CPU");
        let bare = json!({"device": "cpu", "replicas": 0, "model": {"s3": {"uri": uri, "endpoint": s3.endpoint}}});
        let model = testenv.try_apply_spec("bare", bare).unwrap();
        assert_mentions(&model.becomes("Planned=False", "ModelAccessDenied"), "No credentials were found");
        assert_eq!(testenv.kubectl("get jobs -o name").lines().count(), 1);
    });
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn without_a_secret_a_job_reads_s3_with_the_models_own_identity() {
    scene("identity", |testenv, folder| {
        let s3 = S3::start(HOST, None);
        let (uri, provider) = (s3.upload(folder, "tiny"), s3.identity_provider(|_| true));
        testenv.kubectl("create serviceaccount reader");
        let source = json!({"s3": {"uri": uri, "endpoint": s3.endpoint}});
        let spec = json!({"device": "cpu", "serviceAccountName": "reader", "model": source});
        let model = testenv.try_apply_spec("tiny", spec).unwrap();
        assert_mentions(&model.becomes("Planned=False", "ModelAccessDenied"), "No credentials were found");

        // As EKS's webhook would set them. A pod's name stands for its token.
        let variables = [
            ("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/models"),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", "/etc/hostname"),
            ("AWS_ENDPOINT_URL_STS", &provider.endpoint()),
        ];
        model.edit(json!({"env": variables.map(|(name, value)| json!({"name": name, "value": value}))}));
        model.becomes("Ready=True", "Serving");
        continuation(&model, "tiny");
        assert!(model.plan()["commit"].as_str().unwrap().starts_with("sha256:"));
        let requests = provider.requests();
        assert_mentions(&requests[0], "WebIdentityToken=tiny-inspect-");
        assert!(requests.iter().all(|request| request.contains("WebIdentityToken=tiny-")), "{requests:?}");
        assert_eq!(testenv.get("jobs")["items"][0]["spec"]["template"]["spec"]["serviceAccountName"], "reader");
    });
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn an_artifact_is_sized_by_the_operator_and_a_compressed_image_by_a_job() {
    scene("oci", |testenv, folder| {
        let registry = Registry::start(HOST, None);
        let log_in = |password| {
            set_secret(testenv, "registry", json!({".dockerconfigjson": Registry::login(&registry.address, password)}));
        };
        let reference = registry.push_files(folder, "tiny:1");
        log_in("wrong-password");
        let model = testenv.try_apply_spec("tiny", in_registry(&reference)).unwrap();
        assert_mentions(&model.becomes("Planned=False", "ModelAccessDenied"), "is wrong, or may not pull");
        log_in(PASSWORD);
        model.becomes("Ready=True", "Serving");
        let text = continuation(&model, "tiny");
        assert_eq!(model.plan()["commit"], registry.oras(folder, "resolve {}/tiny:1").trim());
        assert_eq!(testenv.kubectl("get jobs -o name"), "");

        let encrypted = json!({"device": "cpu", "model": {"oci": {"reference": reference}}});
        assert_mentions(&explain(testenv, encrypted, &[]), "does not speak TLS");

        // It unpacks to more than the operator reads.
        fs::write(folder.join("notes.md"), vec![0; 40 << 20]).unwrap();
        registry.build_modelcar(folder, "car");
        registry.buildah("push car {}/car:1");
        let car = testenv.try_apply_spec("car", in_registry(&format!("{}/car:1", registry.address))).unwrap();
        car.becomes("Ready=True", "Serving");
        assert_eq!(continuation(&car, "car"), text);
        assert_eq!(testenv.get("jobs")["items"][0]["spec"]["ttlSecondsAfterFinished"], 3600);

        testenv.kubectl("delete jobs --all");
        car.edit(json!({"replicas": 0, "maxContextTokens": 32}));
        car.becomes("Planned=True", "Fits");
        assert_eq!(testenv.kubectl("get jobs -o name"), "");
    });
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_cut_connection_and_an_object_replaced_during_a_pods_download_are_conditions() {
    scene("broken-downloads", |testenv, folder| {
        let s3 = Arc::new(S3::start(HOST, None));
        set_keys(testenv, PASSWORD);
        let uri = s3.upload(folder, "tiny");
        let names = |name: &str, proxy: &Proxy, words: &str| {
            let spec = with(in_s3(&uri, &proxy.endpoint()), json!({"maxContextTokens": 32}));
            let model = testenv.try_apply_spec(name, spec).unwrap();
            eventually(words, || model.status()["conditions"].to_string().contains(words).then_some(()));
        };
        names("down", &Proxy::start(&s3.address, |_| Action::CutAfter(0)), "the connection was cut");
        let cutting = |request: &str| if request.contains(SHARD) { Action::CutAfter(100) } else { Action::Pass };
        names("cut", &Proxy::start(&s3.address, cutting), &format!("{SHARD} of {uri}: the connection was cut"));

        let (store, is_first, other) = (Arc::downgrade(&s3), AtomicBool::new(true), folder.join("config.json"));
        let replacing = Proxy::start(&s3.address, move |request| {
            if request.contains(SHARD) && is_first.swap(false, Relaxed) {
                return Action::CutAfter(2000);
            } else if request.contains(SHARD) {
                store.upgrade().inspect(|s3| s3.put(&format!("tiny/{SHARD}"), &other));
            }
            Action::Pass
        });
        names("replaced", &replacing, &format!("the object tiny/{SHARD} was replaced"));
    });
}
