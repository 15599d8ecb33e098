//! The gateway: its names, its keys, its rights, and waking a model.

use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use shardwright_cluster::{
    Client, Model, OPERATOR_NAMESPACE, TestEnv, assert_mentions, eventually, is_write, manifest,
};

use crate::{serving_scene, simulated, with};

pub const TEXT: &str = "/v1/completions";

pub fn request(model: &str) -> Value {
    json!({"model": model, "prompt": "Once upon a time", "max_tokens": 4, "temperature": 0})
}

/// The fields of a small model on the gateway that sleeps after so many seconds.
pub fn sleepy(seconds: u32) -> Value {
    let resources = json!({"requests": {"cpu": "100m"}});
    json!({"device": "cpu", "resources": resources, "gateway": {}, "scaling": {"minReplicas": 0, "idleSeconds": seconds}})
}

#[track_caller]
pub fn falls_asleep(model: &Model) {
    model.becomes("Progressing=False", "Sleeping");
}

fn restart(testenv: &TestEnv, deployment: &str) {
    testenv.kubectl(&format!("-n {OPERATOR_NAMESPACE} rollout restart deployment/{deployment}"));
    testenv.kubectl(&format!("-n {OPERATOR_NAMESPACE} rollout status deployment/{deployment} --timeout 3m"));
}

