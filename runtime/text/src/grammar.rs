//! Structured output: compiles a constraint with llguidance, which gives the mask of allowed next tokens.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, ensure};
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, INVALID_TOKEN, TokEnv, TokRxInfo, TokTrie};
use serde_json::{Value, json};
use shardwright_engine::Grammar;

use crate::{Function, Vocabulary};

/// The whitespace allowed in JSON: enough to indent, but bounded, so that a model cannot emit it for ever.
const WHITESPACE: &str = r"[ ]|\n[ \t]{0,24}";

#[derive(Debug)]
pub enum Constraint {
    Schema(Value),
    Regex(String),
    Choice(Vec<String>),
    /// A call to one of these functions, in the format [`ToolFormat::Llama3Json`](super::ToolFormat::Llama3Json).
    Calls {
        functions: Vec<Function>,
        parallel: bool,
    },
}

/// Indexes the vocabulary on first use, because that takes time and memory.
#[derive(Default)]
pub(super) struct GrammarCompiler(OnceLock<Result<ParserFactory>>);

impl GrammarCompiler {
    pub fn compile(
        &self,
        constraint: &Constraint,
        vocabulary: &Vocabulary,
        end_tokens: &BTreeSet<u32>,
    ) -> Result<Matcher> {
        let factory =
            self.0.get_or_init(|| factory(vocabulary, end_tokens)).as_ref().map_err(|error| anyhow!("{error}"))?;
        let grammar = match constraint {
            Constraint::Schema(schema) => TopLevelGrammar::from_json_schema(with_options(schema)),
            Constraint::Regex(pattern) => TopLevelGrammar::from_regex(pattern),
            Constraint::Choice(choices) => {
                let literals: Vec<String> = choices.iter().map(|choice| json!(choice).to_string()).collect();
                TopLevelGrammar::from_lark(format!("start: CHOICE\nCHOICE: {}", literals.join(" | ")))
            }
            Constraint::Calls { functions, parallel } => TopLevelGrammar::from_lark(calls(functions, *parallel)),
        };
        let mut grammar = Matcher(llguidance::Matcher::new(factory.create_parser(grammar)));
        // Compute the first mask now: some grammar errors only show there, and it is the slowest mask.
        grammar.token_bitmask()?;
        Ok(grammar)
    }
}

/// A compiled constraint, and the output's position in it.
pub struct Matcher(llguidance::Matcher);

impl Clone for Matcher {
    /// A deep clone, because llguidance's plain clone shares a lock with the original.
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Grammar for Matcher {
    fn token_bitmask(&mut self) -> Result<Vec<u32>> {
        let mask = self.0.compute_mask_or_eos().map_err(shorten_error)?;
        ensure!(!mask.is_zero(), "no output can satisfy it");
        Ok(mask.as_slice().to_vec())
    }

    fn accept_token(&mut self, token: u32) -> Result<bool> {
        self.0.consume_token(token).map_err(shorten_error)?;
        Ok(self.0.is_stopped())
    }
}

/// Keeps the start of llguidance's error. The rest lists the whole grammar.
fn shorten_error(error: anyhow::Error) -> anyhow::Error {
    let text: String = error.to_string().chars().take(400).collect();
    anyhow!("the grammar cannot be followed: {}", text.trim())
}

fn factory(vocabulary: &Vocabulary, end_tokens: &BTreeSet<u32>) -> Result<ParserFactory> {
    let bytes = |token: u32| {
        let is_markup = vocabulary.special(token).is_some() || end_tokens.contains(&token);
        is_markup.then_some(TokTrie::SPECIAL_TOKEN_MARKER).into_iter().chain(vocabulary.bytes(token)).collect()
    };
    let tokens: Vec<Vec<u8>> = (0..vocabulary.size as u32).map(bytes).collect();
    let mut trie = TokTrie::from(&TokRxInfo::new(vocabulary.size as u32, INVALID_TOKEN), &tokens);
    if !end_tokens.is_empty() {
        trie = trie.with_eos_tokens(&Vec::from_iter(end_tokens.iter().copied()));
    }
    let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
    // Verbose errors would quote the generated text.
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

fn with_options(schema: &Value) -> Value {
    let mut schema = schema.clone();
    if let Some(fields) = schema.as_object_mut() {
        fields.entry("x-guidance").or_insert(json!({"whitespace_pattern": WHITESPACE}));
    }
    schema
}

/// A Lark grammar for tool calls. Each function's schema is a separate `%json` rule, so its `$ref`s still resolve.
fn calls(functions: &[Function], parallel: bool) -> String {
    let more = if parallel { r#"("\n" call)*"# } else { "" };
    let names: Vec<String> = (0..functions.len()).map(|index| format!("call_{index}")).collect();
    let rules = functions.iter().zip(&names).map(|(function, rule)| {
        let head = json!(format!(r#"{{"name": {}, "arguments": "#, json!(function.name)));
        let mut schema = with_options(&function.parameters);
        schema["type"] = "object".into();
        format!("{rule}: {head} {rule}_arguments \"}}\"\n{rule}_arguments: %json {schema}\n")
    });
    format!("start: call {more}\ncall: {}\n{}", names.join(" | "), rules.collect::<String>())
}
