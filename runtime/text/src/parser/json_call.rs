//! Reads a call that is one JSON object, with the function's name and its arguments as fields.

use serde_json::{Map, Value};

use super::broken::BrokenCall;
use super::input::{Input, Partial, Progress};
use super::literal::{Literal, to_json};

const NAME_KEYS: [&str; 2] = ["name", "tool_name"];
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

#[derive(Clone)]
pub struct JsonCall {
    literal: Literal,
    name_is_key: bool,
    has_marker: bool,
    state: State,
}

#[derive(Clone)]
enum State {
    /// The object so far. Only its first nested value can start streamed arguments, so it is parsed twice at most.
    Head {
        object: String,
        has_nested: bool,
    },
    Arguments,
    Tail,
}

impl JsonCall {
    pub fn new(name_is_key: bool, has_marker: bool) -> Self {
        let state = State::Head { object: String::new(), has_nested: false };
        Self { literal: Literal::object(None), name_is_key, has_marker, state }
    }

    /// Sets `name` no later than it first writes to `arguments`.
    pub fn step(&mut self, input: &mut Input, name: &mut String, arguments: &mut String) -> Partial<Progress> {
        match &mut self.state {
            State::Head { object, has_nested } => {
                let progress = self.literal.step(input, object)?;
                if progress == Progress::Done {
                    (*name, *arguments) = as_call(object, self.name_is_key, self.has_marker).unwrap_or_default();
                } else if self.literal.depth() == 2 && !*has_nested {
                    *has_nested = true;
                    if let Some(found) = name_before_arguments(object, self.name_is_key) {
                        (*name, self.state) = (found, State::Arguments);
                        arguments.push('{');
                    }
                }
                Ok(progress)
            }
            State::Arguments => {
                let progress = self.literal.step(input, arguments)?;
                if self.literal.depth() == 1 {
                    self.state = State::Tail;
                }
                Ok(progress)
            }
            // The call is complete even if the model forgets the last brace.
            State::Tail => match self.literal.step(input, &mut String::new())? {
                Progress::Invalid if self.literal.follows_value() || input.peek()? == '{' => Ok(Progress::Done),
                progress => Ok(progress),
            },
        }
    }

    /// The reader of what is left after an invalid step.
    pub fn rest(&self) -> BrokenCall {
        let depth = Some(self.literal.depth().saturating_sub(1));
        BrokenCall { depth, is_wrapped: true, has_arguments: matches!(self.state, State::Tail) }
    }

    /// Writes the rest of the arguments when the output was cut off.
    pub fn cut_off(&self, unread: &str, arguments: &mut String) {
        if matches!(self.state, State::Arguments) {
            self.literal.cut_off(unread, arguments);
        }
    }
}

fn name_field(fields: &Map<String, Value>) -> Option<&str> {
    NAME_KEYS.iter().find_map(|key| fields.get(*key)?.as_str())
}

/// The function's name, if `object` has it and ends with the brace that opens the arguments.
fn name_before_arguments(object: &str, name_is_key: bool) -> Option<String> {
    let fields: Map<String, Value> = serde_json::from_str(&format!("{object}}}}}")).ok()?;
    let last_key = fields.keys().next_back()?.as_str();
    let name = match name_field(&fields) {
        Some(name) if ARGUMENT_KEYS.contains(&last_key) => name,
        None if name_is_key && fields.len() == 1 => last_key,
        _ => return None,
    };
    (!name.is_empty()).then(|| name.to_owned())
}

/// The name and arguments of a complete object. They may be in any order, and the arguments may be a string.
fn as_call(object: &str, name_is_key: bool, has_marker: bool) -> Option<(String, String)> {
    let fields: Map<String, Value> = serde_json::from_str(object).ok()?;
    let (name, arguments) = match name_field(&fields) {
        Some(name) => (name, ARGUMENT_KEYS.iter().find_map(|key| fields.get(*key))),
        None if name_is_key && fields.len() == 1 => fields.iter().next().map(|(key, value)| (&**key, Some(value)))?,
        None => return None,
    };
    let has_only_name = fields.len() == 1 + usize::from(fields.get("type").is_some_and(|kind| kind == "function"));
    let arguments = match arguments {
        // An answer may describe something that has a function's name.
        None if !has_marker && !has_only_name => return None,
        None | Some(Value::Null) => "{}".to_owned(),
        Some(Value::String(encoded)) if encoded.is_empty() => "{}".to_owned(),
        Some(Value::String(encoded)) => to_json(encoded)?,
        Some(arguments) => arguments.to_string(),
    };
    (!name.is_empty() && arguments.starts_with('{')).then(|| (name.to_owned(), arguments))
}
