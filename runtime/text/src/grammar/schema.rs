//! Rewrites a JSON schema into the part of the standard that llguidance compiles.
//!
//! What pydantic and zod generate is the measure. A keyword that cannot be enforced is left in place, and llguidance
//! refuses it by name.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use super::lookahead::without_lookahead;
use super::references::check_chains;

/// The whitespace allowed in JSON: enough to indent, but bounded, so that a model cannot emit it for ever.
pub const WHITESPACE: &str = r"[ ]|\n[ \t]{0,24}";
/// The formats that llguidance enforces. Any other is an annotation, as the standard has it.
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];
const ANNOTATIONS: [&str; 7] = ["$comment", "default", "deprecated", "description", "examples", "format", "title"];
const UUID: &str = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$";
/// llguidance reads a bound as an f64, and converts it to an i64. This is the largest that survives both.
const LARGEST_BOUND: i64 = i64::MAX - 1023;
/// A bound beyond this only says that the number is an f64.
const NO_BOUND: f64 = 1e308;
/// `propertyNames` may refer to a long list many times, and each gets a copy.
const MAX_NAME_BYTES: usize = 256 << 10;

type Keywords = Map<String, Value>;

pub fn prepare(root: &Value) -> Result<Value> {
    check_chains(root)?;
    let may_move_values = !root.to_string().contains("/additionalProperties");
    let mut rewriter = Rewriter { root, may_move_values, name_bytes: 0, tags: BTreeSet::new() };
    let mut schema = rewriter.schema(root)?;
    for (pointer, tag) in rewriter.tags {
        schema.pointer_mut(pointer).into_iter().for_each(|option| require(option, tag));
    }
    if let Some(keywords) = schema.as_object_mut() {
        keywords.entry("x-guidance").or_insert(json!({"whitespace_pattern": WHITESPACE}));
    }
    Ok(schema)
}

struct Rewriter<'a> {
    root: &'a Value,
    /// False if a `$ref` may point into an `additionalProperties`, which must then stay where it is.
    may_move_values: bool,
    name_bytes: usize,
    /// The definitions that a discriminator chooses among, each with the property that it reads.
    tags: BTreeSet<(&'a str, &'a str)>,
}

impl<'a> Rewriter<'a> {
    /// Takes a schema, or a list of them.
    fn schema(&mut self, schema: &'a Value) -> Result<Value> {
        let original = match schema {
            Value::Object(keywords) => keywords,
            Value::Array(schemas) => return schemas.iter().map(|schema| self.schema(schema)).collect(),
            other => return Ok(other.clone()),
        };
        let mut keywords = Keywords::new();
        for (keyword, value) in original {
            let value = match (keyword.as_str(), value) {
                ("const" | "enum" | "default" | "examples", data) => data.clone(),
                ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => named
                    .iter()
                    .map(|(name, schema)| Ok((name.clone(), self.schema(schema)?)))
                    .collect::<Result<_>>()?,
                _ => self.schema(value)?,
            };
            keywords.insert(keyword.clone(), value);
        }
        rewrite_bounds(&mut keywords);
        rewrite_simple_keywords(&mut keywords);
        self.rewrite_one_of(schema, &mut keywords);
        self.rewrite_property_names(schema, &mut keywords)?;
        Ok(keywords.into())
    }

    /// llguidance takes a `oneOf` only if it can see that the options exclude each other.
    fn rewrite_one_of(&mut self, original: &'a Value, keywords: &mut Keywords) {
        let Some(options) = original["oneOf"].as_array() else { return };
        if let Some(tag) = original["discriminator"]["propertyName"].as_str()
            && !keywords.contains_key("anyOf")
            && let Some(mut rewritten) = keywords.shift_remove("oneOf")
        {
            self.require_tag(options, &mut rewritten, tag);
            keywords.insert("anyOf".into(), rewritten);
        } else if options.len() > 1 && options.iter().any(|option| option.get("$ref").is_some()) {
            // It looks behind a reference only if that has a keyword beside it. This one rules nothing out.
            keywords.entry("type").or_insert(json!(["null", "boolean", "number", "string", "array", "object"]));
        }
    }

    /// A tag that has a default is optional in the schema, but without it no option can be chosen.
    fn require_tag(&mut self, options: &'a [Value], rewritten: &mut Value, tag: &'a str) {
        for (option, rewritten) in options.iter().zip(rewritten.as_array_mut().into_iter().flatten()) {
            self.tags.extend(pointer(option).map(|pointer| (pointer, tag)));
            require(rewritten, tag);
            if let (Some(inner), Some(rewritten)) = (option["oneOf"].as_array(), rewritten.get_mut("anyOf")) {
                self.require_tag(inner, rewritten, tag);
            }
        }
    }

