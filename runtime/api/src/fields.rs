//! Reads a JSON object field by field. A field that nothing reads is an error, so none is silently ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::ApiError;
use crate::limits;

pub struct Fields {
    /// The prefix of field names in error messages, such as `parameters.`.
    path: String,
    left: Map<String, Value>,
}

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let refuse = |problem| ApiError::new(StatusCode::BAD_REQUEST, problem);
        let left: Map<String, Value> = serde_json::from_slice(body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body))
            .map_err(|error| refuse(format!("the body is not a valid JSON object: {error}")))?;
        if left.values().any(|value| depth(value) >= limits::NESTING) {
            return Err(refuse(format!("the body is nested more than {} deep", limits::NESTING)));
        }
        Ok(Self { path: String::new(), left })
    }

    /// Takes the nested object `name`. As in every method here, null counts as absent.
    pub fn nested(&mut self, name: &str) -> Result<Self, ApiError> {
        Ok(Self { left: self.take(name)?.unwrap_or_default(), path: format!("{}{name}.", self.path) })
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

/// Parses JSON that was sent inside a string, with the same nesting limit as the body.
pub fn embedded_json(text: &str) -> Option<Value> {
    serde_json::from_str(text).ok().filter(|value| depth(value) <= limits::NESTING)
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
