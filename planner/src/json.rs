//! Reads the JSON that Python writes, which may hold `Infinity`, `-Infinity` and `NaN`.
//!
//! An infinity becomes the largest f64 of its sign. NaN becomes a string, so reading it as a number fails.

use std::borrow::Cow;

use serde_json::{Map, Value};

use crate::fields::ConfigError;

/// Python's words, and the JSON that stands for each.
const CONSTANTS: [(&str, &str); 2] = [("Infinity", "1.7976931348623157e308"), ("NaN", "\"NaN\"")];

/// The fields of a `config.json`.
pub fn parse_config(text: &str) -> Result<Map<String, Value>, ConfigError> {
    let mut fields: Map<String, Value> = serde_json::from_str(&standard(text.trim_start_matches('\u{feff}')))
        .map_err(|error| ConfigError::Syntax(error.to_string()))?;
    fields.values_mut().for_each(untag_floats);
    Ok(fields)
}

/// A multimodal model may have it in its `text_config`.
pub fn quantization_config(config: &Map<String, Value>) -> Option<&Value> {
    let of_text_model = config.get("text_config").and_then(|text_model| text_model.get("quantization_config"));
    [config.get("quantization_config"), of_text_model].into_iter().flatten().find(|settings| !settings.is_null())
}

/// The same text, without Python's words.
pub fn standard(text: &str) -> Cow<'_, str> {
    if !CONSTANTS.iter().any(|(word, _)| text.contains(word)) {
        return text.into();
    }
    let (mut rewritten, mut copied) = (String::new(), 0);
    let (mut is_quoted, mut is_escaped) = (false, false);
    for (index, letter) in text.char_indices() {
        is_quoted ^= letter == '"' && !is_escaped;
        is_escaped = is_quoted && letter == '\\' && !is_escaped;
        let starts_value = || text[..index].trim_end_matches('-').trim_end().ends_with([':', ',', '[']);
        let constant = CONSTANTS.iter().find(|(word, _)| !is_quoted && text[index..].starts_with(word));
        if let Some((word, json)) = constant.filter(|_| starts_value()) {
            rewritten.extend([&text[copied..index], json]);
            copied = index + word.len();
        }
    }
    (rewritten + &text[copied..]).into()
}

/// Transformers 5 writes `{"__float__": "Infinity"}`.
fn untag_floats(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(untag_floats),
        Value::Object(fields) => match fields.get("__float__").and_then(Value::as_str).filter(|_| fields.len() == 1) {
            Some("Infinity") => *value = f64::MAX.into(),
            Some("-Infinity") => *value = f64::MIN.into(),
            Some("NaN") => *value = "NaN".into(),
            _ => fields.values_mut().for_each(untag_floats),
        },
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_spellings_of_infinity_are_read_and_strings_are_left_alone() {
        let text = r#"{"a": [0.0, Infinity], "b":-Infinity, "c": NaN, "d": "\\\": Infinity\\", "e": [
            {"__float__": "Infinity"}, {"__float__": "-Infinity"}, {"__float__": "NaN"}]}"#;
        let expected = json!({
            "a": [0.0, f64::MAX], "b": f64::MIN, "c": "NaN", "d": "\\\": Infinity\\", "e": [f64::MAX, f64::MIN, "NaN"],
        });
        assert_eq!(Value::from(parse_config(text).unwrap()), expected);
    }

    #[test]
    fn what_python_refuses_is_still_refused() {
        for text in [r#"{"a": 1Infinity}"#, r#"{"a": -NaN}"#, r#"{"a": infinity}"#, r#"{"a": InfinityNaN}"#] {
            assert!(parse_config(text).is_err(), "{text}");
        }
    }
}
