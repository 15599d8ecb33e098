//! Repairs to a tool's schema, for templates that fail on a valid one. Each touches only what would fail.

use serde_json::{Map, Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Repair {
    /// A tool gets a `description` and `parameters` if it has none.
    Complete,
    /// A parameter gets a `description` if it has none.
    Describe,
    /// A parameter's list of types loses `null`, on which Hermes's templates recurse without end.
    DropNullType,
    /// The `default` of an enum becomes a string, because gpt-oss's template adds it to one.
    DefaultAsString,
    /// An object gets the `additionalProperties` that it has by default, as for Command R.
    AdditionalProperties,
}

impl Repair {
    pub fn apply(self, tool: &mut Value) {
        let Some(function) = tool.get_mut("function").and_then(Value::as_object_mut) else { return };
        if self == Self::Complete {
            fill(function, "description", json!(""));
            if let Some(parameters) = fill(function, "parameters", json!({"type": "object"})).as_object_mut() {
                fill(parameters, "properties", json!({}));
            }
        }
        let parameters =
            function.get_mut("parameters").and_then(|schema| schema.get_mut("properties")?.as_object_mut());
        for parameter in parameters.into_iter().flatten().filter_map(|(_, parameter)| parameter.as_object_mut()) {
            self.apply_to_parameter(parameter);
        }
    }

    fn apply_to_parameter(self, parameter: &mut Map<String, Value>) {
        match self {
            Self::Describe => _ = fill(parameter, "description", json!("")),
            Self::DropNullType => {
                if let Some(Value::Array(types)) = parameter.get_mut("type") {
                    types.retain(|name| name != "null");
                }
            }
            Self::DefaultAsString if parameter.contains_key("enum") => {
                if let Some(default) = parameter.get_mut("default").filter(|default| !default.is_string()) {
                    *default = default.to_string().into();
                }
            }
            Self::AdditionalProperties if parameter.get("type").is_some_and(|name| name == "object") => {
                fill(parameter, "additionalProperties", json!(true));
            }
            _ => {}
        }
    }
}

fn fill<'a>(object: &'a mut Map<String, Value>, field: &str, default: Value) -> &'a mut Value {
    let value = object.entry(field).or_insert(Value::Null);
    if value.is_null() {
        *value = default;
    }
    value
}
