//! Spells values as Python's `str` and `repr` do.

use std::borrow::Cow;
use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::arguments::invalid;
use super::objects::{Tuple, pairs};

/// Above the 128 levels that a request's JSON may have. A namespace can hold itself.
const MAX_DEPTH: usize = 160;

pub fn str(value: &Value) -> Result<Cow<'_, str>, Error> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None if value.is_undefined() => Ok("".into()),
        None => repr(value).map(Cow::Owned),
    }
}

pub fn repr(value: &Value) -> Result<String, Error> {
    let mut text = String::new();
    write_value(&mut text, value, 0)?;
    Ok(text)
}

pub fn deeper(depth: usize) -> Result<usize, Error> {
    if depth < MAX_DEPTH { Ok(depth + 1) } else { Err(invalid("a value is nested too deeply to be printed")) }
}

pub fn as_float(value: &Value) -> Option<f64> {
    (value.is_number() && !value.is_integer()).then(|| value.clone().try_into().ok())?
}

/// The fewest digits that identify the number, with an exponent below 1e-4 and from 1e16.
pub fn float(number: f64) -> String {
    // Rust's `Debug` has the same digits and thresholds, but writes 1e-07 as 1e-7, and 1e+16 as 1e16.
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

fn write_value(out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
    match value.kind() {
        ValueKind::Undefined => out.push_str("Undefined"),
        ValueKind::None => out.push_str("None"),
        ValueKind::Bool => out.push_str(if value.is_true() { "True" } else { "False" }),
        ValueKind::String => write_string(out, value.as_str().unwrap_or_default())?,
        ValueKind::Seq | ValueKind::Iterable => {
            let brackets = match value.downcast_object_ref::<Tuple>() {
                Some(Tuple(items)) => ["(", if items.len() == 1 { ",)" } else { ")" }],
                None => ["[", "]"],
            };
            out.push_str(brackets[0]);
            for (index, item) in value.try_iter()?.enumerate() {
                out.push_str(if index > 0 { ", " } else { "" });
                write_value(out, &item, deeper(depth)?)?;
            }
            out.push_str(brackets[1]);
        }
        ValueKind::Map => {
            out.push('{');
            for (index, (key, item)) in pairs(value)?.enumerate() {
                out.push_str(if index > 0 { ", " } else { "" });
                write_value(out, &key, deeper(depth)?)?;
                out.push_str(": ");
                write_value(out, &item, deeper(depth)?)?;
            }
            out.push('}');
        }
        _ => out.push_str(&as_float(value).map_or_else(|| value.to_string(), float)),
    }
    Ok(())
}

fn write_string(out: &mut String, text: &str) -> std::fmt::Result {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for letter in text.chars() {
        match (letter, u32::from(letter)) {
            ('\\' | '\n' | '\r' | '\t', _) => out.extend(letter.escape_default()),
            _ if letter == quote => out.extend(['\\', quote]),
            _ if is_printable(letter) => out.push(letter),
            (_, code @ ..=0xff) => write!(out, "\\x{code:02x}")?,
            (_, code @ ..=0xffff) => write!(out, "\\u{code:04x}")?,
            (_, code) => write!(out, "\\U{code:08x}")?,
        }
    }
    out.write_char(quote)
}

fn is_printable(letter: char) -> bool {
    if letter.is_ascii() {
        return !letter.is_ascii_control();
    }
    // Rust escapes the same Unicode categories as Python, and also a combining mark that starts a string.
    String::from_iter(['a', letter]).escape_debug().nth(1) == Some(letter)
}
