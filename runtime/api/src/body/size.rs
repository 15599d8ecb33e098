//! Measures JSON before it is parsed. As a tree of values it can take a hundred times its length.

/// A string's bytes are copied as they are parsed, joined, templated and escaped.
const STRING_BYTE: usize = 8;
/// A key or a value, twice: in the tree, and in what is made from the tree.
const VALUE: usize = 160;
/// The least that an array or an object allocates, likewise.
const CONTAINER: usize = 768;
/// A template may write a value on a line of its own, indented by its depth.
const INDENT: usize = 16;

#[derive(Default)]
pub struct JsonSize {
    pub depth: usize,
    /// Arrays and objects.
    pub containers: usize,
    /// An upper bound on the memory for parsing it and making a prompt of it.
    pub memory: usize,
}

impl JsonSize {
    /// The text need not be valid.
    pub fn of(text: &[u8]) -> Self {
        let (mut size, mut depth, mut bytes) = (Self { memory: VALUE, ..Self::default() }, 0, text.iter());
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => {
                    let before = bytes.len();
                    while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                        bytes.next();
                    }
                    size.memory += (before - bytes.len()) * STRING_BYTE;
                }
                b'[' | b'{' => {
                    depth += 1;
                    (size.depth, size.containers) = (size.depth.max(depth), size.containers + 1);
                    size.memory += CONTAINER + 2 * depth * INDENT;
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                // The first two levels are the body and its lists, which no template indents.
                b',' | b':' => size.memory += VALUE + depth.saturating_sub(2) * INDENT,
                _ => {}
            }
        }
        size
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};
    use shardwright_engine::allocator;
    use shardwright_tests::fuzz::{seeded, values};

    use super::JsonSize;

    fn depth(value: &Value) -> usize {
        match value {
            Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
            Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
            _ => 0,
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn it_finds_the_depth_and_bounds_the_memory(value in values(r#"a \ " [ }, \" {"a":"#), copies in 1..70usize) {
            let whole = json!({"list": vec![value; copies]});
            let text = whole.to_string();
            let (size, (_, used)) = (JsonSize::of(text.as_bytes()), allocator::measure(|| text.parse::<Value>()));
            prop_assert_eq!(size.depth, depth(&whole));
            prop_assert!(used.peak <= size.memory, "{} > {}", used.peak, size.memory);
        }
    }
}
