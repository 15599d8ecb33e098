//! Requests that are small to send, and would cost an unguarded server gigabytes, minutes or its stack.

use std::iter::repeat_with;

use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::client::merged;

/// Changes an ordinary request, which is then not streamed. Each differs from the last, so no cache can answer it.
pub fn costly(body: Value, random: &mut Rng) -> String {
    let (context, salt) = (body["prompt"].as_array().map_or(1, Vec::len), random.u32(..));
    let extra = match random.u8(..12) {
        0 => json!({"guided_json": reference_chain(2000, salt)}),
        1 => json!({"guided_json": reference_chain(250, salt)}),
        // Its grammar is quadratic in the properties.
        2 => json!({"guided_json": {
            "type": "object", "properties": properties(4000, salt), "minProperties": 1, "additionalProperties": false,
        }}),
        3 => json!({"guided_json": {"type": "object", "properties": properties(400, salt)}}),
        4 => json!({"guided_regex": format!(r"(\w+\s?){{{}}}", random.u32(20..2000))}),
        5 => json!({"guided_regex": format!(r"(.*[a-f].{{12}}|.*[g-z].{{{}}})!", random.u32(8..40))}),
        6 => {
            let choices = Vec::from_iter((0..5000).map(|at| format!("{at} of {salt}")));
            json!({"guided_choice": choices, "prompt": vec![&body["prompt"]; 16]})
        }
        7 => json!({"prompt": digits_and_punctuation(4 << 20, random), "truncate_prompt_tokens": context}),
        8 => json!({"prompt": "\u{fffd}".repeat(1 << 20), "truncate_prompt_tokens": context, "echo": true}),
        9 => json!({"n": 16, "temperature": 1, "logprobs": 20, "echo": true}),
        // These two are written as text, since as values they would cost the client as much as the server.
        10 => return with_field(&body, "metadata", &format!("[{}0]", "[0],".repeat(random.usize(..400_000)))),
        _ => return with_field(&body, "metadata", &format!("[{}0]", "0,".repeat(random.usize(..2_000_000)))),
    };
    unstreamed(&merged(body, &extra))
}

fn unstreamed(body: &Value) -> String {
    let fields = body.as_object().into_iter().flatten().filter(|(name, _)| !name.starts_with("stream"));
    Value::from_iter(fields.map(|(name, value)| (name, value.clone()))).to_string()
}

fn with_field(body: &Value, name: &str, json: &str) -> String {
    format!("{{\"{name}\":{json},{}", &unstreamed(body)[1..])
}

fn reference_chain(length: usize, salt: u32) -> Value {
    let link = |at: usize| json!({"type": "object", "properties": {"a": {"$ref": format!("#/$defs/d{at}")}}});
    let mut definitions = Map::from_iter((0..length).map(|at| (format!("d{at}"), link(at + 1))));
    definitions.insert(format!("d{length}"), json!({"const": salt}));
    json!({"$ref": "#/$defs/d0", "$defs": definitions})
}

fn properties(count: usize, salt: u32) -> Value {
    (0..count).map(|at| (format!("p{at}_{salt}"), json!({"type": "string"}))).collect()
}

fn digits_and_punctuation(bytes: usize, random: &mut Rng) -> String {
    let block = String::from_iter(repeat_with(|| char::from(random.u8(b'+'..=b'9'))).take(1 << 10));
    block.repeat(bytes >> 10)
}
