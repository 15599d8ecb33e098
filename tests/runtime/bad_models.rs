//! A model that cannot be served is refused with its cause.

use std::fs;
use std::path::Path;

use serde_json::json;
use shardwright_tests::checkpoint::{Dtype, TinyModel};
use shardwright_tests::server::serve;

use crate::assert_mentions;

const WEIGHTS: &str = "model.safetensors";

fn refusal(model: TinyModel, damage: impl FnOnce(&Path)) -> String {
    let folder = model.in_folder();
    damage(folder.path());
    serve(folder.path(), "--device cpu --shards 2").refusal()
}

fn with_file(name: &str, contents: impl AsRef<[u8]>) -> String {
    refusal(TinyModel::default(), |folder| fs::write(folder.join(name), contents).unwrap())
}

#[test]
fn a_damaged_weight_file() {
    let whole = fs::read(TinyModel::default().in_folder().path().join(WEIGHTS)).unwrap();
    for length in [0, 100, whole.len() - 1] {
        assert_mentions(&with_file(WEIGHTS, &whole[..length]), &[WEIGHTS, "truncated"]);
    }
    assert_mentions(&with_file(WEIGHTS, [&whole[..], b"x"].concat()), &["1 bytes more than its header"]);
    assert_mentions(&with_file(WEIGHTS, [&whole[..8], b"[", &whole[9..]].concat()), &["header is damaged"]);
    assert_mentions(&with_file(WEIGHTS, "<html>Sign in</html>"), &["not a safetensors file"]);
    assert_mentions(&with_file(WEIGHTS, "version https://git-lfs.github.com/spec/v1"), &["Git LFS pointer"]);
}

#[test]
fn weights_that_do_not_match_the_config() {
    let cases = [
        (TinyModel::default().with("intermediate_size", 256), "gate_proj.weight has shape [200, 96], not [256, 96]"),
        (TinyModel::default().with("num_hidden_layers", 3), "lacks tensor model.layers.2."),
        (TinyModel::default().with("num_hidden_layers", 1), "no place for tensor model.layers.1."),
        (TinyModel::llama3().with("tie_word_embeddings", false), "lacks tensor lm_head.weight"),
    ];
    for (model, cause) in cases {
        assert_mentions(&refusal(model, |_| ()), &["does not match config.json", cause]);
    }
    assert_mentions(&refusal(TinyModel { dtype: Dtype::I32, ..TinyModel::default() }, |_| ()), &["is I32"]);
}

#[test]
fn a_broken_set_of_files() {
    let sharded = || TinyModel { files: 2, ..TinyModel::default() };
    let missing = refusal(sharded(), |folder| fs::remove_file(folder.join("model-1.safetensors")).unwrap());
    assert_mentions(&missing, &["has no model-1.safetensors"]);
    let index = json!({"weight_map": {"a": "../elsewhere.safetensors"}}).to_string();
    let outside = refusal(sharded(), |folder| fs::write(folder.join("model.safetensors.index.json"), index).unwrap());
    assert_mentions(&outside, &["not a file of the model"]);
}

#[test]
fn an_adapter_or_pickled_weights() {
    let rename = |from: &'static str, to: &'static str| {
        move |folder: &Path| fs::rename(folder.join(from), folder.join(to)).unwrap()
    };
    assert_mentions(&refusal(TinyModel::default(), rename("config.json", "adapter_config.json")), &["only an adapter"]);
    assert_mentions(&refusal(TinyModel::default(), rename(WEIGHTS, "pytorch_model.bin")), &["pickled", "safetensors"]);
    assert_mentions(
        &refusal(TinyModel::default(), rename("tokenizer.json", "tokenizer.model")),
        &["no tokenizer.json"],
    );
}

#[test]
fn broken_json_or_a_broken_template() {
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        assert_mentions(&with_file(file, "{\"a\": "), &[file]);
    }
    assert_mentions(&with_file("chat_template.jinja", "{% if %}"), &["chat template is not valid"]);
}

#[test]
fn an_unknown_architecture_or_a_model_too_large_for_the_host() {
    let mamba = TinyModel::default().with("architectures", json!(["MambaForCausalLM"]));
    assert_mentions(&refusal(mamba, |_| ()), &["MambaForCausalLM", "not supported"]);
    let huge = TinyModel::default()
        .with("hidden_size", 65536)
        .with("intermediate_size", 1 << 20)
        .with("num_hidden_layers", 999);
    assert_mentions(&refusal(huge, |_| ()), &["of memory on the CPU"]);
    assert_mentions(&serve("./absent", "").refusal(), &["there is no folder ./absent"]);
}
