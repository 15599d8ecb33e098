//! Calls Python's methods on strings, lists and mappings.

use minijinja::value::{ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};

use super::arguments::invalid;
use super::objects::{Method, pairs, tuple};
use super::strings;

pub fn call(state: &State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let is_list = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
    let is_mapping = value.kind() == ValueKind::Map;
    let result = match (method, value.as_str()) {
        // The rewrite puts these two where a template writes a name that is also a method of `dict`. In Jinja,
        // `a.items` is the method even if `a` has that key, and `a['items']` is the method if it does not.
        ("__getattr__", _) if is_mapping => Ok(Value::from_object(Method)),
        ("__getattr__" | "__getitem__", _) => {
            let item = value.get_item(from_args::<(&Value,)>(arguments)?.0)?;
            Ok(if is_mapping && item.is_undefined() { Value::from_object(Method) } else { item })
        }
        (_, Some(text)) => strings::call(text, method, arguments),
        ("items", _) if is_mapping => items(value),
        ("copy", _) if is_mapping || is_list => Ok(value.clone()),
        ("index", _) if is_list => {
            let (wanted,): (&Value,) = from_args(arguments)?;
            let index = value.try_iter()?.position(|item| item == *wanted);
            index.map(Value::from).ok_or_else(|| invalid("the item is not in the list"))
        }
        _ => Err(ErrorKind::UnknownMethod.into()),
    };
    result.or_else(|error| match error.kind() {
        ErrorKind::UnknownMethod => {
            minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
        }
        _ => Err(error),
    })
}

pub fn items(mapping: &Value) -> Result<Value, Error> {
    Ok(pairs(mapping)?.map(|(key, value)| tuple([key, value])).collect())
}
