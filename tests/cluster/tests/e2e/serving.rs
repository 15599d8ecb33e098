//! Pods that really run: on the CPU, and on GPUs of the simulated driver.

use std::process::Command;

use serde_json::{Value, json};
use shardwright_e2e::{Model, Scene, assert_mentions, built, eventually};
use shardwright_tests::checkpoint::TinyModel;

const TINY: &str = "serving/tiny";

/// The node that has a kubelet has two A10Gs, and the hub a small model.
fn two_gpus(namespace: &'static str) -> Scene {
    let scene = Scene::new(namespace);
    scene.cluster.pack_runtime();
    scene.add_a10g_node("node-0", 2);
    let folder = scene.cluster.scratch_folder();
    TinyModel::default().write(&folder);
    scene.cluster.hub.publish(TINY, folder).unwrap();
    scene
}

fn on_both_gpus() -> Value {
    json!({
        "shards": 2,
        "maxContextTokens": 64,
        "batch": {"maxTokens": 16, "maxSequences": 4},
        "env": [{"name": "GPUSIM_DEVICES", "value": "2xA10G"}],
    })
}

fn continuation(model: &Model, served_name: &str) -> Value {
    let request = json!({"model": served_name, "prompt": "Once upon a time", "max_tokens": 4, "temperature": 0});
    let mut answer = model.post("/v1/completions", request);
    assert_eq!(answer["usage"]["completion_tokens"], 4, "{answer}");
    answer["choices"][0]["text"].take()
}

#[test]
fn a_sharded_gpu_model_answers_survives_edits_and_is_deleted_whole() {
    let scene = two_gpus("gpu");
    let model = scene.apply("tiny", TINY, on_both_gpus());
    let on_cpu = scene.apply("reference", TINY, json!({"device": "cpu"}));
    model.becomes("Ready=True", "Serving");
    on_cpu.becomes("Ready=True", "Serving");
    let expected = continuation(&on_cpu, TINY);
    assert_eq!(continuation(&model, "tiny"), expected);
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

    scene.kubectl("delete imodel --all");
    eventually("nothing is left", || scene.workloads().is_empty().then_some(()));
}

#[test]
fn a_pod_whose_warmup_fails_gets_no_traffic_and_the_resource_says_why() {
    let scene = two_gpus("warmup");
    let mut fields = on_both_gpus();
    fields["env"].as_array_mut().unwrap().push(json!({"name": "GPUSIM_FAULT", "value": "wrong-result:1"}));
    let model = scene.apply("tiny", TINY, fields);

    let cause = model.becomes("Degraded=True", "RuntimeFailed");
    assert_mentions(&cause, "warmup");
    assert_mentions(&cause, "rank 1");
    model.becomes("Ready=False", "RuntimeFailed");
    assert_mentions(&model.event("RuntimeFailed"), "warmup");
    assert_eq!(scene.kubectl("get events -o name --field-selector reason=Serving"), "");
    let endpoints = scene.get("endpointslices")["items"][0]["endpoints"].take();
    assert_eq!(endpoints[0]["conditions"]["ready"], false);
    assert!(model.request("/livez", None).is_err());
}

#[test]
fn smollm2_chats_from_a_cpu_pod() {
    const REPO: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
    let fetched = Command::new(built("fetch-model")).arg(REPO).output().unwrap();
    assert!(fetched.status.success(), "{}", String::from_utf8_lossy(&fetched.stderr));
    let scene = Scene::new("cpu");
    scene.cluster.pack_runtime();
    scene.cluster.hub.publish(REPO, String::from_utf8(fetched.stdout).unwrap().trim()).unwrap();

    scene.kubectl("apply -f examples/cpu.yaml");
    scene.kubectl("wait imodel/smollm --for condition=Ready --timeout 3m");
    let question = json!({"role": "user", "content": "What is the capital of France?"});
    let request = json!({"model": "smollm", "messages": [question], "max_tokens": 16, "temperature": 0});
    let answer = scene.model("smollm").post("/v1/chat/completions", request);
    assert_mentions(answer["choices"][0]["message"]["content"].as_str().unwrap(), "Paris");
}

#[test]
fn a_pod_downloads_a_gated_model_with_the_token_from_the_secret() {
    let scene = Scene::new("gated-pod");
    scene.cluster.pack_runtime();
    let folder = scene.cluster.scratch_folder();
    TinyModel::default().write(&folder);
    scene.cluster.hub.publish("serving/gated", folder).unwrap();
    scene.cluster.hub.gate("serving/gated", "hf_made_up");
    // As `--from-file` leaves it, with a line break.
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "hf"}, "stringData": {"token": "hf_made_up\n"},
    });
    scene.try_kubectl("create -f -", &secret).unwrap();

    let fields = json!({"device": "cpu", "model": {"huggingFace": {"tokenSecretRef": {"name": "hf"}}}});
    scene.apply("tiny", "serving/gated", fields).becomes("Ready=True", "Serving");
    assert!(!scene.kubectl("logs deployment/tiny").contains("hf_made_up"));
}
