//! Pods that really run: on the CPU, and on GPUs of the simulated driver.

use std::collections::BTreeSet;
use std::fs;
use std::net::Ipv6Addr;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shardwright_cluster::{OPERATOR_NAMESPACE, TestEnv, assert_mentions, built, eventually};
use shardwright_hub_standin::Fault;
use shardwright_tests::pooling::{MAX_SEQ_LENGTH, embedder};

use crate::{continuation, serving_scene, simulated, with};

/// A file under /proc of the one server that was given these arguments.
fn process_file(arguments: &[&str], file: &str) -> String {
    let processes = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path());
    let mut given = processes.filter(|process| {
        let command = fs::read_to_string(process.join("cmdline")).unwrap_or_default();
        command.starts_with("/shardwright\0serve") && arguments.iter().all(|argument| command.contains(argument))
    });
    fs::read_to_string(given.next().unwrap().join(file)).unwrap()
}

#[test]
fn a_sharded_gpu_model_answers_survives_edits_and_is_deleted_whole() {
    let (testenv, repo) = serving_scene("gpu", 2);
    testenv.kubectl("create service clusterip shardwright --tcp 80");
    let model = testenv.apply("tiny", &repo, with(simulated(""), json!({"shards": 2})));
    let on_cpu = testenv.apply("reference", &repo, json!({"device": "cpu"}));
    model.becomes("Ready=True", "Serving");
    on_cpu.becomes("Ready=True", "Serving");
    let expected = continuation(&on_cpu, &repo);
    assert_eq!(continuation(&model, "tiny"), expected);

    let of_sharded = |file| process_file(&[&repo, "cuda"], file);
    assert!(of_sharded("environ").contains("HF_HOME=") && !of_sharded("environ").contains("SHARDWRIGHT_PORT"));
    let shared_memory = of_sharded("mounts").lines().rfind(|mount| mount.contains(" /dev/shm ")).unwrap().to_owned();
    assert!(shared_memory.contains("tmpfs") && !shared_memory.contains("size=65536k"), "{shared_memory}");
    testenv.kubectl("delete service shardwright");
    assert_mentions(&model.request("/metrics", None).unwrap(), "\nshardwright_gpu_memory_used_bytes");
    let pod = || model.pods()[0]["metadata"]["uid"].take();
    let first_pod = pod();

    model.edit(json!({"shards": 4}));
    model.becomes("Planned=False", "InsufficientGpuMemory");
    model.becomes("Ready=True", "Serving");
    assert_eq!(continuation(&model, "tiny"), expected);
    assert_eq!(pod(), first_pod);

    // The new pod needs the two GPUs that the first one holds.
    model.edit(json!({"shards": 2, "servedModelNames": ["renamed"]}));
    model.becomes("Ready=True", "Serving");
    assert_ne!(pod(), first_pod);
    assert_eq!(continuation(&model, "renamed"), expected);

    testenv.kubectl("delete imodel --all");
    eventually("nothing is left", || testenv.workloads().is_empty().then_some(()));
}

/// The cluster hands out only IPv4 addresses, but each pod also has the link-local IPv6 address that its MAC gives.
fn link_local_address(testenv: &TestEnv, pod: &Value) -> String {
    let neighbours =
        testenv.cluster.run(&format!("ip -json neighbour show {}", pod["status"]["podIP"].as_str().unwrap()));
    let neighbour = serde_json::from_str::<Value>(&neighbours).unwrap()[0].take();
    let mac = neighbour["lladdr"].as_str().unwrap().split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap());
    let [a, b, c, d, e, f] = Vec::from_iter(mac)[..] else { panic!("{neighbour}") };
    let address = Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
    format!("[{address}%25{}]", neighbour["dev"].as_str().unwrap())
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_model_and_the_operator_answer_over_ipv6_too() {
    let (testenv, repo) = serving_scene("ipv6", 0);
    let model = testenv.apply("tiny", &repo, json!({"device": "cpu"}));
    model.becomes("Ready=True", "Serving");
    let operator = testenv.get(&format!("pods -n {OPERATOR_NAMESPACE}"))["items"][0].take();
    for (pod, port) in [(&model.pods()[0], 8000), (&operator, 8080)] {
        let url = format!("http://{}:{port}/readyz", link_local_address(&testenv, pod));
        eventually("the pod answers over IPv6", || testenv.cluster.curl(&url, None).ok());
    }
}