#[test]
fn a_model_sleeps_when_idle_and_only_its_own_key_wakes_it() {
    let (testenv, repo) = serving_scene("sleep", 0);
    let gateway = testenv.enable_gateway("");
    testenv.kubectl("create secret generic keys --from-literal token=right");
    let model = testenv.apply("tiny", &repo, with(sleepy(3), json!({"apiKeySecretRef": {"name": "keys"}})));
    testenv.apply("private", &repo, json!({"device": "cpu", "replicas": 0, "servedModelNames": ["private"]}));
    model.becomes("Routed=True", "Routed");
    model.becomes("Ready=True", "Sleeping");
    model.becomes("Degraded=False", "NoFailures");
    gateway.comes_to_offer(&[&repo, "tiny"]);
    gateway.post(TEXT, &request("private")).assert(404, "model_not_found");

    let scaled = || model.deployment()["metadata"]["generation"].take();
    let before = scaled();
    gateway.post(TEXT, &request("tiny")).assert(401, "invalid_api_key");
    gateway.with_key("wrong").post("/v1/messages", &request("tiny")).assert(401, "authentication_error");
    thread::sleep(Duration::from_secs(2));
    assert_eq!(scaled(), before);

    // The last pod may still be stopping.
    let answers = gateway.with_key("right").post_many(8, TEXT, &request(&repo));
    assert!(answers.iter().all(|answer| answer.json()["usage"]["completion_tokens"] == 4));
    gateway.with_key("wrong").post(TEXT, &request("tiny")).assert(401, "invalid_api_key");

    // Requests that the gateway never sees keep it awake too.
    let (pods, service) = (model.pod_names(), Client::new(&testenv.get("service/tiny")["spec"]["clusterIP"]));
    eventually("the Service forwards to the new pod", || {
        gateway.with_key("right").post(TEXT, &request("tiny")).assert(200, "");
        // Until kube-proxy knows of the new pod, it sends requests to the one that is stopping.
        let is_alone = testenv.kubectl("get pods -o name").lines().count() == 1;
        model.request("/readyz", None).ok().filter(|_| is_alone)
    });
    for _ in 0..12 {
        service.with_key("right").post(TEXT, &request("tiny")).assert(200, "");
        thread::sleep(Duration::from_millis(500));
    }
    assert_eq!(model.pod_names(), pods);
    falls_asleep(&model);
    assert_eq!(testenv.get("imodel/tiny")["metadata"]["generation"], 1);

    testenv.kubectl(r#"patch secret/keys -p {"stringData":{"token":"newer"}}"#);
    gateway.with_key("right").post(TEXT, &request("tiny")).assert(401, "invalid_api_key");

    let scrape = |pod: Value| {
        testenv
            .cluster
            .curl(&format!("http://{}:8080/metrics", pod["status"]["podIP"].as_str().unwrap()), None)
            .unwrap()
    };
    let metrics = String::from_iter(testenv.cluster.gateway_pods().into_iter().map(scrape));
    assert_mentions(&metrics, r#"shardwright_gateway_responses_total{inference_model="sleep/tiny",status="200"}"#);

    let asked = testenv.cluster.requests_by(OPERATOR_NAMESPACE, "shardwright-gateway");
    assert!(!asked.is_empty() && !asked.iter().any(|(_, request)| is_write(request)), "{asked:?}");
    let account = format!("--as system:serviceaccount:{OPERATOR_NAMESPACE}:shardwright-gateway");
    let rights = testenv.kubectl(&format!("-n {OPERATOR_NAMESPACE} auth can-i --list --no-headers {account}"));
    // Every account may review itself, and read some URLs.
    let rights = rights.lines().filter(|line| !line.starts_with([' ']) && !line.starts_with("selfsubject"));
    assert_eq!(
        Vec::from_iter(rights.map(|line| Vec::from_iter(line.split_whitespace()).join(" "))),
        ["endpointslices.discovery.k8s.io [] [] [list watch]", "inferencemodels.shardwright.dev [] [] [list watch]"]
    );
}

#[test]
fn the_first_to_claim_a_name_keeps_it_even_over_a_restart_of_the_operator() {
    let testenv = TestEnv::new("names");
    testenv.cluster.publish_known_config("names/8b", "llama-3.1-8b");
    let stopped = |names: &[&str]| json!({"device": "cpu", "replicas": 0, "gateway": {}, "servedModelNames": names});
    let older = testenv.apply("older", "names/8b", stopped(&["own"]));
    older.becomes("Routed=False", "NoGateway");

    let gateway = testenv.enable_gateway("");
    let first = manifest("first", with(stopped(&["llama"]), json!({"model": {"huggingFace": {"repo": "names/8b"}}})));
    testenv.try_kubectl("-n default apply -f -", &first).unwrap();
    gateway.comes_to_offer(&["llama", "own"]);
    older.edit(stopped(&["own", "llama"]));
    assert_mentions(&older.becomes("Routed=False", "NameTaken"), "default/first claimed `llama` first");
    older.event("NameTaken");

    restart(&testenv, "shardwright-operator");
    older.edit(json!({"replicas": 0, "serviceAnnotations": {"seen": "again"}}));
    older.becomes("Routed=False", "NameTaken");
    assert_eq!(older.status()["gatewayNames"], json!(["own"]));
    let refused = gateway.post(TEXT, &request("llama"));
    refused.assert(503, "ScaledToZero");
    assert!(refused.retry_after.is_some());

    testenv.kubectl("-n default delete imodel/first");
    older.becomes("Routed=True", "Routed");
    older.edit(json!({"gateway": null}));
    gateway.comes_to_offer(&[]);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_request_hears_why_no_pod_comes_and_a_later_one_is_answered() {
    let (testenv, repo) = serving_scene("no-gpu", 1);
    let gateway = testenv.enable_gateway("--set watchNamespace=no-gpu,networkPolicy.enabled=true");
    let fields = with(simulated(""), json!({"gateway": {}, "scaling": sleepy(3)["scaling"]}));
    let model = testenv.apply("tiny", &repo, fields);
    model.becomes("Ready=True", "Sleeping");
    // Its own last pod still has the only GPU.
    gateway.post(TEXT, &request("tiny")).assert(200, "");
    falls_asleep(&model);
    testenv.kubectl("wait pods --all --for delete --timeout 3m");

    testenv.occupy("hog", "node-0", 1);
    gateway.post(TEXT, &request("tiny")).assert(503, "WaitingForGpus: The model fits; a pod waits for 1 × NVIDIA-A10G");
    model.becomes("Ready=True", "Sleeping");
    testenv.kubectl("delete pod hog --grace-period 1");

    testenv.cluster.hub.gate(&repo, "hf_made_up");
    gateway.post(TEXT, &request("tiny")).assert(503, "RuntimeFailed");
    eventually("it sleeps all the same", || (model.status()["desiredReplicas"] == 0).then_some(()));
    assert_mentions(&model.becomes("Stalled=True", "RuntimeFailed"), "The last start failed");

    testenv.kubectl("create secret generic hub --from-literal token=hf_made_up");
    model.edit(json!({"model": {"huggingFace": {"tokenSecretRef": {"name": "hub"}}}}));
    // The edit alone wakes it, to be tried.
    model.becomes("Ready=True", "Sleeping");
    gateway.post(TEXT, &request("tiny")).assert(200, "");

    testenv.apply("typo", "no-gpu/missing", json!({"gateway": {}})).becomes("Planned=False", "ModelNotFound");
    gateway.post(TEXT, &request("typo")).assert(503, "ModelNotFound");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn no_request_is_lost_around_the_moment_of_going_to_sleep() {
    let (testenv, repo) = serving_scene("race", 0);
    let gateway = testenv.enable_gateway("");
    let key = json!([{"name": "VLLM_API_KEY", "value": "a$$b"}]);
    let model = testenv.apply("tiny", &repo, with(sleepy(1), json!({"env": key})));
    model.becomes("Ready=True", "Sleeping");
    gateway.post(TEXT, &request("tiny")).assert(401, "");

    let mut pods = std::collections::BTreeSet::new();
    for pause in (800..3400).step_by(130) {
        gateway.with_key("a$b").post(TEXT, &request("tiny")).assert(200, "");
        thread::sleep(Duration::from_millis(pause));
        pods.extend(testenv.kubectl("get pods -o name").lines().map(str::to_owned));
    }
    assert!(pods.len() >= 5, "it slept too seldom to show anything: {pods:?}");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn no_request_fails_while_pods_gateways_and_operators_are_replaced() {
    let (testenv, repo) = serving_scene("churn", 0);
    let gateway = testenv.enable_gateway("--set operator.replicas=2");
    let model = testenv.apply("tiny", &repo, sleepy(5));
    model.becomes("Ready=True", "Sleeping");
    testenv.kubectl(&format!(
        "-n {OPERATOR_NAMESPACE} delete pods -l app.kubernetes.io/name=shardwright-operator --wait=false"
    ));
    gateway.post(TEXT, &request("tiny")).assert(200, "");

    let answered = thread::scope(|scope| {
        let churn = scope.spawn(|| {
            restart(&testenv, "shardwright-gateway");
            model.edit(json!({"podLabels": {"edited": "once"}}));
            model.becomes("Progressing=False", "Complete");
            testenv.kubectl("delete pods --all --grace-period 1");
            model.becomes("Ready=True", "Serving");
        });
        let requests = std::iter::repeat_with(|| gateway.post_many(2, TEXT, &request("tiny")));
        requests.take_while(|_| !churn.is_finished()).flatten().inspect(|answer| answer.assert(200, "")).count()
    });
    assert!(answered > 10);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_group_sleeps_and_wakes_as_one_replica() {
    let (testenv, repo) = serving_scene("sleeping-group", 0);
    let gateway = testenv.enable_gateway("");
    let whole = testenv.apply("whole", &repo, json!({"device": "cpu", "replicas": 0}));
    whole.becomes("Planned=True", "Fits");
    let limits = json!({"memory": whole.plan()["hostMemoryBytes"].as_u64().unwrap() - 1});
    let model = testenv.apply("split", &repo, with(sleepy(3), json!({"maxNodes": 2, "resources": {"limits": limits}})));
    model.becomes("Ready=True", "Sleeping");
    assert_eq!(model.plan()["nodes"], 2);
    for answer in gateway.post_many(4, TEXT, &request("split")) {
        answer.assert(200, "");
    }
    falls_asleep(&model);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn an_edit_of_a_sleeping_model_is_tried_at_once_and_keeps_its_names_if_it_is_rolled_back() {
    let (testenv, repo) = serving_scene("sleeping-edit", 0);
    let gateway = testenv.enable_gateway("");
    let model = testenv.apply("tiny", &repo, with(sleepy(2), json!({"servedModelNames": ["ours"]})));
    model.becomes("Ready=True", "Sleeping");
    let rival = testenv.apply("rival", &repo, with(sleepy(2), json!({"servedModelNames": ["ours"]})));
    assert_mentions(&rival.becomes("ScalingActive=True", "FollowsLoad"), "does not sleep, since it has no name");

    let scalings = || model.deployment()["metadata"]["generation"].take();
    let before = scalings();
    model.edit(json!({"maxContextTokens": 1_000_000}));
    model.becomes("Planned=False", "InvalidSpec");
    assert_eq!((model.status()["desiredReplicas"].take(), scalings()), (json!(0), before.clone()));

    // The planner accepts this one, and only the API server refuses it.
    model.edit(json!({"maxContextTokens": null, "podLabels": {"team": "no spaces"}}));
    assert_mentions(&model.becomes("Planned=False", "InvalidSpec"), "no spaces");
    assert_eq!((model.status()["desiredReplicas"].take(), scalings()), (json!(0), before));

    // Its pod waits for a node for longer than idleSeconds.
    let rollout = json!({"progressDeadlineSeconds": 15});
    model.edit(json!({"podLabels": null, "servedModelNames": ["new"], "nodeSelector": {"a": "b"}, "rollout": rollout}));
    model.becomes("Planned=False", "RolledBack");
    model.becomes("Ready=True", "Sleeping");
    assert_eq!(model.status()["gatewayNames"], json!(["ours"]));
    gateway.post(TEXT, &request("ours")).assert(200, "");
    assert_eq!(rival.status()["readyReplicas"], 1);

    // A rejected edit leaves the pods with a key that the operator could not check.
    let env = json!([{"name": "OURS", "value": "a"}, {"name": "API_KEY", "value": "$(OURS)"}]);
    rival.edit(json!({"servedModelNames": ["own"], "env": env}));
    rival.becomes("Progressing=False", "Complete");
    rival.edit(json!({"env": null, "apiKeySecretRef": {"name": "typo"}}));
    rival.becomes("Planned=False", "ReferenceNotFound");
    assert_mentions(&rival.becomes("ScalingActive=True", "FollowsLoad"), "only a pod can tell the API key");
}
