//! Tracks an incomplete JSON object as its characters arrive.

use serde_json::{Map, Value};

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

#[derive(Clone, Default)]
pub struct PartialObject {
    text: String,
    /// The number of open braces and brackets.
    pub depth: usize,
    in_string: bool,
    after_backslash: bool,
    inner_objects: usize,
}

impl PartialObject {
    pub fn push(&mut self, character: char) {
        self.text.push(character);
        match character {
            _ if self.after_backslash => self.after_backslash = false,
            '\\' => self.after_backslash = self.in_string,
            '"' => self.in_string = !self.in_string,
            '{' | '[' if !self.in_string => {
                self.depth += 1;
                self.inner_objects += usize::from(self.depth == 2);
            }
            '}' | ']' if !self.in_string => self.depth -= 1,
            _ => {}
        }
    }

    /// The function's name, if it came first and the latest character opened the arguments object.
    pub fn name_before_arguments(&self) -> Option<String> {
        if self.depth != 2 || self.inner_objects != 1 || self.in_string || !self.text.ends_with('{') {
            return None;
        }
        let fields: Map<String, Value> = serde_json::from_str(&format!("{}}}}}", self.text)).ok()?;
        let opens_arguments = ARGUMENT_KEYS.contains(&fields.keys().next_back()?.as_str());
        fields.get("name")?.as_str().filter(|_| opens_arguments).map(str::to_owned)
    }

    /// The name and arguments of a complete object. They may be in any order, and the arguments may be a string.
    pub fn as_call(&self) -> Option<(String, String)> {
        let call: Value = serde_json::from_str(&self.text).ok()?;
        let arguments = match ARGUMENT_KEYS.iter().find_map(|key| call.get(key)) {
            None | Some(Value::Null) => "{}".to_owned(),
            Some(Value::String(encoded)) => encoded.clone(),
            Some(arguments) => arguments.to_string(),
        };
        Some((call["name"].as_str()?.to_owned(), arguments))
    }
}
