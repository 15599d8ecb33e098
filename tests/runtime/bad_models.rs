//! A model that cannot be served is refused with its cause.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::json;
use shardwright_tests::checkpoint::{Dtype, TinyModel};
use shardwright_tests::server::serve;

use crate::assert_mentions;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const TOKENIZER: &str = "tokenizer.json";
const TEMPLATE: &str = "chat_template.jinja";
const TEXT_FILES: [&str; 7] = [
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    TOKENIZER,
    TEMPLATE,
    INDEX,
];
const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n";

fn sharded() -> TinyModel {
    TinyModel { files: 2, ..TinyModel::default() }
}

fn refusal(model: TinyModel, damage: impl FnOnce(&Path)) -> String {
    let folder = model.in_folder();
    damage(folder.path());
    serve(folder.path(), "--device cpu --shards 2").refusal()
}

fn with_file(name: &str, contents: impl AsRef<[u8]>) -> String {
    let model = if name == INDEX { sharded() } else { TinyModel::default() };
    refusal(model, |folder| fs::write(folder.join(name), contents).unwrap())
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
}

#[test]
fn a_weight_header_with_absurd_sizes() {
    for (length, cause) in [(u64::MAX, "not a safetensors file"), (1 << 40, "header of"), (99_000_000, "truncated")] {
        assert_mentions(&with_file(WEIGHTS, [&length.to_le_bytes()[..], b"{}"].concat()), &[WEIGHTS, cause]);
    }
    let tensor = |shape: [u64; 2], end: u64| json!({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}});
    for (header, cause) in [
        (tensor([1 << 20, 1 << 20], 4 << 40).to_string(), "truncated"),
        (tensor([u64::MAX, u64::MAX], u64::MAX).to_string(), "header is damaged"),
        (format!("{{\"a\": {}", "[".repeat(100_000)), "header is damaged"),
    ] {
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        assert_mentions(&with_file(WEIGHTS, file), &[WEIGHTS, cause]);
    }
}

#[test]
fn a_git_lfs_pointer_in_place_of_any_file() {
    for file in TEXT_FILES.into_iter().chain([WEIGHTS]) {
        assert_mentions(&with_file(file, POINTER), &[file, "Git LFS pointer", "git lfs pull"]);
    }
    assert_mentions(&with_file(TOKENIZER, format!("\u{feff}{POINTER}")), &["Git LFS pointer"]);
}

#[test]
fn a_byte_order_mark_is_no_damage() {
    let folder = sharded().in_folder();
    for file in TEXT_FILES {
        let (path, absent) = (folder.path().join(file), if file == TEMPLATE { "a" } else { "{}" });
        let text = fs::read_to_string(&path).unwrap_or(absent.to_owned());
        fs::write(path, format!("\u{feff}{text}")).unwrap();
    }
    let server = serve(folder.path(), "--device cpu").ready();
    let chat = json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1});
    assert_eq!(server.reply("/v1/chat/completions", chat)["usage"]["prompt_tokens"], 1);
}

#[test]
fn a_text_file_that_is_empty_binary_or_huge() {
    for file in TEXT_FILES {
        for (bytes, cause) in
            [(&b""[..], "is empty"), (b"{\xe9}", "not UTF-8"), (b"\xff\xfe{\0}\0", "UTF-16"), (&[0; 64], "zero bytes")]
        {
            assert_mentions(&with_file(file, bytes), &[file, cause]);
        }
        let huge = refusal(sharded(), |folder| File::create(folder.join(file)).unwrap().set_len(1 << 36).unwrap());
        assert_mentions(&huge, &[file, "the limit is"]);
    }
}

#[test]
fn a_dangling_link_or_a_device_in_place_of_a_file() {
    for file in [TOKENIZER, WEIGHTS] {
        for (target, cause) in [("../blobs/gone", "links to ../blobs/gone"), ("/dev/zero", "not a regular file")] {
            let link = |folder: &Path| {
                fs::remove_file(folder.join(file)).unwrap();
                symlink(target, folder.join(file)).unwrap();
            };
            assert_mentions(&refusal(TinyModel::default(), link), &[file, cause]);
        }
    }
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
    let missing = refusal(sharded(), |folder| fs::remove_file(folder.join("model-1.safetensors")).unwrap());
    assert_mentions(&missing, &["has no model-1.safetensors"]);
    let index = json!({"weight_map": {"a": "../elsewhere.safetensors"}}).to_string();
    let outside = refusal(sharded(), |folder| fs::write(folder.join("model.safetensors.index.json"), index).unwrap());
    assert_mentions(&outside, &["not a file of the model"]);
}

#[test]
fn an_adapter_or_files_of_another_layout() {
    let rename = |from: &'static str, to: &'static str| {
        move |folder: &Path| fs::rename(folder.join(from), folder.join(to)).unwrap()
    };
    assert_mentions(&refusal(TinyModel::default(), rename("config.json", "adapter_config.json")), &["only an adapter"]);
    assert_mentions(&refusal(TinyModel::default(), rename(WEIGHTS, "consolidated.00.pth")), &["Meta's own layout"]);
    assert_mentions(
        &refusal(TinyModel::default(), rename(WEIGHTS, "a")),
        &["no model.safetensors or pytorch_model.bin"],
    );
    assert_mentions(&refusal(TinyModel::default(), rename(TOKENIZER, "tokenizer.old")), &["no tokenizer.json"]);
}

#[test]
fn a_pickle_is_read_only_without_safetensors_and_only_as_data() {
    let (folder, pickle) = (TinyModel::default().in_folder(), b"\x80\x02cbuiltins\nprint\n)R.");
    let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    let launch = || serve(folder.path(), "--device cpu");
    write("pytorch_model.bin", pickle);
    drop(launch().ready());
    fs::remove_file(folder.path().join(WEIGHTS)).unwrap();
    assert_mentions(&launch().refusal(), &["pytorch_model.bin", "builtins.print", "never executed"]);

    fs::rename(folder.path().join("pytorch_model.bin"), folder.path().join("1.bin")).unwrap();
    write("pytorch_model.bin.index.json", br#"{"weight_map": {"a": "1.bin"}}"#);
    assert_mentions(&launch().refusal(), &["1.bin", "never executed"]);
}

#[test]
fn broken_json_or_a_broken_template() {
    // The tokenizers crate panics on invalid JSON under this key.
    let nested = format!("{{\"decoder\": {}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    for file in TEXT_FILES.into_iter().filter(|file| *file != TEMPLATE) {
        assert_mentions(&with_file(file, "{\"decoder\": {"), &[file, "not valid JSON"]);
        assert_mentions(&with_file(file, &nested), &[file, "recursion limit"]);
        assert_mentions(&with_file(file, "null"), &[file]);
    }
    assert_mentions(&with_file(INDEX, r#"{"weight_map": {}}"#), &[INDEX, "lists no files"]);
    assert_mentions(
        &with_file("chat_template.jinja", "{% if %}"),
        &["chat_template.jinja: the chat template is not valid"],
    );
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
