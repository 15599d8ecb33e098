//! A streaming parser that splits a model's output into reasoning, content and tool calls.
//!
//! Text passes through four stages, each of which holds back only what it cannot yet decide:
//!
//! 1. `reasoning` takes out thoughts, and the markers around the answer.
//! 2. The stop filter cuts the answer at the first stop string.
//! 3. `calls` takes out tool calls, and writes their arguments as JSON.
//! 4. `stray_tokens` drops the special tokens that were kept for the parser but belonged to no marker.
//!
//! The stages know no model. The formats are entries in `reasoning_formats` and `tool_formats`.

mod broken;
mod calls;
mod delta;
mod input;
mod json_call;
mod literal;
mod reasoning;
mod reasoning_formats;
mod schema;
mod stray_tokens;
#[cfg(test)]
mod tests;
mod tool_formats;
mod xml;

use std::sync::Arc;

pub use self::calls::CallMode;
use self::calls::CallParser;
pub use self::delta::Delta;
use self::reasoning::{Part, Place, ReasoningParser, Receiver};
pub use self::reasoning_formats::{ReasoningFormat, ThoughtMarkers};
pub use self::schema::Function;
use self::stray_tokens::StrayTokens;
pub use self::tool_formats::{CallTemplate, ToolFormat};
use crate::detokenizer::SpecialTokens;
use crate::stop::StopFilter;
use crate::vocabulary::Vocabulary;

pub struct ParserConfig<'a> {
    pub reasoning: ReasoningFormat,
    pub calls: CallMode,
    pub functions: &'a [Function<'a>],
    pub stops: StopFilter,
}

/// Parses one choice. A clone is cheap.
#[derive(Clone)]
pub struct OutputParser {
    reasoning: ReasoningParser,
    stops: StopFilter,
    calls: CallParser,
    stray_tokens: StrayTokens,
    markers: Arc<[&'static str]>,
    /// Whether `calls` understands the header of a message to a tool. If not, the message's body is content.
    reads_call_headers: bool,
}

impl OutputParser {
    pub fn new(ParserConfig { reasoning, calls, functions, stops }: ParserConfig) -> Self {
        let call_markers = calls.format().map(|format| format.syntax().markers()).unwrap_or_default();
        let is_constrained = matches!(calls, CallMode::Forced | CallMode::CallOrFormat(_));
        Self {
            reasoning: ReasoningParser::new(reasoning.syntax(), is_constrained),
            stops,
            calls: CallParser::new(calls, functions),
            stray_tokens: StrayTokens::default(),
            markers: [reasoning.syntax().markers(), call_markers].concat().into(),
            reads_call_headers: calls.format() == Some(ToolFormat::Harmony),
        }
    }

    /// Call it before any text, if a grammar writes the answer. Nothing in that is then taken for a marker.
    pub fn constrain(&mut self) {
        self.reasoning.constrain();
    }

    /// Call it before any text, if the prompt has opened a thought.
    pub fn start_in_thought(&mut self) {
        self.reasoning.start_in_thought();
    }

    /// The special tokens that the detokenizer must keep.
    pub fn special_tokens(&self) -> SpecialTokens {
        SpecialTokens::Within(self.markers.clone())
    }

    /// Keeps [those tokens](Self::special_tokens) out of the reasoning and the content. Only the vocabulary knows which
    /// markers are special tokens, and which are text that must not be lost.
    pub fn skip_special_tokens(&mut self, vocabulary: &Vocabulary) {
        if !self.markers.is_empty() {
            let kept = self.special_tokens();
            let stray = vocabulary.special_tokens().map(|(_, text)| text).filter(|text| kept.shows(text));
            self.stray_tokens = StrayTokens::new(stray.map(String::from).collect());
        }
    }

    /// `may_stop` is false while stop strings do not yet apply. A stop string ends the output, as `is_last` does.
    pub fn push(&mut self, text: &str, may_stop: bool, is_last: bool) -> Vec<Delta> {
        if self.stop_string().is_some() {
            return Vec::new();
        }
        let mut deltas = Vec::new();
        let (stops, calls, reads_call_headers) = (&mut self.stops, &mut self.calls, self.reads_call_headers);
        self.reasoning.push(
            text,
            is_last,
            &mut Stages { stops, calls, deltas: &mut deltas, may_stop, reads_call_headers },
        );
        let is_last = is_last || self.stop_string().is_some();
        if is_last {
            self.calls.push(&self.stops.flush(), true, &mut deltas);
        }
        self.stray_tokens.filter(deltas, is_last)
    }

    /// The stop string that ended the output.
    pub fn stop_string(&self) -> Option<&str> {
        self.stops.found()
    }

    /// Whether the last push belonged to a thought, or to its markers.
    pub fn is_reasoning(&self) -> bool {
        self.reasoning.is_reasoning()
    }

    /// The bytes that its clones share.
    pub fn memory(&self) -> usize {
        self.stops.memory() + self.calls.memory() + self.stray_tokens.memory() + size_of_val(&*self.markers)
    }
}

/// The stop filter and the call parser, during one push.
struct Stages<'a> {
    stops: &'a mut StopFilter,
    calls: &'a mut CallParser,
    deltas: &'a mut Vec<Delta>,
    may_stop: bool,
    reads_call_headers: bool,
}

impl Stages<'_> {
    /// A stop string does not span a part to which it does not apply.
    fn flush_stops(&mut self) {
        self.calls.push(&self.stops.flush(), false, self.deltas);
    }
}

impl Receiver for Stages<'_> {
    fn receive(&mut self, part: Part) {
        if self.stops.found().is_some() {
            return;
        }
        if let (Part::Answer(text), true) = (&part, self.may_stop) {
            return self.calls.push(&self.stops.push(text), false, self.deltas);
        }
        self.flush_stops();
        match part {
            Part::Thought(text) => Delta::Reasoning(text).append_to(self.deltas),
            Part::CallHeader(_) if !self.reads_call_headers => {}
            // The header may begin with `to=`, which alone is too common in text to be an opening marker.
            Part::CallHeader(text) => self.calls.push(&format!("<|start|>assistant{text}"), false, self.deltas),
            Part::Answer(text) => self.calls.push(&text, false, self.deltas),
            Part::MessageEnd => self.calls.end_message(self.deltas),
        }
    }

    fn place(&mut self) -> Place {
        self.flush_stops();
        self.calls.place()
    }
}
