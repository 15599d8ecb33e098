//! Structured output, by llguidance. A constraint becomes a [`GrammarSource`], which gets a trial in a process of its
//! own, and only then is compiled into a [`Matcher`].

mod framing;
mod gbnf;
mod lark;
mod lookahead;
mod matcher;
mod references;
mod schema;
mod source;
#[cfg(test)]
mod tests;
mod trial;

pub use self::framing::{Framing, OptionalCalls};
pub(crate) use self::matcher::GrammarCompiler;
pub use self::matcher::Matcher;
pub use self::source::{Constraint, GrammarSource};
pub use self::trial::{TRIAL_COMMAND, TrialLimits, Verdict, run_trial};
