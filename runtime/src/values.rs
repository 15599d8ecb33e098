//! Reads the values of flags that clap cannot read by itself.

use serde_json::{Map, Value};

pub type JsonObject = Map<String, Value>;

/// As in vLLM, `32k` is 32,000, and `32K` is 32,768.
pub fn token_count(text: &str) -> Result<u64, &'static str> {
    let scaled = |suffix, unit: f64| {
        let number = text.strip_suffix(suffix).filter(|number| number.chars().all(|c| c.is_ascii_digit() || c == '.'));
        Some((number?.parse::<f64>().ok()? * unit).round() as u64)
    };
    let units = [('k', 1e3), ('m', 1e6), ('K', 1024.0), ('M', 1024.0 * 1024.0)];
    let count = text.parse().ok().or_else(|| units.into_iter().find_map(|(suffix, unit)| scaled(suffix, unit)));
    count.ok_or("it must be a number of tokens, such as 32768, 32K or 32k")
}

pub fn json_object(text: &str) -> Result<JsonObject, String> {
    serde_json::from_str(text).map_err(|error| format!("it must be a JSON object: {error}"))
}

#[derive(Clone)]
pub struct Origins(pub Vec<String>);

/// A JSON list, as vLLM takes, or origins separated by commas.
pub fn origins(text: &str) -> Result<Origins, String> {
    if text.trim_start().starts_with('[') {
        return serde_json::from_str(text)
            .map(Origins)
            .map_err(|error| format!("it is no JSON list of texts: {error}"));
    }
    Ok(Origins(text.split(',').map(|origin| origin.trim().to_owned()).collect()))
}

/// A later field replaces an earlier one.
pub fn merged(objects: &[JsonObject]) -> JsonObject {
    objects.iter().flatten().map(|(name, value)| (name.clone(), value.clone())).collect()
}
