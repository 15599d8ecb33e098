//! Types for fields. Each has its limits once, for both the check and the OpenAPI document.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

/// A field that is accepted with any value, because it cannot change the output.
pub type Ignored = Option<AnyValue>;

// Unlike a `Value`, it makes no copy of what it reads.
#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct AnyValue(#[schemars(with = "Value")] IgnoredAny);

/// Implements `JsonSchema` for a type that is written out wherever it is used.
macro_rules! inline_schema {
    ($generator:ident => $schema:tt) => {
        fn inline_schema() -> bool {
            true
        }

        fn schema_name() -> Cow<'static, str> {
            std::any::type_name::<Self>().into()
        }

        fn json_schema($generator: &mut SchemaGenerator) -> Schema {
            json_schema!($schema)
        }
    };
}

/// Declares a type of number with a range.
macro_rules! number {
    ($name:ident, $least:literal..=$most:literal) => {
        #[derive(Clone, Copy, serde::Deserialize, schemars::JsonSchema)]
        #[serde(try_from = "f32")]
        #[schemars(inline, extend("minimum" = $least, "maximum" = $most))]
        pub struct $name(pub f32);

        impl TryFrom<f32> for $name {
            type Error = String;

            fn try_from(value: f32) -> Result<Self, String> {
                let problem = || format!("must be from {} to {}, not {value}", $least, $most);
                ($least..=$most).contains(&value).then_some(Self(value)).ok_or_else(problem)
            }
        }
    };
}
pub(crate) use number;

#[derive(Clone, Copy)]
pub struct Count<const LEAST: usize, const MOST: usize = { usize::MAX }>(pub usize);

impl<'de, const LEAST: usize, const MOST: usize> Deserialize<'de> for Count<LEAST, MOST> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let count = i64::deserialize(deserializer)?;
        match usize::try_from(count) {
            Ok(count) if count > MOST => Err(Error::custom(format!("must be at most {MOST}"))),
            Ok(count) if count >= LEAST => Ok(Self(count)),
            _ => Err(Error::custom(format!("must be at least {LEAST}, not {count}"))),
        }
    }
}

impl<const LEAST: usize, const MOST: usize> JsonSchema for Count<LEAST, MOST> {
    inline_schema!(_generator => {"type": "integer", "minimum": LEAST, "maximum": MOST.min(i64::MAX as usize)});
}

pub struct List<T, const MOST: usize>(pub Vec<T>);

impl<T, const MOST: usize> Default for List<T, MOST> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>, const MOST: usize> Deserialize<'de> for List<T, MOST> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let items = Vec::deserialize(deserializer)?;
        if items.len() > MOST { Err(Error::custom(format!("may have up to {MOST} entries"))) } else { Ok(Self(items)) }
    }
}

impl<T: JsonSchema, const MOST: usize> JsonSchema for List<T, MOST> {
    inline_schema!(generator => {"type": "array", "items": generator.subschema_for::<T>(), "maxItems": MOST});
}

/// A string, or else a list or a struct. Unlike an untagged enum, it keeps the error of the form that was sent.
pub enum StringOr<T, S = String> {
    String(S),
    Other(T),
}

impl<T> StringOr<Vec<T>> {
    /// A string is short for a list of one.
    pub fn into_list(self, item: impl FnOnce(String) -> T) -> Vec<T> {
        match self {
            Self::String(text) => vec![item(text)],
            Self::Other(items) => items,
        }
    }
}

impl<'de, T: Deserialize<'de>, S: Deserialize<'de>> Deserialize<'de> for StringOr<T, S> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StringOrVisitor(PhantomData))
    }
}

struct StringOrVisitor<T, S>(PhantomData<(T, S)>);

impl<'de, T: Deserialize<'de>, S: Deserialize<'de>> Visitor<'de> for StringOrVisitor<T, S> {
    type Value = StringOr<T, S>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string, or its longer form")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        S::deserialize(StrDeserializer::new(text)).map(StringOr::String)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        T::deserialize(SeqAccessDeserializer::new(items)).map(StringOr::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(fields)).map(StringOr::Other)
    }
}

impl<T: JsonSchema, S: JsonSchema> JsonSchema for StringOr<T, S> {
    inline_schema!(generator => {"anyOf": [generator.subschema_for::<S>(), generator.subschema_for::<T>()]});
}

/// Turns the schema of a tuple struct into that of the one object which its members share. They must be `inline`.
pub fn merged(schema: &mut Schema) {
    let members = schema.remove("prefixItems").unwrap_or_default();
    let of_all = |key| members.as_array().into_iter().flatten().map(move |member: &Value| member[key].clone());
    let properties: Map<_, _> = of_all("properties").filter_map(|own| own.as_object().cloned()).flatten().collect();
    let required: Vec<_> = of_all("required").filter_map(|own| own.as_array().cloned()).flatten().collect();
    *schema =
        json_schema!({"type": "object", "required": required, "properties": properties, "additionalProperties": false});
}

/// For the schema of the variant that needs no `type`.
pub fn optional_type(schema: &mut Schema) {
    if let Some(Value::Array(required)) = schema.get_mut("required") {
        required.retain(|name| name != "type");
    }
}
