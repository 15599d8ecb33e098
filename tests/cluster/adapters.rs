//! `spec.adapters`, on pods that really serve them.

use std::time::Instant;

use serde_json::{Value, json};
use shardwright_cluster::{Cluster, Model, TestEnv, assert_mentions, eventually, in_network, is_write};
use shardwright_tests::adapters::adapter;
use shardwright_tests::stores::{PASSWORD, S3, USER};

use crate::gateway::{TEXT, request, sleepy};
use crate::rest::catch_up;
use crate::{continuation, serving_scene, with};

/// Publishes a tiny adapter that PEFT wrote, and returns its entry for the spec.
fn on_hub(testenv: &TestEnv, name: &str, which: &str) -> Value {
    let (folder, repo) = (testenv.cluster.scratch_folder(), format!("{}/{name}", testenv.namespace));
    adapter(which).write(&folder);
    testenv.cluster.hub.publish(&repo, folder).unwrap();
    json!({"name": name, "model": {"huggingFace": {"repo": repo}}})
}

fn on_claim(name: &str, claim: &str) -> Value {
    json!({"name": name, "model": {"volume": {"claimName": claim, "path": name}}})
}

/// The log-probability of a prompt tells one adapter from another, even where they choose the same tokens.
fn fingerprint(name: &str, post: impl Fn(Value) -> Value) -> f64 {
    let answer = post(with(request(name), json!({"echo": true, "logprobs": 0, "max_tokens": 0})));
    answer["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().iter().filter_map(Value::as_f64).sum()
}

#[track_caller]
fn assert_same_processes(model: &Model, pods: &[String]) {
    assert_eq!(model.pod_names(), pods);
    assert!(model.pods().iter().all(|pod| pod["status"]["containerStatuses"][0]["restartCount"] == 0));
}

#[test]
fn adapters_come_and_go_without_new_pods_and_a_bad_one_harms_nothing() {
    let (testenv, repo) = serving_scene("adapters", 0);
    let (sql, mut gated, alien) =
        (on_hub(&testenv, "sql", "all"), on_hub(&testenv, "gated", "v"), on_hub(&testenv, "alien", "phi3"));
    let model = testenv.apply("tiny", &repo, json!({"device": "cpu", "adapters": [sql]}));
    model.becomes("AdaptersReady=True", "AdaptersServed");
    assert_eq!(model.plan()["lora"], json!({"maxLoras": 4, "maxLoraRank": 64}));
    let fingerprint = |name| fingerprint(name, |request| model.post(TEXT, request));
    let (pods, base, first) = (model.pod_names(), fingerprint("tiny"), fingerprint("sql"));
    assert!((first - base).abs() > 0.1, "{first} {base}");

    testenv.cluster.hub.gate("adapters/gated", "hf_made_up");
    gated["model"]["huggingFace"]["tokenSecretRef"] = json!({"name": "hub"});
    model.edit(json!({"adapters": [sql, gated, on_claim("lost", "absent")]}));
    let missing = model.becomes("AdaptersReady=False", "AdapterUnavailable");
    assert_mentions(&missing, "gated: Secret hub does not exist");
    assert_mentions(&missing, "lost: PersistentVolumeClaim absent does not exist");

    testenv.kubectl("create secret generic hub --from-literal token=hf_made_up");
    let start = Instant::now();
    model.edit(json!({"adapters": [sql, gated, alien]}));
    assert_mentions(&model.becomes("AdaptersReady=False", "AdapterRefused"), "alien: ");
    eventually("the gated one serves", || (model.status()["adapters"][1]["state"] == "Ready").then_some(()));
    println!("it served {:?} after the edit", start.elapsed());
    assert!((fingerprint("gated") - base).abs() > 0.1);
    assert!((fingerprint("sql") - first).abs() < 0.05);
    model.becomes("Progressing=False", "Complete");

    model.edit(json!({"adapters": null}));
    eventually("it is gone", || model.request(TEXT, Some(&request("sql"))).err().filter(|error| error.contains("404")));
    continuation(&model, "tiny");
    assert_same_processes(&model, &pods);
    let shown =
        testenv.kubectl("logs deployment/tiny") + &testenv.kubectl("get imodel,deployments,pods,events -o yaml");
    assert!(!(shown + &testenv.operator_log()).contains("hf_made_up"));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn an_adapter_is_pinned_over_sleep_and_the_gateway_offers_it() {
    let (testenv, repo) = serving_scene("pinned-adapter", 0);
    let gateway = testenv.enable_gateway("");
    let model =
        testenv.apply("tiny", &repo, with(sleepy(4), json!({"lora": {"maxLoras": 1}, "servedModelNames": ["base"]})));
    model.becomes("Ready=True", "Sleeping");
    let [sql, chat, alien] =
        [("sql", "all"), ("chat", "v"), ("alien", "phi3")].map(|(name, which)| on_hub(&testenv, name, which));
    model.edit(json!({"adapters": [sql, chat, alien]}));
    model.becomes("AdaptersReady=False", "AdapterPending");
    assert_eq!(model.status()["desiredReplicas"], 0);

    let fingerprint = |name| fingerprint(name, |request| gateway.post(TEXT, &request).json());
    let [sql, chat, base] = ["sql", "chat", "base"].map(fingerprint);
    assert!((sql - chat).abs() > 0.1 && (sql - base).abs() > 0.1, "{sql} {chat} {base}");
    let tgi = json!({"inputs": "Once upon a time", "parameters": {"max_new_tokens": 1, "decoder_input_details": true}});
    let prompt = gateway.post("/generate?model=sql", &tgi).json()["details"]["prefill"].take();
    let by_url: f64 = prompt.as_array().unwrap().iter().filter_map(|token| token["logprob"].as_f64()).sum();
    assert!((by_url - sql).abs() < 0.05, "{by_url} {sql}");
    for path in ["/generate?model=base", "/tokenize?model=base", "/tokenize?model=sql"] {
        gateway.post(path, &tgi).assert(200, "");
    }
    model.becomes("AdaptersReady=False", "AdapterRefused");
    gateway.comes_to_offer(&["base", "chat", "sql"]);
    assert_eq!(gateway.models()[2]["parent"], "base");

    model.becomes("Ready=True", "Sleeping");
    catch_up(&testenv);
    let writes =
        || testenv.cluster.operator_requests(testenv.namespace).into_iter().filter(|each| is_write(each)).count();
    let at_rest = writes();
    testenv.kubectl("annotate imodel/tiny looked=again");
    catch_up(&testenv);
    assert_eq!(writes(), at_rest);

    on_hub(&testenv, "sql", "v");
    assert!((fingerprint("sql") - sql).abs() < 0.05, "it followed its branch");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn an_adapter_in_s3_needs_no_new_pod_and_one_on_a_new_claim_does() {
    Cluster::shared().pack_runtime();
    in_network(|| {
        let (testenv, repo) = serving_scene("stored-adapters", 0);
        let (root, s3) = (testenv.cluster.scratch_folder(), S3::start("10.200.0.1", None));
        ["q", "k", "v"].iter().for_each(|name| adapter(name).write(root.join(name)));
        testenv.add_claim("tunes", "ReadOnlyMany", "node-0", &root);
        let keys = format!("--from-literal AWS_ACCESS_KEY_ID={USER} --from-literal AWS_SECRET_ACCESS_KEY={PASSWORD}");
        testenv.kubectl(&format!("create secret generic s3 {keys}"));
        let source = json!({"uri": s3.upload(&root.join("v"), "v"), "endpoint": s3.endpoint, "credentialsSecretRef": {"name": "s3"}});
        let in_s3 = json!({"name": "v", "model": {"s3": source}});

        let model = testenv.apply("tiny", &repo, json!({"device": "cpu", "replicas": 2, "lora": {}}));
        model.becomes("Progressing=False", "Complete");
        let serves = |adapters: Value| {
            model.edit(json!({"adapters": adapters}));
            model.becomes("AdaptersReady=True", "AdaptersServed");
            model.becomes("Progressing=False", "Complete");
            model.pod_names()
        };
        let first = model.pod_names();
        assert_eq!(serves(json!([in_s3])), first);
        let second = serves(json!([in_s3, on_claim("q", "tunes")]));
        assert!(second.iter().all(|pod| !first.contains(pod)));
        serves(json!([in_s3]));
        serves(json!([on_claim("k", "tunes")]));
        assert_same_processes(&model, &second);
    });
}
