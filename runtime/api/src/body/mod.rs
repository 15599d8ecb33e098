//! Reads a request's body into serde types. An error names its field, and null is the same as leaving a field out.

mod deserializer;
mod media;
mod size;
mod types;

use std::cell::RefCell;
use std::rc::Rc;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use shardwright_engine::{Reservation, Scratch};

use self::deserializer::Tree;
pub use self::media::{is_media, only_text};
pub use self::size::JsonSize;
pub(crate) use self::types::number;
pub use self::types::{Count, Ignored, List, StringOr, merged, optional_type};
use crate::error::ApiError;
use crate::limits;

pub struct Body {
    fields: Map<String, Value>,
    pub parser: JsonParser,
}

impl Body {
    pub fn parse(bytes: &[u8], parser: &JsonParser) -> Result<Self, ApiError> {
        let fields = parser.parse(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes))?;
        let fields = fields.map_err(|problem| ApiError::new(StatusCode::BAD_REQUEST, format!("the body {problem}")))?;
        Ok(Self { fields, parser: parser.clone() })
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.fields.get(name).filter(|value| !value.is_null())
    }

    /// Takes the body's fields, and leaves its parser.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<T, ApiError> {
        read("", std::mem::take(&mut self.fields).into())
    }
}

/// `path` is where `value` is in the body.
pub fn read<T: DeserializeOwned>(path: &str, value: Value) -> Result<T, ApiError> {
    T::deserialize(Tree(value))
        .map_err(|error| ApiError::invalid(format!("{path}{}", error.path).trim_start_matches('.'), error))
}

/// Reserves memory before it parses. The memory is returned when its last clone is dropped.
#[derive(Clone)]
pub struct JsonParser(Rc<RefCell<Scratch>>);

impl JsonParser {
    pub fn new(memory: &Reservation) -> Result<Self, ApiError> {
        Ok(Self(Rc::new(memory.scratch(0)?.into())))
    }

    /// Parses JSON that was sent inside a string. `None` if it is invalid or nests too deeply.
    pub fn embedded(&self, text: &str) -> Result<Option<Value>, ApiError> {
        Ok(self.parse(text.as_bytes())?.ok())
    }

    /// The outer error is a lack of memory, and the inner one says what is wrong with the text.
    fn parse<T: DeserializeOwned>(&self, text: &[u8]) -> Result<Result<T, String>, ApiError> {
        let size = JsonSize::of(text);
        if size.depth > limits::NESTING {
            return Ok(Err(format!("is nested more than {} deep", limits::NESTING)));
        }
        self.0.borrow_mut().grow(size.memory)?;
        Ok(serde_json::from_slice(text).map_err(|error| format!("is not a valid JSON object: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_ignored_field_takes_any_value() {
        for value in json!([null, true, -1, 0.5, "", "text", [], [1, [2]], {}, {"a": {"b": null}}]).as_array().unwrap()
        {
            assert!(read::<Ignored>("metadata", value.clone()).is_ok(), "{value}");
        }
    }
}
