//! The functions of a request, and the JSON types that their schemas allow for each parameter.

use std::collections::HashMap;

use serde_json::Value;

/// The most schemas to visit for one parameter. References can form cycles, and can branch at every level.
const MAX_VISITS: usize = 64;
const MAX_REFERENCE_BYTES: usize = 512;

#[derive(Clone, Debug)]
pub struct Function<'a> {
    pub name: &'a str,
    /// A JSON schema, which is an object. `None` if it takes no arguments.
    pub parameters: Option<&'a Value>,
}

/// A set of JSON types, with a bit for each of [`TYPE_NAMES`].
#[derive(Clone, Copy, PartialEq)]
pub struct Types(u8);

const TYPE_NAMES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];

impl Types {
    pub const STRING: Self = Self(1);
    pub const ANY: Self = Self((1 << TYPE_NAMES.len()) - 1);
    pub const NOT_STRING: Self = Self(Self::ANY.0 & !Self::STRING.0);

    /// Whether it has the type of the JSON value that starts with this text.
    pub fn allows(self, json: &str) -> bool {
        let name = match json.chars().next() {
            Some('"') => "string",
            Some('t' | 'f') => "boolean",
            Some('n') => "null",
            Some('[') => "array",
            Some('{') => "object",
            _ => "number",
        };
        self.0 & bit(name) != 0
    }

    pub fn allows_strings(self) -> bool {
        self.0 & Self::STRING.0 != 0
    }

    /// Every type that `schema` or one of its alternatives names, or any type if they name none.
    fn of(schema: &Value, root: &Value) -> Self {
        let bits = alternatives(schema, root).into_iter().fold(0, |bits, schema| bits | own_bits(schema));
        if bits == 0 { Self::ANY } else { Self(bits) }
    }
}

fn bit(name: &str) -> u8 {
    let name = if name == "integer" { "number" } else { name };
    TYPE_NAMES.iter().position(|known| *known == name).map_or(0, |index| 1 << index)
}

fn own_bits(schema: &Value) -> u8 {
    let named = items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str);
    let of_values = items(&schema["enum"]).chain(schema.get("const")).map(|value| match value {
        Value::String(_) => "string",
        Value::Number(_) => "number",
        Value::Bool(_) => "boolean",
        Value::Null => "null",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    });
    let nullable = (schema["nullable"] == true).then_some("null");
    named.chain(of_values).chain(nullable).fold(0, |bits, name| bits | bit(name))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten().take(MAX_VISITS)
}

/// `schema`, and the schemas that it refers to or combines.
fn alternatives<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    let (mut found, mut visited) = (vec![schema], 0);
    while visited < found.len() && found.len() < MAX_VISITS {
        let schema = found[visited];
        let reference = schema["$ref"].as_str().filter(|reference| reference.len() <= MAX_REFERENCE_BYTES);
        found.extend(reference.and_then(|reference| root.pointer(reference.strip_prefix('#')?)));
        found.extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|keyword| items(&schema[keyword])));
        visited += 1;
    }
    found
}

/// For each function, the types of its parameters.
pub struct Signatures(HashMap<String, HashMap<String, Types>>);

impl Signatures {
    /// `with_types` is false for a format whose values show their own types.
    pub fn new(functions: &[Function], with_types: bool) -> Self {
        let signature = |function: &Function| {
            let types = function.parameters.filter(|_| with_types).map(parameter_types);
            (function.name.to_owned(), types.unwrap_or_default())
        };
        Self(functions.iter().map(signature).collect())
    }

    pub fn has(&self, function: &str) -> bool {
        self.0.contains_key(function)
    }

    pub fn types(&self, function: &str, parameter: &str) -> Types {
        self.0.get(function).and_then(|types| types.get(parameter)).copied().unwrap_or(Types::ANY)
    }

    pub fn memory(&self) -> usize {
        fn table<T>(table: &HashMap<String, T>) -> usize {
            table.capacity() * size_of::<(String, T)>() + table.keys().map(String::len).sum::<usize>()
        }
        table(&self.0) + self.0.values().map(table).sum::<usize>()
    }
}

fn parameter_types(root: &Value) -> HashMap<String, Types> {
    let mut schemas = alternatives(root, root);
    // A schema that is reached again would cost as much again.
    let mut seen = Vec::new();
    schemas.retain(|schema| {
        let is_new = !seen.iter().any(|other| std::ptr::eq(*other, *schema));
        seen.push(*schema);
        is_new
    });
    let mut types = HashMap::new();
    for (name, schema) in schemas.iter().filter_map(|schema| schema["properties"].as_object()).flatten() {
        types.entry(name.clone()).or_insert(Types(0)).0 |= Types::of(schema, root).0;
    }
    types
}
