//! What a model writes around a constrained answer, or in place of it: a prefix, or tool calls in its own format.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::json;

use super::lark;
use crate::CallTemplate;
use crate::parser::Function;
use crate::vocabulary::Vocabulary;

/// The name of the grammar that frames the answer's.
const FRAME: &str = "frame";
/// Starts the name of each of its rules for a special token.
const TOKEN_RULE: &str = "token_";
/// Ends the name of each of its rules for a function's arguments.
const ARGUMENTS_RULE: &str = "_arguments";
/// A special token of llguidance's single-byte vocabulary.
const STAND_IN: u32 = 256;

/// The output is `answer_prefix` and then the constraint, or else calls. Special tokens in these texts are matched as
/// tokens.
#[derive(Default)]
pub struct Framing<'a> {
    pub answer_prefix: &'a str,
    pub or_calls: Option<OptionalCalls<'a>>,
}

pub struct OptionalCalls<'a> {
    pub functions: Vec<Function<'a>>,
    pub parallel: bool,
    pub template: CallTemplate,
}

impl Framing<'_> {
    pub(super) fn around(&self, mut answer: TopLevelGrammar, vocabulary: &Vocabulary) -> TopLevelGrammar {
        let calls = self.or_calls.as_ref().filter(|calls| !calls.functions.is_empty());
        if calls.is_none() && self.answer_prefix.is_empty() {
            return answer;
        }
        let texts = Vec::from_iter(calls.into_iter().flat_map(OptionalCalls::texts).chain([self.answer_prefix]));
        let speller = Speller::new(&texts, calls.is_some_and(OptionalCalls::is_bare_json), vocabulary);
        let mut rules = format!("start: {} @answer", speller.spell(self.answer_prefix));
        if let Some(calls) = calls {
            rules += &format!(" | calls\n{}", calls.rules(&speller));
        }
        rules.extend(speller.special_tokens.iter().map(|(token, _)| format!("\n{TOKEN_RULE}{token}: <[{token}]>")));
        answer.grammars[0].name = Some("answer".into());
        answer.grammars.insert(0, GrammarWithLexer { name: Some(FRAME.into()), ..GrammarWithLexer::from_lark(rules) });
        answer
    }
}

impl OptionalCalls<'_> {
    fn texts(&self) -> [&str; 6] {
        let CallTemplate { start, before_name, before_arguments, after_arguments, separator, end, .. } = self.template;
        [start, before_name, before_arguments, after_arguments, separator, end]
    }

    fn is_bare_json(&self) -> bool {
        let start = if self.template.is_start_optional { "" } else { self.template.start };
        [start, self.template.before_name].concat().trim_start_matches('[').starts_with('{')
    }

    fn rules(&self, speller: &Speller) -> String {
        let CallTemplate { before_name, before_arguments, .. } = self.template;
        let [start, _, _, after_arguments, separator, end] = self.texts().map(|text| speller.spell(text));
        let start = if self.template.is_start_optional { format!("({start})?") } else { start };
        let more = if self.parallel { format!("({separator} call)*") } else { String::new() };
        let names = Vec::from_iter((0..self.functions.len()).map(|index| format!("call_{index}")));
        let mut rules = format!("calls: {start} call {more} {end}\ncall: ({}) {after_arguments}", names.join(" | "));
        for (function, rule) in self.functions.iter().zip(names) {
            let quoted = json!(function.name).to_string();
            let name = if before_name.ends_with('"') { &quoted[1..quoted.len() - 1] } else { function.name };
            let head = speller.spell(&[before_name, name, before_arguments].concat());
            let arguments = lark::lenient_arguments(function);
            rules += &format!("\n{rule}: {head} {rule}{ARGUMENTS_RULE}\n{rule}{ARGUMENTS_RULE}: {arguments}");
        }
        rules
    }
}

