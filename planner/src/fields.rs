//! Typed reads from a JSON object, with errors that name the field.

use serde_json::{Map, Value};

/// Why a `config.json` cannot be planned.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ConfigError {
    #[error("config.json is not a valid JSON object: {0}")]
    Syntax(String),
    #[error("config.json: `{field}` {problem}")]
    Invalid { field: String, problem: String },
    #[error("config.json: `{field}` is {value}, which is not supported (supported: {supported})")]
    Unsupported { field: String, value: String, supported: &'static str },
}

pub(crate) struct Fields<'a> {
    object: &'a Map<String, Value>,
    path: String,
}

impl<'a> Fields<'a> {
    pub fn new(object: &'a Map<String, Value>) -> Self {
        Self { object, path: String::new() }
    }

    /// Transformers writes `null` for a field that is not set.
    pub fn get(&self, name: &str) -> Option<&'a Value> {
        self.object.get(name).filter(|value| !value.is_null())
    }

    pub fn count(&self, name: &str, most: u64) -> Result<Option<u64>, ConfigError> {
        self.read(name, &format!("a whole number from 1 to {most}"), |value| {
            let number = value.as_f64().filter(|number| number.fract() == 0.0)?;
            (1.0..=most as f64).contains(&number).then_some(number as u64)
        })
    }

    pub fn required_count(&self, name: &str, most: u64) -> Result<u64, ConfigError> {
        self.count(name, most)?.ok_or_else(|| self.missing(name))
    }

    pub fn positive(&self, name: &str) -> Result<Option<f32>, ConfigError> {
        self.read(name, "a positive number", |value| {
            value.as_f64().map(|number| number as f32).filter(|number| number.is_normal() && *number > 0.0)
        })
    }

    pub fn required_positive(&self, name: &str) -> Result<f32, ConfigError> {
        self.positive(name)?.ok_or_else(|| self.missing(name))
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>, ConfigError> {
        self.read(name, "true or false", Value::as_bool)
    }

    pub fn text(&self, name: &str) -> Result<Option<&'a str>, ConfigError> {
        self.read(name, "a string", Value::as_str)
    }

    pub fn nested(&self, name: &str) -> Result<Option<Fields<'a>>, ConfigError> {
        let object = self.read(name, "an object", Value::as_object)?;
        Ok(object.map(|object| Fields { object, path: format!("{}{name}.", self.path) }))
    }

    pub fn missing(&self, name: &str) -> ConfigError {
        self.invalid(name, "is missing")
    }

    pub fn invalid(&self, name: &str, problem: impl Into<String>) -> ConfigError {
        ConfigError::Invalid { field: format!("{}{name}", self.path), problem: problem.into() }
    }

    pub fn unsupported(&self, name: &str, supported: &'static str) -> ConfigError {
        let value = self.get(name).map_or_else(|| "unset".to_owned(), excerpt);
        ConfigError::Unsupported { field: format!("{}{name}", self.path), value, supported }
    }

    fn read<T>(
        &self,
        name: &str,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, ConfigError> {
        let refuse = |value| self.invalid(name, format!("must be {expected}, not {}", excerpt(value)));
        self.get(name).map(|value| convert(value).ok_or_else(|| refuse(value))).transpose()
    }
}

/// Messages end up in status conditions, so a huge value is cut short.
fn excerpt(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
