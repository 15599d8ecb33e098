//! Reads a JSON object field by field. A field that nothing reads is an error, so none is silently ignored.

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::rc::Rc;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use shardwright_engine::{Reservation, Scratch};

use crate::error::ApiError;
use crate::json_size::JsonSize;
use crate::limits;

pub struct Fields {
    /// The prefix of field names in error messages, such as `parameters.`.
    path: String,
    left: Map<String, Value>,
    pub parser: JsonParser,
}

impl Fields {
    pub fn parse(body: &[u8], parser: &JsonParser) -> Result<Self, ApiError> {
        let left = parser.parse(body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body))?;
        let left = left.map_err(|problem| ApiError::new(StatusCode::BAD_REQUEST, format!("the body {problem}")))?;
        Ok(Self { path: String::new(), left, parser: parser.clone() })
    }

    /// Takes the nested object `name`. As in every method here, null counts as absent.
    pub fn nested(&mut self, name: &str) -> Result<Self, ApiError> {
        let left = self.take(name)?.unwrap_or_default();
        Ok(Self { left, path: format!("{}{name}.", self.path), parser: self.parser.clone() })
    }

    pub fn has(&self, name: &str) -> bool {
        self.left.get(name).is_some_and(|value| !value.is_null())
    }

    pub fn invalid(&self, name: &str, problem: impl Display) -> ApiError {
        ApiError::invalid(&format!("{}{name}", self.path), problem)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        serde_json::from_value(self.left.shift_remove(name).unwrap_or_default())
            .map_err(|error| self.invalid(name, error))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, ApiError> {
        self.take(name)?.ok_or_else(|| self.invalid(name, "is required"))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool, ApiError> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    pub fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, ApiError> {
        let Some(count) = self.take::<i64>(name)? else { return Ok(None) };
        match usize::try_from(count) {
            Ok(count) if range.contains(&count) => Ok(Some(count)),
            Ok(count) if count > *range.end() => Err(self.invalid(name, format!("must be at most {}", range.end()))),
            _ => Err(self.invalid(name, format!("must be at least {}, not {count}", range.start()))),
        }
    }

    pub fn within(&mut self, name: &str, range: RangeInclusive<f32>) -> Result<Option<f32>, ApiError> {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                Err(self.invalid(name, format!("must be from {} to {}, not {value}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    pub fn list<T: DeserializeOwned>(&mut self, name: &str, most: usize) -> Result<Vec<T>, ApiError> {
        let list: Vec<T> = self.take(name)?.unwrap_or_default();
        if list.len() > most { Err(self.invalid(name, format!("may have up to {most} entries"))) } else { Ok(list) }
    }

    pub fn seed(&mut self) -> Result<u64, ApiError> {
        Ok(self.take::<i128>("seed")?.map_or_else(|| fastrand::u64(..), |seed| seed as u64))
    }

    /// Returns 0 for no limit, which clients write as 0, -1, or the vocabulary's size or more.
    pub fn top_k(&mut self, vocabulary: usize) -> Result<usize, ApiError> {
        match self.take::<i64>("top_k")?.unwrap_or(0) {
            off if off == -1 || off >= vocabulary as i64 => Ok(0),
            count if (0..=limits::TOP_K as i64).contains(&count) => Ok(count as usize),
            _ => Err(self.invalid("top_k", format!("must be from 1 to {}, or 0 or -1 for no limit", limits::TOP_K))),
        }
    }

    pub fn stops(&mut self) -> Result<Vec<String>, ApiError> {
        let (most, bytes) = (limits::STOPS, limits::STOP_BYTES);
        let stops = match self.take("stop")? {
            None => Some(Vec::new()),
            Some(Value::String(one)) => Some(vec![one]),
            Some(list) => serde_json::from_value::<Vec<String>>(list).ok(),
        };
        let stops = stops.filter(|stops| stops.len() <= most && stops.iter().all(|stop| stop.len() <= bytes));
        stops.ok_or_else(|| {
            self.invalid("stop", format!("must be a string, or up to {most} strings, of up to {bytes} bytes"))
        })
    }

    /// Fails on any unread field that `is_harmless` does not accept. Clients send many unsupported parameters at their
    /// default values, and some that only label the request.
    pub fn refuse_unknown(self, is_harmless: impl Fn(&str, &Value) -> bool) -> Result<(), ApiError> {
        match self.left.iter().find(|(name, value)| !value.is_null() && !is_harmless(name, value)) {
            Some((name, _)) => Err(self.invalid(name, "is not supported")),
            None => Ok(()),
        }
    }

    pub fn finish(self) -> Result<(), ApiError> {
        self.refuse_unknown(|_, _| false)
    }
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
