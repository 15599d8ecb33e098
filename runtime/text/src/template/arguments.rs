//! Binds the arguments of a filter or method as Python does: each by position or by name.

use minijinja::{Error, ErrorKind, Value};

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// The positional arguments, and the mapping of named ones.
pub fn split_named(arguments: &[Value]) -> (&[Value], Option<&Value>) {
    match arguments.split_last() {
        Some((named, positional)) if named.is_kwargs() => (positional, Some(named)),
        _ => (arguments, None),
    }
}

/// The argument for each of `names`, or none.
pub fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Value; N], Error> {
    let (positional, named) = split_named(arguments);
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = std::array::from_fn(|index| positional.get(index).cloned().unwrap_or(Value::from(())));
    if let Some(named) = named {
        for name in named.try_iter()? {
            let index = names.iter().position(|known| name.as_str() == Some(known));
            bound[index.ok_or_else(|| invalid(format!("unknown argument {name}")))?] = named.get_item(&name)?;
        }
    }
    Ok(bound)
}

pub fn string(argument: &Value) -> Result<&str, Error> {
    argument.as_str().ok_or_else(|| invalid(format!("expected a string, not {}", argument.kind())))
}

pub fn optional_string(argument: &Value) -> Result<Option<&str>, Error> {
    (!argument.is_none()).then(|| string(argument)).transpose()
}

pub fn optional_integer(argument: &Value) -> Result<Option<i64>, Error> {
    (!argument.is_none()).then(|| argument.clone().try_into()).transpose()
}

/// The most splits or replacements to make. None, or a negative number, means all.
pub fn limit(argument: &Value) -> Result<usize, Error> {
    Ok(optional_integer(argument)?.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX))
}
