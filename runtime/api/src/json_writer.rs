//! JSON that is made as it is written. A reply with log-probabilities is ten times the size of what it is made from,
//! and as a tree of values a hundred times.
//!
//! serde writes a value in one go. So the long parts, [`Array`] and [`Text`], only leave a mark in its output, and
//! are written when the client has read that far.

use std::cell::{Cell, RefCell};
use std::io::Write;
use std::marker::PhantomData;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Serialize, Serializer};

/// About this much is written at a time.
const CHUNK_BYTES: usize = 32 << 10;
/// Escaping makes text up to six times as long.
const TEXT_BYTES: usize = CHUNK_BYTES / 8;
/// JSON never has this byte unescaped.
const MARK: u8 = 0;

thread_local! {
    /// The parts that have left a mark in the value which is being serialized.
    static DEFERRED: RefCell<Vec<Part>> = const { RefCell::new(Vec::new()) };
}

/// Gives the text in chunks.
pub struct Json {
    /// What is left to write, last first.
    stack: Vec<Part>,
}

enum Part {
    Bytes(Vec<u8>),
    Items { rest: Box<dyn Iterator<Item = Json> + Send>, is_open: bool },
    Text { text: Arc<String>, written: usize },
}

impl Json {
    pub fn of(value: &impl Serialize) -> Self {
        let mut text = Vec::with_capacity(256);
        // This fails only on a map whose keys are not scalars, and no reply has one.
        let _ = value.serialize(&mut serde_json::Serializer::with_formatter(&mut text, Marks));
        let mut deferred = DEFERRED.take();
        if deferred.is_empty() {
            return Self { stack: vec![Part::Bytes(text)] };
        }
        let between_marks = text.rsplit(|byte| *byte == MARK).map(|bytes| Part::Bytes(bytes.into()));
        Self { stack: between_marks.flat_map(|bytes| [Some(bytes), deferred.pop()]).flatten().collect() }
    }

    /// Text that is written as it is.
    pub fn raw(text: &str) -> Self {
        Self { stack: vec![Part::Bytes(text.into())] }
    }

    pub fn between(mut self, before: String, after: &str) -> Self {
        self.stack.insert(0, Part::Bytes(after.into()));
        self.stack.push(Part::Bytes(before.into()));
        self
    }

    pub fn is_done(&self) -> bool {
        self.stack.is_empty()
    }

    pub fn next_chunk(&mut self) -> Vec<u8> {
        let mut chunk = Vec::with_capacity(256);
        while chunk.len() < CHUNK_BYTES
            && let Some(part) = self.stack.pop()
        {
            self.write(part, &mut chunk);
        }
        chunk
    }

    fn write(&mut self, part: Part, chunk: &mut Vec<u8>) {
        match part {
            Part::Bytes(bytes) => chunk.extend(bytes),
            Part::Items { mut rest, is_open } => match rest.next() {
                Some(item) => {
                    chunk.push(if is_open { b',' } else { b'[' });
                    self.stack.push(Part::Items { rest, is_open: true });
                    self.stack.extend(item.stack);
                }
                None => chunk.extend(if is_open { "]" } else { "[]" }.as_bytes()),
            },
            Part::Text { text, written } => {
                let end = text.floor_char_boundary(written + TEXT_BYTES);
                let (quoted, has_more) = (serde_json::Value::from(&text[written..end]).to_string(), end < text.len());
                chunk.extend(&quoted.as_bytes()[usize::from(written > 0)..quoted.len() - usize::from(has_more)]);
                self.stack.extend(has_more.then_some(Part::Text { text, written: end }));
            }
        }
    }
}

/// Writes a mark for `serialize_bytes`, which no other part of a reply calls.
struct Marks;

impl serde_json::ser::Formatter for Marks {
    fn write_byte_array<W: ?Sized + Write>(&mut self, writer: &mut W, _: &[u8]) -> std::io::Result<()> {
        writer.write_all(&[MARK])
    }
}

fn defer<S: Serializer>(part: Part, serializer: S) -> Result<S::Ok, S::Error> {
    DEFERRED.with_borrow_mut(|deferred| deferred.push(part));
    serializer.serialize_bytes(&[])
}

/// A list whose items are made as they are written. It is for [`Json::of`], and can be written once.
#[derive(JsonSchema)]
#[schemars(inline, with = "Vec<T>", bound = "T: JsonSchema", description = "")]
pub struct Array<T>(Cell<Option<Box<dyn Iterator<Item = Json> + Send>>>, PhantomData<T>);

impl<T: Serialize> Array<T> {
    pub fn new(items: impl IntoIterator<Item = T, IntoIter: Send + 'static>) -> Self {
        Self(Cell::new(Some(Box::new(items.into_iter().map(|item| Json::of(&item))))), PhantomData)
    }
}

impl<T> Serialize for Array<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let rest = self.0.take().unwrap_or_else(|| Box::new(std::iter::empty()));
        defer(Part::Items { rest, is_open: false }, serializer)
    }
}

/// A string that may be long, and whose clones share it. It is for [`Json::of`].
#[derive(Clone, Default, JsonSchema)]
#[schemars(inline, with = "String", description = "")]
pub struct Text(Arc<String>);

impl From<String> for Text {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.len() <= TEXT_BYTES {
            return serializer.serialize_str(&self.0);
        }
        defer(Part::Text { text: self.0.clone(), written: 0 }, serializer)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Array, CHUNK_BYTES, Json, Text};

    #[test]
    fn the_chunks_are_small_and_join_to_what_serde_would_write() {
        let text = "é\0\"語".repeat(30_000);
        let rows = Array::new((0..20_000).map(|at| (at, Array::new(0..at % 3))));
        let lazy = ("\0", Text::from(text.clone()), rows, Text::default());
        let (mut json, mut written) = (Json::of(&lazy).between("data: ".into(), "\n"), Vec::new());
        while !json.is_done() {
            let chunk = json.next_chunk();
            assert!(chunk.len() < 2 * CHUNK_BYTES);
            written.extend(chunk);
        }
        let rows = Vec::from_iter((0..20_000).map(|at| (at, Vec::from_iter(0..at % 3))));
        assert_eq!(String::from_utf8(written).unwrap(), format!("data: {}\n", json!(["\0", text, rows, ""])));
    }
}
