//! Text processing: the tokenizer, chat templates, detokenization, stop strings, grammars and tool-call parsers.

mod chat;
mod detokenizer;
mod encoder;
#[cfg(test)]
mod fuzz;
mod grammar;
mod processor;
mod stop;
mod template;
mod tools;
mod vocabulary;

pub use self::chat::{Chat, Conversation};
pub use self::detokenizer::{Detokenizer, SpecialTokens};
pub use self::encoder::{Encoding, Span, Wanted};
pub use self::grammar::{Constraint, GrammarSource, Matcher, TRIAL_COMMAND, TrialLimits, Verdict, run_trial};
pub use self::processor::TextProcessor;
pub use self::stop::StopFilter;
pub use self::tools::{Delta, Function, ToolCallParser, ToolFormat};
pub use self::vocabulary::Vocabulary;
