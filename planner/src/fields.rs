//! Typed reads from a JSON object, with errors that name the field.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};

/// Why a `config.json` cannot be planned.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ConfigError {
    #[error("config.json is not a valid JSON object: {0}")]
    Syntax(String),
    #[error("config.json: `{field}` {problem}")]
    Invalid { field: String, problem: String },
    #[error("config.json: `{field}` is {value}, which is not supported (supported: {supported})")]
    Unsupported { field: String, value: String, supported: String },
}

pub(crate) type Parsed<T> = Result<T, ConfigError>;

#[derive(Clone)]
pub(crate) struct Fields<'a> {
    object: &'a Map<String, Value>,
    defaults: &'a Value,
    path: String,
}

impl<'a> Fields<'a> {
    pub fn new(object: &'a Map<String, Value>) -> Self {
        Self { object, defaults: &Value::Null, path: String::new() }
    }

    /// `defaults` stand in for the fields that are absent, but not for those that are `null`.
    pub fn or(self, defaults: &'a Value) -> Self {
        Self { defaults, ..self }
    }

    /// Transformers writes `null` for a field that is not set.
    pub fn get(&self, name: &str) -> Option<&'a Value> {
        self.object.get(name).or(self.defaults.get(name)).filter(|value| !value.is_null())
    }

    /// The name to read, for a field that has two.
    pub fn either(&self, name: &'static str, other: &'static str) -> &'static str {
        if self.get(name).is_some() { name } else { other }
    }

    pub fn whole(&self, name: &str, range: RangeInclusive<u64>) -> Parsed<Option<u64>> {
        let (least, most) = range.into_inner();
        self.read(name, &format!("a whole number from {least} to {most}"), |value| {
            let number = value.as_f64().filter(|number| number.fract() == 0.0)?;
            (least as f64..=most as f64).contains(&number).then_some(number as u64)
        })
    }

    pub fn count(&self, name: &str, most: u64) -> Parsed<Option<u64>> {
        self.whole(name, 1..=most)
    }

    pub fn required_count(&self, name: &str, most: u64) -> Parsed<u64> {
        self.count(name, most)?.ok_or_else(|| self.missing(name))
    }

    pub fn positive(&self, name: &str) -> Parsed<Option<f32>> {
        self.read(name, "a positive number", as_positive)
    }

    pub fn required_positive(&self, name: &str) -> Parsed<f32> {
        self.positive(name)?.ok_or_else(|| self.missing(name))
    }

    pub fn flag(&self, name: &str) -> Parsed<Option<bool>> {
        self.read(name, "true or false", Value::as_bool)
    }

    pub fn text(&self, name: &str) -> Parsed<Option<&'a str>> {
        self.read(name, "a string", Value::as_str)
    }

    pub fn list<T>(&self, name: &str, of: &str, convert: impl Fn(&'a Value) -> Option<T>) -> Parsed<Option<Vec<T>>> {
        self.read(name, &format!("a list of {of}"), |value| value.as_array()?.iter().map(&convert).collect())
    }

    pub fn nested(&self, name: &str) -> Parsed<Option<Fields<'a>>> {
        let object = self.read(name, "an object", Value::as_object)?;
        Ok(object.map(|object| Fields { path: format!("{}{name}.", self.path), ..Fields::new(object) }))
    }

    /// For a feature that would change the output if it were ignored.
    pub fn refuse_unless(&self, name: &str, off: Value) -> Parsed<()> {
        self.only(name, std::slice::from_ref(&off), &off.to_string())
    }

    /// Refuses a field that is set to none of the `known` values.
    pub fn only(&self, name: &str, known: &[Value], supported: &str) -> Parsed<()> {
        let is_known = self.get(name).is_none_or(|value| known.contains(value));
        if is_known { Ok(()) } else { Err(self.unsupported(name, supported)) }
    }

    pub fn names(&self) -> Vec<&'a str> {
        self.object.keys().map(String::as_str).collect()
    }

    pub fn refuse_all_but(&self, known: &[&str]) -> Parsed<()> {
        let unknown = self.object.iter().find(|(name, value)| !value.is_null() && !known.contains(&name.as_str()));
        unknown.map_or(Ok(()), |(name, _)| Err(self.unsupported(name, "leaving it out")))
    }

    pub fn missing(&self, name: &str) -> ConfigError {
        self.invalid(name, "is missing")
    }

    pub fn invalid(&self, name: &str, problem: impl Into<String>) -> ConfigError {
        ConfigError::Invalid { field: format!("{}{name}", self.path), problem: problem.into() }
    }

    pub fn unsupported(&self, name: &str, supported: impl Into<String>) -> ConfigError {
        let value = self.get(name).map_or_else(|| "unset".to_owned(), excerpt);
        ConfigError::Unsupported { field: format!("{}{name}", self.path), value, supported: supported.into() }
    }

    fn read<T>(&self, name: &str, expected: &str, convert: impl Fn(&'a Value) -> Option<T>) -> Parsed<Option<T>> {
        let refuse = |value| self.invalid(name, format!("must be {expected}, not {}", excerpt(value)));
        self.get(name).map(|value| convert(value).ok_or_else(|| refuse(value))).transpose()
    }
}

pub(crate) fn as_positive(value: &Value) -> Option<f32> {
    value.as_f64().map(|number| number as f32).filter(|number| number.is_normal() && *number > 0.0)
}

/// Messages end up in status conditions, so a huge value is cut short.
fn excerpt(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
