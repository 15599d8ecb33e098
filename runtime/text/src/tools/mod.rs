//! Tool calls: the formats in which models write them, and a streaming parser.

mod object;
mod parser;
#[cfg(test)]
mod tests;

use serde_json::Value;

pub use self::parser::{Delta, ToolCallParser};

#[derive(Clone, Debug)]
pub struct Function<'a> {
    pub name: &'a str,
    /// A JSON schema, which is an object. `None` if it takes no arguments.
    pub parameters: Option<&'a Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum ToolFormat {
    /// Each call between <tool_call> tags, as Hermes and Qwen write it
    Hermes,
    /// A reply that is just JSON objects, perhaps after <|python_tag|>
    #[value(name = "llama3_json")]
    Llama3Json,
    /// [TOOL_CALLS] and a list of calls, or a name and its arguments
    Mistral,
}

impl ToolFormat {
    /// Guesses the format from a chat template, which renders past calls in the format that the model generates.
    pub(super) fn of_template(source: &str) -> Option<Self> {
        let has = |text| source.contains(text);
        if has("[TOOL_CALLS]") {
            Some(Self::Mistral)
        } else if has("<tool_call>") && !has("<function=") && !has("<arg_key>") {
            Some(Self::Hermes)
        } else {
            (has("ipython") && has("parameters")).then_some(Self::Llama3Json)
        }
    }

    /// The format's delimiters. The first opens a call. A tokenizer may have any of them as a special token.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &["<tool_call>", "</tool_call>"],
            Self::Llama3Json => &["<|python_tag|>"],
            Self::Mistral => &["[TOOL_CALLS]", "[ARGS]"],
        }
    }
}
