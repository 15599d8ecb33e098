//! `spec.speculation`, on pods that really speculate.

use std::fs;

use serde_json::{Value, json};
use shardwright_cluster::{Cluster, Model, TestEnv, assert_mentions, built, in_network, manifest, repository};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::stores::{PASSWORD, S3, USER};

use crate::{continuation, serving_scene, tiny_model, with};

fn drafting(source: Value) -> Value {
    json!({"device": "cpu", "speculation": {"method": "draft", "model": source}})
}

fn on_hub(repo: &str) -> Value {
    json!({"huggingFace": {"repo": repo}})
}

/// Returns the commit.
fn publish(testenv: &TestEnv, repo: &str, draft: TinyModel) -> String {
    let folder = testenv.cluster.scratch_folder();
    draft.write(&folder);
    testenv.cluster.hub.publish(repo, folder).unwrap()
}

/// What `/info` says of speculation, once the model has answered a request.
fn served_speculation(testenv: &TestEnv, model: &Model) -> Value {
    model.becomes("Progressing=False", "Complete");
    continuation(model, "tiny");
    // For a moment, the Service may still lead to the pod that was replaced.
    let url = format!("http://{}:8000/info", model.pods()[0]["status"]["podIP"].as_str().unwrap());
    serde_json::from_str::<Value>(&testenv.cluster.curl(&url, None).unwrap()).unwrap()["speculation"].take()
}

