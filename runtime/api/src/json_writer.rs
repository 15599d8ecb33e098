//! JSON that is made as it is written. A reply with log-probabilities is ten times the size of what it is made from,
//! and as a tree of values a hundred times.

use serde_json::Value;

/// About this much is written at a time.
const CHUNK_BYTES: usize = 32 << 10;

pub enum Json {
    Value(Value),
    Object(Object),
    Array(Box<dyn Iterator<Item = Json> + Send>),
    /// Written as it is.
    Raw(&'static str),
}

#[derive(Default)]
pub struct Object(Vec<(&'static str, Json)>);

impl Json {
    pub fn array<T: Into<Self> + 'static>(items: impl Iterator<Item = T> + Send + 'static) -> Self {
        Self::Array(Box::new(items.map(T::into)))
    }

    pub fn or_null(json: Option<impl Into<Self>>) -> Self {
        json.map_or(Self::Value(Value::Null), Into::into)
    }
}

impl<T: Into<Value>> From<T> for Json {
    fn from(value: T) -> Self {
        Self::Value(value.into())
    }
}

impl From<Object> for Json {
    fn from(object: Object) -> Self {
        Self::Object(object)
    }
}

impl Object {
    /// `name` must need no escaping.
    pub fn with(mut self, name: &'static str, value: impl Into<Json>) -> Self {
        self.0.push((name, value.into()));
        self
    }

    /// Leaves the field out if there is no value.
    pub fn with_some(mut self, name: &'static str, value: Option<impl Into<Json>>) -> Self {
        self.0.extend(value.map(|value| (name, value.into())));
        self
    }
}

/// Gives the text in chunks.
pub struct JsonWriter {
    /// What is left to write, last first.
    stack: Vec<Part>,
}

enum Part {
    Whole(Json),
    Items { rest: Box<dyn Iterator<Item = Json> + Send>, separator: &'static str },
    String { text: String, written: usize },
}

impl JsonWriter {
    /// Writes `parts` one after another.
    pub fn new<const N: usize>(parts: [Json; N]) -> Self {
        Self { stack: parts.into_iter().rev().map(Part::Whole).collect() }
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
        let raw = |text| Part::Whole(Json::Raw(text));
        match part {
            Part::Whole(Json::Raw(text)) => chunk.extend(text.as_bytes()),
            Part::Whole(Json::Value(Value::String(text))) if text.len() > CHUNK_BYTES / 8 => {
                self.stack.extend([raw("\""), Part::String { text, written: 0 }, raw("\"")]);
            }
            // Writing a value to a vector cannot fail.
            Part::Whole(Json::Value(value)) => drop(serde_json::to_writer(chunk, &value)),
            Part::Whole(Json::Object(Object(fields))) => {
                chunk.push(b'{');
                self.stack.push(raw("}"));
                for (index, (name, value)) in fields.into_iter().enumerate().rev() {
                    self.stack.extend([
                        Part::Whole(value),
                        raw("\":"),
                        raw(name),
                        raw(if index > 0 { ",\"" } else { "\"" }),
                    ]);
                }
            }
            Part::Whole(Json::Array(rest)) => {
                self.stack.extend([raw("]"), Part::Items { rest, separator: "" }, raw("[")]);
            }
            Part::Items { mut rest, separator } => {
                if let Some(item) = rest.next() {
                    self.stack.extend([Part::Items { rest, separator: "," }, Part::Whole(item), raw(separator)]);
                }
            }
            Part::String { text, written } => {
                let end = text.floor_char_boundary(written + CHUNK_BYTES / 8);
                let quoted = Value::from(&text[written..end]).to_string();
                chunk.extend(&quoted.as_bytes()[1..quoted.len() - 1]);
                self.stack.extend((end < text.len()).then_some(Part::String { text, written: end }));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{CHUNK_BYTES, Json, JsonWriter, Object};

    #[test]
    fn the_chunks_are_small_and_join_to_what_serde_would_write() {
        let text = "é\u{1}\"語".repeat(30_000);
        let rows = (0..20_000).map(|at| Object::default().with_some("at", (at > 0).then_some(at)));
        let lazy =
            Object::default().with("text", &*text).with("rows", Json::array(rows)).with("none", Json::array(0..0));
        let (mut writer, mut written) = (JsonWriter::new([Json::Raw("data: "), lazy.into()]), Vec::new());
        while !writer.is_done() {
            let chunk = writer.next_chunk();
            assert!(chunk.len() < 2 * CHUNK_BYTES);
            written.extend(chunk);
        }
        let rows = Vec::from_iter((0..20_000).map(|at| if at > 0 { json!({"at": at}) } else { json!({}) }));
        assert_eq!(
            String::from_utf8(written).unwrap(),
            format!("data: {}", json!({"text": text, "rows": rows, "none": []}))
        );
    }
}