#[test]
fn an_embedder_with_a_causal_architecture_is_planned_as_one_and_embeds() {
    let testenv = TestEnv::new("embedding");
    testenv.cluster.pack_runtime();
    let folder = testenv.cluster.scratch_folder();
    embedder("qwen3").write(&folder);
    testenv.cluster.hub.publish("embedding/tiny", folder).unwrap();
    let model = testenv.apply("tiny", "embedding/tiny", json!({"device": "cpu"}));
    model.becomes("Ready=True", "Serving");
    let plan = model.plan();
    let planned = json!([plan["task"], plan["kvCacheTokens"], plan["maxContextTokens"]]);
    assert_eq!(planned, json!(["embed", 0, MAX_SEQ_LENGTH]));

    let mut answer = model.post("/v1/embeddings", json!({"model": "tiny", "input": ["Once upon a time", "The end"]}));
    let [first, second] =
        [0, 1].map(|index| serde_json::from_value::<Vec<f64>>(answer["data"][index]["embedding"].take()).unwrap());
    let dot = |other: &[f64]| first.iter().zip(other).map(|(a, b)| a * b).sum::<f64>();
    assert!((dot(&first) - 1.0).abs() < 1e-3 && dot(&second) < 0.999, "{first:?} {second:?}");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_pod_whose_warmup_fails_gets_no_traffic_and_the_resource_says_why() {
    let (testenv, repo) = serving_scene("warmup", 2);
    let model = testenv.apply("tiny", &repo, with(simulated("wrong-result:1"), json!({"shards": 2})));

    let cause = model.becomes("Degraded=True", "RuntimeFailed");
    assert_mentions(&cause, "warmup");
    assert_mentions(&cause, "rank 1");
    model.becomes("Ready=False", "RuntimeFailed");
    assert_mentions(&model.event("RuntimeFailed"), "warmup");
    assert_eq!(testenv.kubectl("get events -o name --field-selector reason=Serving"), "");
    let endpoints = testenv.get("endpointslices")["items"][0]["endpoints"].take();
    assert_eq!(endpoints[0]["conditions"]["ready"], false);
    assert!(model.request("/livez", None).is_err());
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn smollm2_chats_from_a_cpu_pod() {
    const REPO: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
    let fetched = Command::new(built("fetch-model")).arg(REPO).output().unwrap();
    assert!(fetched.status.success(), "{}", String::from_utf8_lossy(&fetched.stderr));
    let testenv = TestEnv::new("cpu");
    testenv.cluster.pack_runtime();
    testenv.cluster.hub.publish(REPO, String::from_utf8(fetched.stdout).unwrap().trim()).unwrap();

    testenv.kubectl("apply -f examples/cpu.yaml");
    testenv.kubectl("wait imodel/smollm --for condition=Ready --timeout 3m");
    let question = json!({"role": "user", "content": "What is the capital of France?"});
    let request = json!({"model": "smollm", "messages": [question], "max_tokens": 16, "temperature": 0});
    let answer = testenv.model("smollm").post("/v1/chat/completions", request);
    assert_mentions(answer["choices"][0]["message"]["content"].as_str().unwrap(), "Paris");
}

#[test]
fn a_pod_gets_its_token_and_its_api_key_from_secrets_shows_neither_and_follows_a_new_key() {
    takes_keys_from_secrets("secrets", true);
}

#[test]
#[ignore = "waits for the kubelet's next periodic sync"]
fn a_new_api_key_takes_effect_with_no_other_change() {
    takes_keys_from_secrets("rotation", false);
}

/// With `hurry`, the pod is annotated, which makes the kubelet update its volumes at once.
fn takes_keys_from_secrets(namespace: &'static str, hurry: bool) {
    let (testenv, repo) = serving_scene(namespace, 0);
    testenv.cluster.hub.gate(&repo, "hf_made_up");
    // As `--from-file` leaves it, with a line break.
    let data = json!({"token": "hf_made_up\n", "key": "sk_made_up"});
    testenv.create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": data}));
    let source = json!({"huggingFace": {"tokenSecretRef": {"name": "keys"}}});
    let fields = json!({"device": "cpu", "model": source, "apiKeySecretRef": {"name": "keys", "key": "key"}});
    let model = testenv.apply("tiny", &repo, fields);
    model.becomes("Ready=True", "Serving");

    eventually("the Service forwards", || model.request("/metrics", None).ok());
    assert_mentions(&model.request("/v1/models", None).unwrap_err(), "401");
    let with_key = |key| testenv.cluster.curl(&format!("--oauth2-bearer {key} {}", model.url("/v1/models")), None);
    assert_mentions(&with_key("sk_other").unwrap_err(), "401");
    assert_mentions(&with_key("sk_made_up").unwrap(), &repo);

    if !hurry {
        // Lets the syncs that follow a pod's start go by.
        std::thread::sleep(Duration::from_secs(10));
    }
    let (pods, start) = (model.pod_names(), Instant::now());
    testenv.kubectl(r#"patch secret/keys -p {"stringData":{"key":"sk_made_up_later"}}"#);
    eventually("the new key works", || {
        if hurry {
            testenv.kubectl(&format!("annotate pods --all --overwrite rotated={}", start.elapsed().as_secs()));
        }
        with_key("sk_made_up_later").ok()
    });
    println!("the new key worked after {:?}", start.elapsed());
    assert_mentions(&with_key("sk_made_up").unwrap_err(), "401");
    assert_eq!(model.pod_names(), pods);
    assert_eq!(model.pods()[0]["status"]["containerStatuses"][0]["restartCount"], 0);
    let shown =
        testenv.kubectl("logs deployment/tiny") + &testenv.kubectl("get imodel,deployments,pods,events -o yaml");
    assert!(!shown.contains("_made_up"));
}

/// The download advances by a byte at a time, each after a silence of `pause` seconds. Returns the counts of bytes
/// that the status showed meanwhile.
fn survives_a_slow_download(namespace: &'static str, pause: u64, pauses: u64) -> BTreeSet<u64> {
    let (testenv, repo) = serving_scene(namespace, 0);
    (0..pauses).for_each(|_| testenv.cluster.hub.inject("model.safetensors", Fault::StallAfter(1)));
    let timeout = json!({"name": "HF_HUB_DOWNLOAD_TIMEOUT", "value": pause.to_string()});
    let (model, started) = (testenv.apply("tiny", &repo, json!({"device": "cpu", "env": [timeout]})), Instant::now());

    let address = eventually("the pod runs", || model.pods().first()?["status"]["podIP"].as_str().map(str::to_owned));
    let probe = |path| testenv.cluster.curl(&format!("http://{address}:8000{path}"), None);
    eventually("the liveness probe is answered", || probe("/livez").ok());
    let mut shown = BTreeSet::new();
    eventually("a ready replica, and no download", || {
        let status = model.status();
        shown.extend(status["download"]["doneBytes"].as_u64());
        (status["readyReplicas"] == 1 && status["download"].is_null()).then_some(())
    });
    model.becomes("Ready=True", "Serving");
    assert!(started.elapsed() > Duration::from_secs(pause * pauses));
    let pod = &model.pods()[0];
    assert!(pod["spec"]["containers"][0]["startupProbe"].is_null());
    assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
    shown
}

#[test]
fn a_pod_is_not_killed_while_it_loads() {
    survives_a_slow_download("slow", 2, 2);
}

#[test]
#[ignore = "outlasts the minute for which the liveness probe may fail"]
fn a_pod_is_not_killed_however_long_it_loads_and_the_status_follows_its_download() {
    let shown = survives_a_slow_download("slower", 15, 6);
    assert!(shown.range(1..=6).count() >= 3, "{shown:?}");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_chat_template_reaches_the_pod_as_it_was_written() {
    let (testenv, repo) = serving_scene("template", 0);
    let template = |start: &str| format!("{start} $(HOME) $$ {{{{ messages[0].content }}}}");
    let fields = json!({
        "device": "cpu", "toolCallParser": "hermes", "reasoningParser": "qwen3",
        "chatTemplate": {"inline": template("--inline")},
    });
    let model = testenv.apply("tiny", &repo, fields);
    let assert_prompt_starts_with = |start: &str| {
        model.becomes("Ready=True", "Serving");
        let tokens = |request| model.post("/tokenize", request)["tokens"].take();
        assert_eq!(
            tokens(json!({"messages": [{"role": "user", "content": "hi"}]})),
            tokens(json!({"prompt": format!("{start} $(HOME) $$ hi"), "add_special_tokens": false}))
        );
    };
    assert_prompt_starts_with("--inline");
    let first_pod = model.pod_names().remove(0);

    model.edit(json!({"chatTemplate": {"inline": null, "configMapKeyRef": {"name": "templates", "key": "chat"}}}));
    assert_mentions(&model.becomes("Planned=False", "ReferenceNotFound"), "templates");
    testenv.create(json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "templates"},
        "data": {"chat": template("mapped")},
    }));
    // The Service still reaches a terminating pod for a moment.
    testenv.kubectl(&format!("wait pod/{first_pod} --for delete --timeout 3m"));
    assert_prompt_starts_with("mapped");
}
