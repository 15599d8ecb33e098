//! A small tokenizer of Llama 2's kind: `▁` for a space, a start token, and byte fallback.

use serde_json::{Map, Value, json};

const SPECIAL: [&str; 3] = ["<unk>", "<s>", "</s>"];
pub const VOCAB: usize = SPECIAL.len() + 256 + 1 + 2 * 26;
pub const END: usize = 2;

pub fn byte(value: u8) -> usize {
    SPECIAL.len() + usize::from(value)
}

/// Gives `pieces` the ids of bytes that ASCII has no use for.
pub fn add_tokens(tokenizer: &mut Value, pieces: &[&str], special: &[&str]) -> Vec<usize> {
    let first = (0x80..=0xff).find(|value| tokenizer["model"]["vocab"].get(format!("<0x{value:02X}>")).is_some());
    let add = |(piece, value): (&&str, u8)| {
        let vocab = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        let id = vocab.remove(&format!("<0x{value:02X}>")).unwrap();
        vocab.insert(piece.to_string(), id.clone());
        tokenizer["added_tokens"].as_array_mut().unwrap().push(added(&id, piece, special.contains(piece)));
        byte(value)
    };
    pieces.iter().zip(first.unwrap()..).map(add).collect()
}

pub fn added(id: &Value, content: &str, special: bool) -> Value {
    json!({
        "id": id, "content": content, "special": special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

pub fn tokenizer() -> Value {
    let bytes = (0..=255u8).map(|byte| format!("<0x{byte:02X}>"));
    let letters = ('a'..='z').flat_map(|letter| [letter.to_string(), format!("▁{letter}")]);
    let tokens = SPECIAL.map(String::from).into_iter().chain(bytes).chain(["▁".to_owned()]).chain(letters);
    let vocab: Map<String, Value> = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let merges: Vec<String> = ('a'..='z').map(|letter| format!("▁ {letter}")).collect();
    let added = SPECIAL.map(|token| added(&vocab[token], token, true));
    let (start, text) =
        (json!({"SpecialToken": {"id": "<s>", "type_id": 0}}), json!({"Sequence": {"id": "A", "type_id": 0}}));
    json!({
        "version": "1.0",
        "added_tokens": added,
        // Some published tokenizers carry this from training. The runtime must not obey it.
        "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0},
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]},
        "post_processor": {
            "type": "TemplateProcessing", "single": [start, text], "pair": [start, text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {"type": "BPE", "byte_fallback": true, "unk_token": "<unk>", "vocab": vocab, "merges": merges},
    })
}

pub fn settings() -> Value {
    json!({
        "bos_token": {"content": "<s>"},
        "eos_token": "</s>",
        "chat_template": "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:",
    })
}
