//! vLLM's `--config FILE`: a YAML mapping of flags to their values.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde_json::{Map, Value};
use shardwright_loader::read_text_file;

use super::words::Setting;

pub const FLAG: &str = "--config";

/// YAML reads `0123456` or `1e5` as a number, which has another spelling.
const TEXT_FLAGS: [&str; 5] = ["--api-key", "--model", "--model-id", "--revision", "--served-model-name"];

pub fn read(path: &Path) -> Result<Vec<Setting>> {
    // The parser's own message quotes the file, which may hold a key.
    let mapping: Map<String, Value> = serde_saphyr::from_str(&read_text_file(path)?).map_err(|error| {
        let place = error.location().map(|place| format!(", at line {}", place.line())).unwrap_or_default();
        anyhow!("{} is not a YAML mapping of flags to values{place}", path.display())
    })?;
    let mut settings = Vec::new();
    for (name, value) in mapping {
        let (origin, is_null) = (format!("`{name}` in {}", path.display()), value.is_null());
        let values = match value {
            Value::Array(items) => items,
            Value::Null => Vec::new(),
            value => vec![value],
        };
        let is_text = values.iter().all(Value::is_string);
        let setting = Setting::new(&format!("--{name}"), values.into_iter().map(word).collect());
        ensure!(
            setting.flag != "--api-key" || !setting.values.is_empty(),
            "{origin} is empty; remove it to serve without a key"
        );
        ensure!(is_text || !TEXT_FLAGS.contains(&setting.flag.as_str()), "{origin} must be text; put it in quotes");
        if !is_null {
            settings.push(Setting { origin, ..setting });
        }
    }
    Ok(settings)
}

fn word(value: Value) -> OsString {
    match value {
        Value::String(text) => text.into(),
        other => other.to_string().into(),
    }
}