/// Writes fixed text in Lark.
struct Speller<'a> {
    /// Those that occur in the texts, longest first.
    special_tokens: Vec<(u32, &'a str)>,
    /// While a call could still be the answer, the answer's grammar skips its whitespace before this one sees it.
    is_whitespace_optional: bool,
}

impl<'a> Speller<'a> {
    fn new(texts: &[&str], is_whitespace_optional: bool, vocabulary: &'a Vocabulary) -> Self {
        let occurs =
            |(_, special): &(u32, &str)| !special.is_empty() && texts.iter().any(|text| text.contains(special));
        let mut special_tokens = Vec::from_iter(vocabulary.special_tokens().filter(occurs));
        special_tokens.sort_by_key(|(token, text)| (std::cmp::Reverse(text.len()), *token));
        Self { special_tokens, is_whitespace_optional }
    }

    fn spell(&self, mut text: &str) -> String {
        let mut items = Vec::new();
        while !text.is_empty() {
            let found = self.special_tokens.iter().filter_map(|(token, own)| Some((text.find(own)?, token, own.len())));
            let next = found.min_by_key(|(at, ..)| *at);
            let (plain, rest) = text.split_at(next.map_or(text.len(), |(at, ..)| at));
            for lexeme in lexemes(plain) {
                let is_optional = self.is_whitespace_optional && lexeme.trim_ascii().is_empty();
                items.push(lark::literal(lexeme) + if is_optional { "?" } else { "" });
            }
            items.extend(next.map(|(_, token, _)| format!("{TOKEN_RULE}{token}")));
            text = &rest[next.map_or(0, |(.., length)| length)..];
        }
        items.join(" ")
    }
}

/// Divides text as JSON is divided: into quoted strings, words and single characters.
///
/// llguidance's lexer takes the longest match and never goes back. So two alternatives that begin alike, such as a call
/// and an object, both stay possible only while their lexemes end in the same places.
fn lexemes(mut text: &str) -> impl Iterator<Item = &str> {
    let is_in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    std::iter::from_fn(move || {
        let length = match text.chars().next()? {
            '"' => text[1..].find('"').map_or(1, |at| at + 2),
            first if is_in_word(first) => text.find(|letter| !is_in_word(letter)).unwrap_or(text.len()),
            first => first.len_utf8(),
        };
        let lexeme;
        (lexeme, text) = text.split_at(length);
        Some(lexeme)
    })
}

/// Makes a framed grammar compile with the single-byte vocabulary, which lacks the model's special tokens.
pub fn replace_special_tokens(grammar: &mut TopLevelGrammar) {
    replace_rules(grammar, |name, _| name.starts_with(TOKEN_RULE).then(|| format!("<[{STAND_IN}]>")));
}

/// Lets each optional call whose schema does not compile take any object, since the model may never make that call.
/// Returns whether there was one.
pub fn relax_arguments(grammar: &mut TopLevelGrammar, compiles: impl Fn(TopLevelGrammar) -> bool) -> bool {
    replace_rules(grammar, |name, body| {
        let fails = name.ends_with(ARGUMENTS_RULE) && !compiles(TopLevelGrammar::from_lark(format!("start:{body}")));
        fails.then(lark::any_object)
    })
}

/// Gives the frame's rules the bodies that `replace` returns for their names and bodies. Returns whether it did so.
fn replace_rules(grammar: &mut TopLevelGrammar, replace: impl Fn(&str, &str) -> Option<String>) -> bool {
    let frame = grammar.grammars.first_mut().filter(|first| first.name.as_deref() == Some(FRAME));
    let Some(rules) = frame.and_then(|frame| frame.lark_grammar.as_mut()) else { return false };
    let mut has_replaced = false;
    let rewrite = |line: &str| {
        let new = line.split_once(':').and_then(|(name, body)| Some(format!("{name}: {}\n", replace(name, body)?)));
        has_replaced |= new.is_some();
        new.unwrap_or_else(|| format!("{line}\n"))
    };
    *rules = rules.lines().map(rewrite).collect();
    has_replaced
}