fn explain(testenv: &TestEnv, spec: Value, flags: &str) -> String {
    let file = testenv.cluster.scratch_folder().join("model.json");
    fs::write(&file, manifest("tiny", spec).to_string()).unwrap();
    let (program, hub) = (built("shardwright-operator"), testenv.cluster.hub.endpoint());
    let line = format!("{} explain -n {} -f {} {flags}", program.display(), testenv.namespace, file.display());
    let output = testenv.cluster.command(line.trim_end()).env("HF_ENDPOINT", hub).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn a_draft_that_does_not_match_gets_no_pod_and_one_that_does_is_served() {
    let (testenv, repo) = serving_scene("speculation", 0);
    publish(&testenv, "speculation/alien", TinyModel::default().with("vocab_size", 400));
    let model = testenv.apply("tiny", &repo, drafting(on_hub("speculation/alien")));
    let refusal = model.becomes("Planned=False", "InvalidSpec");
    assert_mentions(&refusal, "speculation.model (speculation/alien) does not suit the model");
    assert_mentions(&refusal, "another vocabulary");
    assert_eq!(testenv.workloads(), "");

    let commit = publish(&testenv, "speculation/draft", TinyModel::default().blurred());
    model.edit(drafting(on_hub("speculation/draft")));
    let served = served_speculation(&testenv, &model);
    assert_eq!((&served["method"], &served["active"]), (&json!("draft"), &json!(true)));
    assert_mentions(&served.to_string(), &commit);
    assert_eq!(model.plan()["speculation"]["draftCommit"], commit);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_schema_refuses_a_malformed_speculation_and_the_example_is_planned() {
    let testenv = TestEnv::new("speculation-example");
    let cached = json!({"huggingFace": {"repo": "a/b", "cache": {"claimName": "hub"}}});
    for (speculation, words) in [
        (json!({"method": "draft"}), "need a model"),
        (json!({"method": "eagle3"}), "need a model"),
        (json!({"method": "mtp", "model": on_hub("a/b")}), "only the methods draft and eagle3"),
        (json!({"method": "draft", "model": cached}), "no cache of its own"),
        (json!({"method": "draft", "model": {}}), "exactly one of"),
        (json!({"method": "ngram", "numSpeculativeTokens": 16}), "less than or equal to 15"),
        (json!({"method": "medusa"}), "Unsupported value"),
    ] {
        assert_mentions(&testenv.try_apply("m", "a/b", json!({"speculation": speculation})).err().expect(words), words);
    }

    let llama_1b = json!({
        "architectures": ["LlamaForCausalLM"], "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": true,
        "max_position_embeddings": 131_072,
    });
    testenv.cluster.publish_known_config("meta-llama/Llama-3.3-70B-Instruct", "llama-3.3-70b");
    testenv.cluster.publish_config("meta-llama/Llama-3.2-1B-Instruct", &llama_1b.to_string());
    testenv.add_a10g_node("gpu", 8);
    testenv.kubectl("create secret generic hf --from-literal token=hf_made_up");
    testenv.kubectl("apply -f examples/speculation.yaml");
    let verdict = testenv.model("llama-70b").becomes("Planned=True", "Fits");
    assert_mentions(&verdict, "It speculates by draft, up to 5 tokens ahead.");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_gated_draft_is_added_pinned_and_rolled_back_if_its_pod_fails() {
    let (testenv, repo) = serving_scene("gated-draft", 0);
    let first = publish(&testenv, "gated-draft/draft", TinyModel::default());
    testenv.cluster.hub.gate("gated-draft/draft", "hf_made_up");
    let model = testenv.apply("tiny", &repo, json!({"device": "cpu"}));
    assert_eq!(served_speculation(&testenv, &model), Value::Null);
    let pods = model.pod_names();

    model.edit(drafting(on_hub("gated-draft/draft")));
    let denied = model.becomes("Planned=False", "ModelAccessDenied");
    assert_mentions(&denied, "The draft model (speculation.model): ");
    assert_mentions(&denied, "speculation.model.huggingFace.tokenSecretRef");
    model.edit(drafting(json!({"huggingFace": {"tokenSecretRef": {"name": "hub"}}})));
    assert_mentions(&model.becomes("Planned=False", "ModelAccessDenied"), "but speculation.model names it");
    assert_eq!(model.pod_names(), pods);
    testenv.kubectl("create secret generic hub --from-literal token=hf_made_up");
    model.becomes("Planned=True", "Fits");
    assert_mentions(&served_speculation(&testenv, &model).to_string(), &first);

    publish(&testenv, "gated-draft/draft", TinyModel::default().blurred());
    let mut edited = testenv.get("imodel/tiny")["spec"].take();
    edited["speculation"]["numSpeculativeTokens"] = 2.into();
    assert_mentions(&explain(&testenv, edited.clone(), ""), "plan.speculation.numSpeculativeTokens: 7 → 2");
    model.edit(edited);
    assert_mentions(&served_speculation(&testenv, &model).to_string(), &first);

    // Only a pod reads the tokenizers.
    let mut other_tokens = TinyModel::default();
    let vocab = &mut other_tokens.tokenizer["model"]["vocab"];
    (vocab["a"], vocab["b"]) = (vocab["b"].clone(), vocab["a"].clone());
    publish(&testenv, "gated-draft/other", other_tokens);
    model.edit(drafting(on_hub("gated-draft/other")));
    assert_mentions(&model.becomes("Planned=False", "RolledBack"), "another vocabulary");
    assert_eq!(model.plan()["speculation"]["draftCommit"], first);

    model.edit(json!({"speculation": {"method": "ngram", "model": null}}));
    assert_eq!(served_speculation(&testenv, &model)["method"], "ngram");
    assert_eq!(model.status()["draftSource"], Value::Null);
    let shown = testenv.kubectl("get imodel,deployments,pods,events -o yaml") + &testenv.operator_log();
    assert!(!shown.contains("hf_made_up"));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_draft_and_a_head_on_the_models_claim_are_read_by_a_job() {
    let testenv = TestEnv::new("draft-volume");
    let root = testenv.cluster.scratch_folder();
    for name in ["tiny", "draft"] {
        fs::rename(tiny_model(&testenv), root.join(name)).unwrap();
    }
    testenv.add_claim("models", "ReadWriteOnce", "node-0", &root);
    let on = |claim: &str, path: &str| json!({"volume": {"claimName": claim, "path": path}});
    let spec = |draft| with(drafting(draft), json!({"model": on("models", "tiny")}));

    let model = testenv.try_apply_spec("tiny", spec(on("absent", "draft"))).unwrap();
    let missing = model.becomes("Planned=False", "ModelNotFound");
    assert_mentions(&missing, "The draft model (speculation.model): PersistentVolumeClaim absent");
    model.edit(spec(on("models", "absent")));
    assert_mentions(&model.becomes("Planned=False", "ModelNotFound"), "Check speculation.model.volume.path");
    assert_mentions(&explain(&testenv, spec(on("models", "draft")), ""), "--draft-model-folder");
    let folder = format!("--draft-model-folder {}", root.join("draft").display());
    assert_mentions(&explain(&testenv, spec(on("models", "draft")), &folder), "It speculates by draft");
    model.edit(spec(on("models", "draft")));
    assert_mentions(&served_speculation(&testenv, &model).to_string(), "/draft/draft");

    // As Speculators saves one, which is no model on its own.
    let llama = fs::read_to_string(repository().join("planner/tests/configs/llama-3.1-8b.json")).unwrap();
    let layer = with(serde_json::from_str(&llama).unwrap(), json!({"num_hidden_layers": 1}));
    let head = json!({"draft_vocab_size": 32_000, "transformer_layer_config": layer});
    fs::create_dir(root.join("head")).unwrap();
    fs::write(root.join("head/config.json"), head.to_string()).unwrap();
    fs::write(root.join("head/model.safetensors"), "").unwrap();
    testenv.cluster.publish_config("draft-volume/llama", &llama);
    let speculation = json!({"method": "eagle3", "model": on("models", "head")});
    let fields = json!({"device": "cpu", "replicas": 0, "maxContextTokens": 64, "speculation": speculation});
    let llama = testenv.apply("llama", "draft-volume/llama", fields);
    assert_mentions(&llama.becomes("Planned=True", "Fits"), "It speculates by eagle3");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_draft_in_s3_is_fetched_with_its_own_keys() {
    Cluster::shared().pack_runtime();
    in_network(|| {
        let (testenv, repo) = serving_scene("stored-draft", 0);
        let s3 = S3::start("10.200.0.1", None);
        let keys = format!("--from-literal AWS_ACCESS_KEY_ID={USER} --from-literal AWS_SECRET_ACCESS_KEY={PASSWORD}");
        testenv.kubectl(&format!("create secret generic s3 {keys}"));
        let uri = s3.upload(TinyModel::default().in_folder().path(), "draft");
        let source = json!({"s3": {"uri": uri, "endpoint": s3.endpoint, "credentialsSecretRef": {"name": "s3"}}});
        let model = testenv.apply("tiny", &repo, drafting(source));
        let served = served_speculation(&testenv, &model).to_string();
        assert_mentions(&served, model.plan()["speculation"]["draftCommit"].as_str().unwrap());
    });
}
