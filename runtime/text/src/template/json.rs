//! `tojson` as transformers defines it, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Rest, ValueKind};
use minijinja::{Error, Value};

use super::arguments::{bind, invalid, optional_integer, string};
use super::objects::pairs;
use super::repr::{as_float, deeper, float};

const MAX_INDENT: usize = 16;

pub fn to_json(value: &Value, arguments: Rest<Value>) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(&arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indentation(&indent)?;
    let (comma, colon) = match &Vec::from_iter(separators.try_iter()?)[..] {
        [] if separators.is_none() => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
        [comma, colon] => (string(comma)?.into(), string(colon)?.into()),
        _ => return Err(invalid("tojson takes two separators")),
    };
    let style = Style { ensure_ascii: ensure_ascii.is_true(), sort_keys: sort_keys.is_true(), indent, comma, colon };
    let mut text = String::new();
    style.write(&mut text, value, 0)?;
    Ok(text)
}

/// `tojson` without options.
pub fn dumps(value: &serde_json::Value) -> Result<String, Error> {
    to_json(&Value::from_serialize(value), Rest(Vec::new()))
}

/// An `indent` argument, which is a number of spaces or the text itself.
pub fn indentation(indent: &Value) -> Result<Option<String>, Error> {
    let width = match indent.as_str() {
        Some(text) => Some(text.len()),
        None => optional_integer(indent)?.map(|width| width.try_into().unwrap_or(0)),
    };
    if width > Some(MAX_INDENT) {
        return Err(invalid(format!("a template may indent by up to {MAX_INDENT}")));
    }
    Ok(width.map(|width| indent.as_str().map_or_else(|| " ".repeat(width), str::to_owned)))
}

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl Style {
    fn write(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let (brackets, mut items): (_, Vec<_>) = match value.kind() {
            ValueKind::String => return self.write_string(out, string(value)?),
            ValueKind::Seq | ValueKind::Iterable => (['[', ']'], value.try_iter()?.map(|item| (None, item)).collect()),
            ValueKind::Map => (['{', '}'], pairs(value)?.map(|(key, item)| (Some(key), item)).collect()),
            _ => return Ok(out.write_str(&scalar(value)?)?),
        };
        if self.sort_keys {
            items.sort_by(|a, b| a.0.cmp(&b.0));
        }
        out.push(brackets[0]);
        for (index, (key, item)) in items.iter().enumerate() {
            out.push_str(if index > 0 { &self.comma } else { "" });
            self.start_line(out, depth + 1);
            if let Some(key) = key {
                match key.as_str() {
                    Some(key) => self.write_string(out, key)?,
                    None => self.write_string(out, &scalar(key)?)?,
                }
                out.push_str(&self.colon);
            }
            self.write(out, item, deeper(depth)?)?;
        }
        if !items.is_empty() {
            self.start_line(out, depth);
        }
        Ok(out.write_char(brackets[1])?)
    }

    fn start_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }

    fn write_string(&self, out: &mut String, text: &str) -> Result<(), Error> {
        let quoted = serde_json::to_string(text).map_err(|error| invalid(error.to_string()))?;
        if !self.ensure_ascii {
            return Ok(out.write_str(&quoted)?);
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..=b'~') => out.push(byte.into()),
                _ => write!(out, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    Ok(match (value.kind(), as_float(value)) {
        (_, Some(number)) => float(number).replace("inf", "Infinity").replace("nan", "NaN"),
        (ValueKind::Number, _) => value.to_string(),
        (ValueKind::Bool, _) => value.is_true().to_string(),
        (ValueKind::None, _) => "null".into(),
        (kind, _) => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
    })
}
