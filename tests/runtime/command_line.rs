//! What the flags and variables of vLLM and TGI do to a server. The binary's unit tests show how they are read.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use clap::ValueEnum;
use serde_json::json;
use shardwright_hub_standin::StandIn;
use shardwright_tests::binary;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::families::family;
use shardwright_tests::quantized::quantized;
use shardwright_tests::reference::{Agreement, cases};
use shardwright_tests::server::{Server, serve};
use shardwright_text::{ReasoningFormat, ToolFormat};
use tempfile::TempDir;

use crate::{TEXT, TOLERANCE, assert_mentions};

const REPO: &str = "test/tiny";

/// The exit code and the output of `shardwright plan`, with only these variables.
fn plan(flags: &str, variables: &[(&str, &str)]) -> (i32, String) {
    let mut command = Command::new(binary("shardwright"));
    command.args(["plan", "--gpu-type", "H100", "--gpus-per-node", "2"]).args(flags.split(' '));
    let output = command.env_clear().envs(variables.iter().copied()).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn the_keys_of_vllm_and_tgi_are_enforced() {
    let folder = TinyModel::default().in_folder();
    let status = |server: &Server, key: &str| {
        server.send_with(&[("authorization", &format!("Bearer {key}"))], TEXT, json!({"prompt": "a"})).status()
    };
    for variable in ["VLLM_API_KEY", "API_KEY"] {
        let server = serve(folder.path(), "").env(variable, "s3cret").ready();
        assert_eq!([status(&server, "s3cret"), status(&server, "other")], [200, 401]);
        assert_eq!(server.get("/v1/models").0, 401);
        assert!(server.log().contains(variable) && !server.log().contains("s3cret"), "{}", server.log());
    }
    let server = serve(folder.path(), "--api-key one two").env("API_KEY", "three").ready();
    assert_eq!(["one", "two", "three"].map(|key| status(&server, key)), [200, 200, 401]);
}

#[test]
fn a_command_line_of_vllm_serves() {
    let folder = TinyModel::default().in_folder();
    let flags = "-tp 2 --max-model-len 0.1k --max_num_seqs 3 --served-model-name a b --trust-remote-code";
    let server = serve(folder.path(), flags).ready();
    let plan = &server.get("/info").1["plan"];
    assert_eq!([&plan["shards"], &plan["maxContextTokens"], &plan["maxBatchSequences"]], [2, 100, 3]);
    assert_eq!(server.get("/v1/models").1["data"][1]["id"], "b");
    assert_mentions(&server.log(), &["--trust-remote-code changes nothing"]);
}

#[test]
fn the_weights_are_converted_to_the_dtype_that_is_asked_for() {
    let folder = TinyModel::default().in_folder();
    for (flag, name) in [("half", "f16"), ("bfloat16", "bf16")] {
        let server = serve(folder.path(), &format!("--dtype {flag}")).ready();
        assert_eq!(server.get("/info").1["plan"]["dtype"], name);
        Agreement::batched(&server, &cases("tiny")).assert_within(TOLERANCE, 50);
    }
    let gemma = family("gemma3").with("model_type", "gemma3_text").in_folder();
    assert_mentions(&serve(gemma.path(), "--dtype float16").refusal(), &["--dtype float16", "bfloat16"]);
}

#[test]
fn a_quantization_method_must_be_the_checkpoints() {
    let (awq, plain) = (quantized("awq").in_folder(), TinyModel::default().in_folder());
    for (folder, method, code, phrase) in [
        (&awq, "awq_marlin", 0, "int4) fits"),
        (&awq, "gptq", 2, "which is awq"),
        (&plain, "fp8", 2, "is not quantised"),
    ] {
        let (exit_code, output) = plan(&format!("--model {} -q {method}", folder.path().display()), &[]);
        assert!(exit_code == code && output.contains(phrase), "{method}: {output}");
    }
}

#[test]
fn a_chat_template_is_a_file_or_the_text_itself() {
    let folder = TinyModel::default().in_folder();
    let file = folder.path().join("own.jinja");
    fs::write(&file, "\u{feff}a\r\n{{ messages[0].content }}").unwrap();
    for (flag, prompt) in [(file.to_str().unwrap(), "a\nhi"), ("b{{messages[0].content}}", "bhi")] {
        let server = serve(folder.path(), &format!("--chat-template {flag}")).ready();
        let tokens = |request| server.reply("/tokenize", request)["tokens"].take();
        assert_eq!(
            tokens(json!({"messages": [{"role": "user", "content": "hi"}]})),
            tokens(json!({"prompt": prompt, "add_special_tokens": false}))
        );
    }
    let absent = "--chat-template absent.jinja";
    assert_mentions(&serve(folder.path(), absent).refusal(), &["--chat-template", "absent.jinja"]);
    assert_eq!(plan(&format!("{} {absent}", folder.path().display()), &[]).0, 2);
    assert_mentions(&serve(folder.path(), "--chat-template {%if%}").refusal(), &["chat template", "not valid"]);
}

#[test]
fn offline_a_model_is_served_from_the_cache_with_no_request() {
    let (hub, folder, cache) = (StandIn::start().unwrap(), TinyModel::default().in_folder(), TempDir::new().unwrap());
    let commit = hub.publish(REPO, folder.path()).unwrap();
    let in_cache = format!("--download-dir {}", cache.path().display());
    let online = || serve(REPO, &in_cache).env("HF_ENDPOINT", hub.endpoint());
    let offline = || online().env("HF_HUB_OFFLINE", "1");
    assert_mentions(&offline().refusal(), &["HF_HUB_OFFLINE", REPO, cache.path().to_str().unwrap()]);
    assert_eq!(hub.requests().len(), 0);

    drop(online().env("HF_HUB_OFFLINE", "0").ready());
    let (requests, cached) = (hub.requests().len(), cache.path().join("models--test--tiny"));
    // `hf download` leaves no record of the files that a model lacks.
    fs::remove_dir_all(cached.join(".no_exist")).unwrap();
    assert_eq!(offline().ready().get("/info").1["commit"], commit);
    let variables = [("HF_ENDPOINT", &*hub.endpoint()), ("TRANSFORMERS_OFFLINE", "True")];
    assert_eq!(plan(&format!("{REPO} {in_cache}"), &variables).0, 0);

    let snapshot = cached.join("snapshots").join(commit);
    fs::write(snapshot.join("tokenizer.json"), "{}").unwrap();
    assert_mentions(&offline().refusal(), &["tokenizer.json of test/tiny is damaged", "HF_HUB_OFFLINE"]);
    fs::remove_file(snapshot.join("model.safetensors")).unwrap();
    assert_mentions(&offline().refusal(), &["no model.safetensors", "in the cache", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.requests().len(), requests);
}

#[test]
fn the_resource_lists_the_parsers_that_the_runtime_has() {
    fn names<T: ValueEnum>() -> BTreeSet<String> {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        values.flat_map(|value| Vec::from_iter(value.get_name_and_aliases().map(String::from))).collect()
    }
    let definition = json!(shardwright_crds::definition());
    let fields = &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"];
    let listed = |field: &str| serde_json::from_value::<BTreeSet<String>>(fields[field]["enum"].clone()).unwrap();
    assert_eq!(listed("toolCallParser"), names::<ToolFormat>(), "edit crds/src/chat.rs, and run: make generate");
    assert_eq!(listed("reasoningParser"), names::<ReasoningFormat>(), "edit crds/src/chat.rs, and run: make generate");
}
