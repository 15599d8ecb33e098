//! Jinja's filters and tests that minijinja lacks, or in which it differs from Jinja.

use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Environment, Error, State, Value, filters as builtin};

use super::arguments::{bind, invalid, limit, optional_integer, split_named};
use super::format::percent;
use super::json::{indentation, to_json};
use super::methods::items;
use super::objects::tuple;
use super::operators::escape;
use super::repr::{as_float, str};
use super::strings::{self, is_space, lines};

pub fn register(jinja: &mut Environment) {
    jinja.add_filter("tojson", to_json);
    jinja.add_filter("string", string);
    jinja.add_filter("safe", |value: &Value| Ok(Value::from_safe_string(str(value)?.into_owned())));
    for name in ["escape", "e"] {
        jinja.add_filter(name, |value: &Value| escape(value).map(Value::from_safe_string));
    }
    for method in ["lower", "upper", "capitalize"] {
        jinja.add_filter(method, move |state: &State, value: &Value| string(value)?.call_method(state, method, &[]));
    }
    jinja.add_filter("title", |value: &Value| Ok(title(&str(value)?)));
    jinja.add_filter("trim", |value: &Value, arguments: Rest<Value>| strings::call(&str(value)?, "strip", &arguments));
    jinja.add_filter("replace", replace);
    jinja.add_filter("join", join);
    jinja.add_filter("indent", indent);
    jinja.add_filter("format", format);
    jinja.add_filter("int", int);
    jinja.add_filter("float", float);
    jinja.add_filter("round", round);
    for name in ["length", "count"] {
        jinja.add_filter(name, length);
    }
    jinja.add_filter("items", |value: &Value| if value.is_undefined() { Ok(tuple([])) } else { items(value) });
    jinja.add_filter("dictsort", |value: &Value, options: Kwargs| {
        let sorted = builtin::dictsort(value, options)?;
        sorted.try_iter()?.map(|pair| Ok(tuple(pair.try_iter()?))).collect::<Result<Value, Error>>()
    });

    // In Python, strings, mappings and Jinja's undefined value are sequences too, and None cannot be iterated over.
    for name in ["iterable", "sequence"] {
        jinja.add_test(name, |value: &Value| !value.is_none() && value.try_iter().is_ok());
    }
    jinja.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
}

fn string(value: &Value) -> Result<Value, Error> {
    Ok(if value.kind() == ValueKind::String { value.clone() } else { str(value)?.into() })
}

fn length(value: &Value) -> Result<usize, Error> {
    match value.kind() {
        ValueKind::Undefined | ValueKind::Iterable if value.len().is_none() => Ok(value.try_iter()?.count()),
        _ => builtin::length(value),
    }
}

fn title(text: &str) -> String {
    let words = text.split_inclusive(|letter| is_space(letter) || "-({[<".contains(letter));
    let words = words.map(|word| word.split_at(word.chars().next().map_or(0, char::len_utf8)));
    words.map(|(first, rest)| first.to_uppercase() + &rest.to_lowercase()).collect()
}

fn replace(value: &Value, arguments: Rest<Value>) -> Result<String, Error> {
    let [old, new, count] = bind(&arguments, ["old", "new", "count"])?;
    Ok(str(value)?.replacen(&*str(&old)?, &str(&new)?, limit(&count)?))
}

fn join(value: &Value, arguments: Rest<Value>) -> Result<String, Error> {
    let [separator, attribute] = bind(&arguments, ["d", "attribute"])?;
    let separator = if separator.is_none() { "".into() } else { str(&separator)? };
    let mut text = String::new();
    for (index, item) in value.try_iter()?.enumerate() {
        let item = match attribute.as_str() {
            Some(path) => path.split('.').try_fold(item, |item, name| item.get_attr(name))?,
            None if attribute.is_none() => item,
            None => item.get_item(&attribute)?,
        };
        text.extend([if index > 0 { &separator } else { "" }, &str(&item)?]);
    }
    Ok(text)
}

fn indent(value: &Value, arguments: Rest<Value>) -> Result<String, Error> {
    let [width, first, blank] = bind(&arguments, ["width", "first", "blank"])?;
    let indent = indentation(&width)?.unwrap_or(" ".repeat(4));
    let mut text = String::new();
    // The added newline keeps one at the end of the value.
    for (index, (line, _)) in lines(&(str(value)? + "\n")).enumerate() {
        let is_indented = if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        text.extend([if index > 0 { "\n" } else { "" }, if is_indented { &indent } else { "" }, line]);
    }
    Ok(text)
}

fn format(value: &Value, arguments: Rest<Value>) -> Result<String, Error> {
    let (positional, named) = split_named(&arguments);
    percent(&str(value)?, &named.cloned().unwrap_or_else(|| tuple(positional.to_vec())))
}

fn to_number(value: &Value) -> Option<f64> {
    match value.kind() {
        ValueKind::String => value.as_str()?.trim().parse().ok(),
        ValueKind::Bool => Some(value.is_true().into()),
        _ => value.clone().try_into().ok(),
    }
}

fn int(value: &Value, arguments: Rest<Value>) -> Result<Value, Error> {
    let [default] = bind(&arguments, ["default"])?;
    let exact = if value.is_integer() { Some(value.clone()) } else { None };
    let parsed = || value.as_str()?.trim().parse::<i64>().ok().map(Value::from);
    let truncated = || to_number(value).filter(|number| number.is_finite()).map(|number| Value::from(number as i128));
    Ok(exact.or_else(parsed).or_else(truncated).unwrap_or(if default.is_none() { 0.into() } else { default }))
}

fn float(value: &Value, arguments: Rest<Value>) -> Result<Value, Error> {
    let [default] = bind(&arguments, ["default"])?;
    Ok(to_number(value).map_or(if default.is_none() { 0.0.into() } else { default }, Value::from))
}

fn round(value: &Value, arguments: Rest<Value>) -> Result<Value, Error> {
    let [precision, method] = bind(&arguments, ["precision", "method"])?;
    let digits = u8::try_from(optional_integer(&precision)?.unwrap_or(0));
    let digits = digits.map_err(|_| invalid("round takes a precision from 0 to 255"))?;
    let (number, scale) = (f64::try_from(value.clone())?, 10f64.powi(digits.into()));
    Ok(match method.as_str().unwrap_or("common") {
        "common" if as_float(value).is_none() => value.clone(),
        // Formatting rounds the exact value, and ties to even, as Python does.
        "common" => format!("{number:.*}", digits.into()).parse().unwrap_or(number).into(),
        "ceil" => ((number * scale).ceil() / scale).into(),
        "floor" => ((number * scale).floor() / scale).into(),
        _ => return Err(invalid("round's method must be common, ceil or floor")),
    })
}
