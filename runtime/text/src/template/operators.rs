//! Python's `~`, `%` and `+`, tuples and lists, as the filters and functions that the rewrite calls.

use std::sync::LazyLock;

use minijinja::value::Rest;
use minijinja::{Environment, Error, Expression, Value, context};

use super::arguments::invalid;
use super::format::percent;
use super::objects::{MutableList, tuple};
use super::repr::{as_float, str};

pub fn register(jinja: &mut Environment) {
    jinja.add_filter("__concat__", |left: &Value, right: &Value| Ok([str(left)?, str(right)?].concat()));
    jinja.add_filter("__mod__", modulo);
    jinja.add_filter("__add__", add);
    jinja.add_function("__tuple__", |items: Rest<Value>| tuple(items.0));
    jinja.add_function("__list__", || Value::from_object(MutableList::default()));
}

/// Escapes HTML as MarkupSafe does, unless the value is marked `safe`.
pub fn escape(value: &Value) -> Result<String, Error> {
    let text = str(value)?;
    if value.is_safe() {
        return Ok(text.into_owned());
    }
    let escapes = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    Ok(escapes.into_iter().fold(text.into_owned(), |text, (letter, escaped)| text.replace(letter, escaped)))
}

fn add(left: &Value, right: &Value) -> Result<Value, Error> {
    // An expression is the only way to minijinja's own `+`, which joins lists without copying them.
    static JINJA: LazyLock<Environment> = LazyLock::new(Environment::empty);
    static SUM: LazyLock<Expression> = LazyLock::new(|| JINJA.compile_expression("left + right").expect("it is valid"));
    match left.as_str().zip(right.as_str()) {
        // Even without autoescaping, a string that is added to a `safe` one is escaped.
        Some(_) if left.is_safe() || right.is_safe() => Ok(Value::from_safe_string(escape(left)? + &escape(right)?)),
        Some((left, right)) => Ok([left, right].concat().into()),
        None => SUM.eval(context! { left, right }).map_err(|_| unsupported(left, '+', right)),
    }
}

/// The remainder has the sign of the divisor.
fn modulo(left: &Value, right: &Value) -> Result<Value, Error> {
    if let Some(format) = left.as_str() {
        return percent(format, right).map(Value::from);
    }
    let integer = |value: &Value| value.as_i64().filter(|_| as_float(value).is_none());
    let float = |value: &Value| f64::try_from(value.clone()).ok();
    let remainder = match (integer(left).zip(integer(right)), float(left).zip(float(right))) {
        (Some((a, b)), _) => a.checked_rem_euclid(b).map(|rest| if b < 0 && rest > 0 { rest + b } else { rest }.into()),
        (_, Some((a, b))) if b != 0.0 => Some(if a % b * b < 0.0 { a % b + b } else { (a % b).copysign(b) }.into()),
        _ => None,
    };
    remainder.ok_or_else(|| unsupported(left, '%', right))
}

fn unsupported(left: &Value, operator: char, right: &Value) -> Error {
    invalid(format!("cannot compute {} {operator} {}", left.kind(), right.kind()))
}
