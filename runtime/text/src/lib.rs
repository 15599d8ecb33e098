//! Text processing: the tokenizer, chat templates, detokenization, stop strings, grammars and the parser of thoughts and tool calls.

mod bad_words;
mod chat;
mod cleanup;
mod detokenizer;
mod encoder;
#[cfg(test)]
mod fuzz;
mod grammar;
mod input;
mod languages;
mod parser;
mod processor;
mod segmenter;
mod stop;
mod template;
mod thought;
mod tokenizer;
mod vocabulary;

pub use self::bad_words::bad_word_tokens;
pub use self::chat::{Chat, Conversation};
pub use self::detokenizer::{Detokenizer, SpecialTokens};
pub use self::encoder::{Encoding, Span, Wanted};
pub use self::grammar::{
    Constraint, Framing, GrammarSource, Matcher, OptionalCalls, TRIAL_COMMAND, TrialLimits, Verdict, run_trial,
};
pub use self::input::{EncodedInput, InputOptions};
pub use self::languages::{Languages, TargetLanguage};
pub use self::parser::{
    CallMode, CallTemplate, Delta, Function, OutputParser, ParserConfig, ReasoningFormat, ThoughtMarkers, ToolFormat,
};
pub use self::processor::{TextConfig, TextProcessor};
pub use self::stop::StopFilter;
pub use self::thought::reasoning;
pub use self::vocabulary::Vocabulary;
