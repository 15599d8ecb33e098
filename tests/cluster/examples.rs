//! The files in examples/, against the API server and what the pods really export.

use std::fs;

use mlua::Lua;
use serde_json::{Value, json};
use shardwright_cluster::{OPERATOR_NAMESPACE, TestEnv, assert_mentions, eventually, repository};

use crate::{continuation, serving_scene};

fn example(name: &str) -> String {
    fs::read_to_string(repository().join("examples").join(name)).unwrap()
}

/// As JSON, with no need of its definition.
fn parsed(testenv: &TestEnv, name: &str) -> Value {
    serde_json::from_str(&testenv.kubectl(&format!("label --local -f examples/{name} read=yes -o json"))).unwrap()
}

fn lua(value: &Value) -> String {
    let table = |entries: Vec<String>| format!("{{{}}}", entries.join(", "));
    match value {
        Value::Object(fields) => {
            table(fields.iter().map(|(name, field)| format!("[{name:?}] = {}", lua(field))).collect())
        }
        Value::Array(items) => table(items.iter().map(lua).collect()),
        Value::Null => "nil".to_owned(),
        other => other.to_string(),
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_autoscalers_and_the_route_reach_the_model_that_they_name() {
    let testenv = TestEnv::new("autoscaled");
    testenv.cluster.publish_known_config("meta-llama/Llama-2-70b-chat-hf", "llama-2-70b");
    testenv.add_a10g_node("gpu", 8);
    testenv.kubectl("apply -f examples/inferencemodel.yaml -f examples/hpa.yaml");
    testenv.kubectl("apply -f examples/production.yaml -f examples/gateway.yaml --dry-run=server");
    let model = testenv.model("llama");
    model.scheduled_on("gpu");

    // There is no metrics API here, but the real controller also acts on its bounds.
    testenv.kubectl(r#"patch hpa/llama -p {"spec":{"minReplicas":3}}"#);
    eventually("the HPA has scaled the model", || (model.status()["replicas"] == 3).then_some(()));
    let selector = testenv.get("imodel/llama --subresource scale")["status"]["selector"].take();
    assert_eq!(testenv.kubectl(&format!("get pods -o name -l {}", selector.as_str().unwrap())).lines().count(), 3);

    assert_eq!(
        parsed(&testenv, "keda.yaml")["spec"]["scaleTargetRef"],
        testenv.get("hpa/llama")["spec"]["scaleTargetRef"]
    );
    let backend = parsed(&testenv, "httproute.yaml")["spec"]["rules"][0]["backendRefs"][0].take();
    assert_eq!(
        testenv.get(&format!("service/{}", backend["name"].as_str().unwrap()))["spec"]["ports"][0]["port"],
        backend["port"]
    );
}

/// The fields that size a published model of BART's kind.
fn bart_like(
    family: &str,
    [vocabulary, width, heads, encoder_layers, decoder_layers, inner, positions]: [u32; 7],
) -> Value {
    json!({
        "architectures": [format!("{family}ForConditionalGeneration")], "vocab_size": vocabulary, "d_model": width,
        "encoder_layers": encoder_layers, "encoder_attention_heads": heads, "encoder_ffn_dim": inner,
        "decoder_layers": decoder_layers, "decoder_attention_heads": heads, "decoder_ffn_dim": inner,
        "max_position_embeddings": positions,
    })
}

fn mini_lm(architecture: &str) -> Value {
    json!({
        "architectures": [architecture], "vocab_size": 30522, "hidden_size": 384, "num_attention_heads": 12,
        "num_hidden_layers": 6, "intermediate_size": 1536, "max_position_embeddings": 512, "id2label": {"0": "LABEL_0"},
    })
}

#[test]
fn the_encoder_decoder_models_the_embedder_and_the_reranker_are_planned_as_they_say() {
    let testenv = TestEnv::new("tasks");
    testenv.add_a10g_node("gpu", 8);
    for (file, config, task, shards) in [
        ("beam-chat.yaml", bart_like("Blenderbot", [8008, 2560, 32, 2, 24, 10240, 128]), "generate", 4),
        ("summaries.yaml", bart_like("Bart", [50264, 1024, 16, 12, 12, 4096, 1024]), "generate", 1),
        ("translation.yaml", bart_like("M2M100", [128112, 1024, 16, 24, 24, 8192, 1024]), "generate", 2),
        ("embedder.yaml", mini_lm("BertModel"), "embed", 1),
        ("reranker.yaml", mini_lm("BertForSequenceClassification"), "rerank", 1),
    ] {
        let mut manifest = parsed(&testenv, file);
        let repo = manifest["spec"]["model"]["huggingFace"]["repo"].as_str().unwrap();
        testenv.cluster.publish_config(repo, &config.to_string());
        // The stand-in has no weights for a pod to load.
        manifest["spec"]["replicas"] = 0.into();
        testenv.create(manifest.clone());
        let model = testenv.model(manifest["metadata"]["name"].as_str().unwrap());
        model.becomes("Planned=True", "Fits");
        let plan = model.plan();
        assert_eq!((&plan["task"], &plan["shards"]), (&json!(task), &json!(shards)), "{plan}");
        assert_eq!(plan["kvCacheTokens"] == 0, task != "generate", "{plan}");
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn argo_cd_sees_each_state_and_every_metric_that_an_example_names_exists() {
    let (testenv, repo) = serving_scene("observed", 0);
    let script = example("argocd-health.yaml").split_once("InferenceModel: |").unwrap().1.to_owned();
    let health = |object: Value| -> String {
        let interpreter = Lua::new();
        let result: mlua::Table = interpreter.load(format!("obj = {}\n{script}", lua(&object))).eval().unwrap();
        result.get("status").unwrap()
    };
    let live = || health(testenv.get("imodel/tiny"));
    assert_eq!(health(json!({"metadata": {"generation": 1}})), "Progressing");

    let model = testenv.apply("tiny", &repo, json!({"device": "cpu", "replicas": 0}));
    model.becomes("Progressing=False", "ScaledToZero");
    assert_eq!(live(), "Healthy");
    model.edit(json!({"replicas": 1, "nodeSelector": {"zone": "none"}}));
    model.becomes("Reconciling=True", "Unschedulable");
    assert_eq!(live(), "Progressing");
    model.edit(json!({"nodeSelector": null}));
    model.becomes("Progressing=False", "Complete");
    assert_eq!(live(), "Healthy");
    model.edit(json!({"maxContextTokens": 1_000_000}));
    model.becomes("Stalled=True", "InvalidSpec");
    assert_eq!(live(), "Degraded");

    continuation(&model, "tiny");
    let operator = testenv.get(&format!("pods -n {OPERATOR_NAMESPACE}"))["items"][0]["status"]["podIP"].take();
    let exported = model.request("/metrics", None).unwrap()
        + &testenv.cluster.curl(&format!("http://{}:8080/metrics", operator.as_str().unwrap()), None).unwrap();
    serde_json::from_str::<Value>(&example("grafana-dashboard.json")).unwrap();
    let texts = ["grafana-dashboard.json", "hpa.yaml", "keda.yaml"].map(example).concat();
    let words = texts.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    // A CPU pod has no GPU to report on. The sharded model's test looks for that one.
    for metric in words.filter(|word| word.starts_with("shardwright_") && !word.contains("_gpu_")) {
        assert_mentions(&exported, &format!("\n{metric}"));
    }
}