    /// A map's `propertyNames` become its only `patternProperties`.
    fn rewrite_property_names(&mut self, original: &Value, keywords: &mut Keywords) -> Result<()> {
        let names = &original["propertyNames"];
        let is_reference =
            names.as_object().is_some_and(|own| own.keys().all(|key| key == "$ref" || ANNOTATIONS.contains(&&**key)));
        let names =
            pointer(names).filter(|_| is_reference).and_then(|pointer| self.root.pointer(pointer)).unwrap_or(names);
        self.name_bytes += if names.is_object() { names.to_string().len() } else { 0 };
        ensure!(self.name_bytes <= MAX_NAME_BYTES, "the `propertyNames` have over {MAX_NAME_BYTES} bytes in all");
        let Some(pattern) = name_pattern(names) else { return Ok(()) };
        let is_map = !keywords.contains_key("properties") && !keywords.contains_key("patternProperties");
        if pattern.is_empty() {
            keywords.shift_remove("propertyNames");
        } else if is_map && self.may_move_values {
            keywords.shift_remove("propertyNames");
            let values = keywords.insert("additionalProperties".into(), false.into()).unwrap_or(true.into());
            keywords.insert("patternProperties".into(), Value::from_iter([(pattern, values)]));
            // Nothing else keeps a model from repeating the same few names for ever.
            if let Some(names) = names["enum"].as_array() {
                keywords.entry("maxProperties").or_insert(names.len().into());
            }
        }
        Ok(())
    }
}

fn pointer(schema: &Value) -> Option<&str> {
    schema["$ref"].as_str()?.strip_prefix('#')
}

fn require(schema: &mut Value, name: &str) {
    if schema["properties"].get(name).is_some()
        && let Some(keywords) = schema.as_object_mut()
        && let Value::Array(required) = keywords.entry("required").or_insert(json!([]))
        && !required.iter().any(|other| other == name)
    {
        required.push(name.into());
    }
}

/// A regex for the names that a schema allows, which is empty if it allows all. None if no regex is known to do that.
fn name_pattern(names: &Value) -> Option<String> {
    let constrains = |(keyword, value): &(&String, &Value)| {
        !ANNOTATIONS.contains(&keyword.as_str()) && (*keyword != "type" || *value != "string")
    };
    let keywords = Vec::from_iter(names.as_object()?.iter().filter(constrains).map(|(keyword, _)| keyword.as_str()));
    let one_of = |names: &[Value]| {
        let escape = |letter: char| {
            if letter.is_ascii_punctuation() { format!(r"\x{:02x}", letter as u8) } else { letter.into() }
        };
        let escaped = names.iter().map(|name| Some(name.as_str()?.chars().map(escape).collect()));
        Some(format!("^({})$", escaped.collect::<Option<Vec<String>>>().filter(|all| !all.is_empty())?.join("|")))
    };
    match keywords[..] {
        [] => Some(if names["format"] == "uuid" { UUID.into() } else { String::new() }),
        ["enum"] => one_of(names["enum"].as_array()?),
        ["const"] => one_of(std::slice::from_ref(&names["const"])),
        ["pattern"] => names["pattern"].as_str().map(String::from),
        _ if keywords.iter().all(|keyword| matches!(*keyword, "minLength" | "maxLength")) => {
            let length = |keyword, default: &str| {
                names.get(keyword).map_or(Some(default.into()), |own| Some(own.as_u64()?.to_string()))
            };
            Some(format!("^(?s:.){{{},{}}}$", length("minLength", "0")?, length("maxLength", "")?))
        }
        _ => None,
    }
}

/// A range that is too wide for llguidance is narrowed, so the output is still within it.
fn rewrite_bounds(keywords: &mut Keywords) {
    for (keyword, sign) in [("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)] {
        let width = keywords.get(keyword).and_then(Value::as_f64).map_or(0.0, |bound| bound * sign as f64);
        if width > NO_BOUND {
            keywords.shift_remove(keyword);
        } else if width > LARGEST_BOUND as f64 {
            keywords[keyword] = (sign * LARGEST_BOUND).into();
        }
    }
}

fn rewrite_simple_keywords(keywords: &mut Keywords) {
    // OpenAPI 3.0's way to allow null.
    if keywords.get("nullable") == Some(&Value::Bool(true))
        && let Some(only @ Value::String(_)) = keywords.get_mut("type")
    {
        *only = json!([only, "null"]);
    }
    keywords.retain(|keyword, value| match (keyword.as_str(), &*value) {
        ("format", Value::String(format)) => FORMATS.contains(&format.as_str()),
        ("uniqueItems", Value::Bool(false)) | ("propertyNames", Value::Bool(true)) => false,
        // llguidance takes these for constraints, and refuses one beside a recursive `$ref`.
        ("deprecated" | "discriminator" | "nullable", _) => false,
        _ => true,
    });
    // zod's `never`, which is also how it writes the absent case of an optional value.
    if keywords.get("not").is_some_and(|not| *not == json!({}) || *not == true) {
        keywords.shift_remove("not");
        keywords.insert("enum".into(), json!([]));
    }
    if let Some(patterns) = keywords.get("pattern").and_then(Value::as_str).and_then(without_lookahead)
        && let Value::Array(all_of) = keywords.entry("allOf").or_insert(json!([]))
    {
        all_of.extend(patterns.into_iter().map(|pattern| json!({"pattern": pattern})));
        keywords.shift_remove("pattern");
    }
}
