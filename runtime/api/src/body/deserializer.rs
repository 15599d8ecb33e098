//! A deserializer whose errors know their field.
//!
//! serde's `tag` and `flatten` copy their input, and an error within them loses its path. So two conventions take their
//! place:
//!
//! - An enum is a string, or an object whose `type` names the variant. A variant with the alias `""` needs no `type`.
//! - A tuple struct is one object, of which each member takes its own fields. Any other field is an error.

use std::fmt::{self, Display};

use serde::de::value::{MapAccessDeserializer, StringDeserializer};
use serde::de::{self, DeserializeSeed, Deserializer, Error as _, Expected, MapAccess, SeqAccess, Unexpected, Visitor};
use serde::forward_to_deserialize_any;
use serde_json::{Map, Value};

use super::media::{is_media, only_text};

#[derive(Debug)]
pub struct Error {
    /// Such as `.messages[2].role`.
    pub path: String,
    problem: String,
}

impl Error {
    fn within(self, step: impl Display) -> Self {
        Self { path: format!("{step}{}", self.path), ..self }
    }
}

impl de::Error for Error {
    fn custom<T: Display>(problem: T) -> Self {
        Self { path: String::new(), problem: problem.to_string() }
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        match found {
            Unexpected::UnitVariant => Self::custom("must be an object with a `type`, not a string"),
            Unexpected::Unit => Self::custom(format_args!("expected {expected}, not null")),
            _ => Self::custom(format_args!("expected {expected}, not {found}")),
        }
    }

    fn missing_field(field: &'static str) -> Self {
        Self::custom("is required").within(format_args!(".{field}"))
    }

    fn unknown_field(field: &str, _: &'static [&'static str]) -> Self {
        Self::custom("is not supported").within(format_args!(".{field}"))
    }

    fn unknown_variant(variant: &str, known: &'static [&'static str]) -> Self {
        let known = Vec::from_iter(known.iter().copied().filter(|name| !name.is_empty()));
        Self::custom(format_args!("must be one of: {}; `{variant}` is not supported", known.join(", ")))
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.problem)
    }
}

impl std::error::Error for Error {}

pub struct Tree(pub Value);

impl Tree {
    fn object(self) -> Result<Map<String, Value>, Error> {
        let Value::Object(mut fields) = self.0 else { return Err(Error::custom("must be an object")) };
        fields.retain(|_, value| !value.is_null());
        Ok(fields)
    }
}

impl<'de> Deserializer<'de> for Tree {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(items) => visitor.visit_seq(Items(items.into_iter().enumerate())),
            Value::Object(fields) => visitor.visit_map(Entries::of(fields)),
            scalar => scalar.deserialize_any(visitor).map_err(Error::custom),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(Entries::of(self.object()?))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &str, _: usize, visitor: V) -> Result<V::Value, Error> {
        let mut fields = self.object()?;
        let members = visitor.visit_seq(Members(&mut fields))?;
        fields.keys().next().map_or(Ok(members), |name| Err(Error::unknown_field(name, &[])))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Value::Object(mut fields) = self.0 else {
            let Value::String(name) = self.0 else { return Err(Error::custom("has the wrong type")) };
            return visitor.visit_enum(StringDeserializer::new(name));
        };
        let name = match fields.shift_remove("type").unwrap_or_default() {
            Value::String(name) if variants.contains(&name.as_str()) => name,
            Value::String(name) if is_media(&name) => return Err(Error::custom(only_text(&name)).within(".type")),
            Value::String(name) => return Err(Error::unknown_variant(&name, variants).within(".type")),
            Value::Null if variants.contains(&"") => String::new(),
            // vLLM tells a part that has no `type` by its field.
            _ => {
                let media = fields.keys().find(|name| is_media(name));
                return Err(
                    Error::custom(media.map_or("must be a string".into(), |name| only_text(name))).within(".type")
                );
            }
        };
        let variant = Entries { is_variant: true, ..Entries::of(Map::from_iter([(name, fields.into())])) };
        visitor.visit_enum(MapAccessDeserializer::new(variant))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple map identifier ignored_any
    }
}

struct Items(std::iter::Enumerate<std::vec::IntoIter<Value>>);

impl<'de> SeqAccess<'de> for Items {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Error> {
        let Some((at, item)) = self.0.next() else { return Ok(None) };
        seed.deserialize(Tree(item)).map(Some).map_err(|error| error.within(format_args!("[{at}]")))
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.0.len())
    }
}

struct Entries {
    rest: serde_json::map::IntoIter,
    current: (String, Value),
    /// The one key is then a variant's name, which is no part of a path.
    is_variant: bool,
}

impl Entries {
    fn of(fields: Map<String, Value>) -> Self {
        Self { rest: fields.into_iter(), current: Default::default(), is_variant: false }
    }
}

impl<'de> MapAccess<'de> for Entries {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Error> {
        let Some(entry) = self.rest.next() else { return Ok(None) };
        self.current = entry;
        seed.deserialize(StringDeserializer::new(self.current.0.clone())).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        let (name, value) = std::mem::take(&mut self.current);
        if self.is_variant {
            return seed.deserialize(Tree(Tree(value).object()?.into()));
        }
        seed.deserialize(Tree(value)).map_err(|error| error.within(format_args!(".{name}")))
    }
}

/// The fields that the members of a tuple struct have not taken yet.
struct Members<'a>(&'a mut Map<String, Value>);

impl<'de> SeqAccess<'de> for Members<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Error> {
        seed.deserialize(Members(self.0)).map(Some)
    }
}

impl<'de> Deserializer<'de> for Members<'_> {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, names: &[&str], visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(Entries::of(names.iter().filter_map(|name| self.0.swap_remove_entry(*name)).collect()))
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom("a member of a tuple struct must be a struct"))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
