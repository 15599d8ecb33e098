//! Splits the answer into content and tool calls. Text that looked like a call but is not one is emitted as content.

use std::mem::{replace, take};
use std::sync::Arc;

use super::broken::BrokenCall;
use super::delta::Delta;
use super::input::{Input, Partial, Progress, advance};
use super::json_call::JsonCall;
use super::literal::Literal;
use super::reasoning::Place;
use super::schema::{Function, Signatures};
use super::tool_formats::{Arguments, BARE, ToolFormat, ToolSyntax};
use super::xml::XmlArguments;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallMode {
    /// The whole answer is content.
    None,
    /// The model may write calls in its own format anywhere in the answer.
    Auto(ToolFormat),
    /// A grammar makes the answer a series of JSON calls.
    Forced,
    /// A grammar makes the answer either calls by [`ToolFormat::call_template`], or content.
    CallOrFormat(ToolFormat),
}

impl CallMode {
    pub(super) fn format(self) -> Option<ToolFormat> {
        match self {
            Self::None | Self::Forced => None,
            Self::Auto(format) | Self::CallOrFormat(format) => Some(format),
        }
    }
}

#[derive(Clone)]
pub struct CallParser {
    mode: CallMode,
    syntax: ToolSyntax,
    signatures: Arc<Signatures>,
    state: State,
    unread: String,
    /// Text that is dropped if a call follows, and is content otherwise.
    held: String,
    /// An opening marker has come since the last content.
    has_marker: bool,
}

#[derive(Clone)]
enum State {
    /// In content, where an opening marker may come.
    Content,
    /// In content that lasts to the end.
    Verbatim,
    /// Where a call may begin: after an opening marker, after a call, or at the start of the answer. Llama 3 writes no
    /// marker there, nor do small models of any family.
    Between {
        follows_call: bool,
    },
    InCall(Call),
    InBrokenCall(BrokenCall),
}

#[derive(Clone)]
struct Call {
    name: String,
    reader: Reader,
    /// A call is emitted together with the start of its arguments. Until then it may turn out to be content.
    is_emitted: bool,
}

#[derive(Clone)]
enum Reader {
    Whole(JsonCall),
    Literal(Literal),
    Xml(XmlArguments),
}

impl Reader {
    /// Writes what was held back or left `unread`, when the call goes no further.
    fn cut_off(&mut self, unread: &str, arguments: &mut String) {
        match self {
            Self::Whole(call) => call.cut_off(unread, arguments),
            Self::Literal(literal) => literal.cut_off(unread, arguments),
            Self::Xml(xml) => xml.cut_off(unread, arguments),
        }
    }

    /// The reader of what is left after an invalid step.
    fn rest(&self) -> BrokenCall {
        let depth = match self {
            Self::Whole(call) => return call.rest(),
            Self::Literal(literal) => Some(literal.depth()).filter(|depth| *depth > 0),
            Self::Xml(_) => None,
        };
        BrokenCall { depth, is_wrapped: false, has_arguments: false }
    }
}

impl CallParser {
    pub fn new(mode: CallMode, functions: &[Function]) -> Self {
        let syntax = mode.format().map_or(BARE, ToolFormat::syntax);
        let needs_types = syntax.headers.iter().any(|(_, arguments)| matches!(arguments, Arguments::Xml(_)));
        Self {
            mode,
            syntax,
            signatures: Arc::new(Signatures::new(functions, needs_types)),
            state: if mode == CallMode::None { State::Verbatim } else { State::Between { follows_call: false } },
            unread: String::new(),
            held: String::new(),
            has_marker: mode == CallMode::Forced,
        }
    }

    pub fn memory(&self) -> usize {
        self.signatures.memory()
    }

    pub fn place(&self) -> Place {
        match &self.state {
            State::Between { follows_call: true } => Place::AfterCall,
            State::InBrokenCall(call) if call.depth == Some(0) => Place::AfterCall,
            State::InCall(_) | State::InBrokenCall(_) => Place::InCall,
            State::Content | State::Verbatim | State::Between { .. } => Place::InContent,
        }
    }

    /// A call cannot outlast its message.
    pub fn end_message(&mut self, deltas: &mut Vec<Delta>) {
        if matches!(self.state, State::InCall(_) | State::InBrokenCall(_)) {
            self.push("", true, deltas);
            self.state = State::Between { follows_call: true };
        }
    }

    pub fn push(&mut self, text: &str, is_last: bool, deltas: &mut Vec<Delta>) {
        let mut unread = take(&mut self.unread) + text;
        advance(&mut unread, false, |input| self.step(input, deltas));
        if is_last && !self.is_cut_off_in_closing_marker(&unread) {
            advance(&mut unread, true, |input| self.step(input, deltas));
            self.finish(&take(&mut unread), deltas);
        }
        self.unread = unread;
    }

    fn step(&mut self, input: &mut Input, deltas: &mut Vec<Delta>) -> Partial<()> {
        match self.state {
            State::Verbatim => Delta::Content(input.next()?.into()).append_to(deltas),
            State::Content if input.sees_any(self.syntax.opens)? => self.state = State::Between { follows_call: false },
            State::Content => {
                let character = input.next()?;
                self.held.push(character);
                if !character.is_whitespace() {
                    Delta::Content(take(&mut self.held)).append_to(deltas);
                }
            }
            State::Between { follows_call } => self.between(follows_call, input, deltas)?,
            State::InCall(_) => self.in_call(input, deltas)?,
            State::InBrokenCall(ref mut call) => {
                let mut arguments = String::new();
                if call.step(input, &self.syntax, &mut arguments)? == Progress::Done {
                    self.state = State::Between { follows_call: true };
                }
                Delta::Arguments(arguments).append_to(deltas);
            }
        }
        Ok(())
    }

    fn between(&mut self, follows_call: bool, input: &mut Input, deltas: &mut Vec<Delta>) -> Partial<()> {
        let (before, character) = (*input, input.peek()?);
        let has_marker = self.has_marker || input.sees_any(self.syntax.opens)?;
        // Under a grammar for the answer, bare JSON is that answer.
        let takes_json = has_marker || !matches!(self.mode, CallMode::CallOrFormat(_));
        if let Some(call) = self.eat_header(has_marker, input)? {
            self.state = State::InCall(call);
        } else if input.eat_any(self.syntax.opens)? || input.eat("[")? {
            self.state = State::Between { follows_call: false };
        } else if follows_call && self.eat_separator(input)? {
            return Ok(());
        } else if character == '{' && (takes_json || self.sees_unmarked_call(*input)?) {
            let reader = Reader::Whole(JsonCall::new(self.syntax.name_is_key, has_marker));
            self.state = State::InCall(Call { name: String::new(), reader, is_emitted: false });
        } else if !eat_whitespace(input)? {
            self.return_to_content(deltas);
            return Ok(());
        }
        self.has_marker = has_marker;
        self.held += input.since(before);
        Ok(())
    }

    /// Whether the object that comes next starts as a grammar writes a call whose opening marker is optional.
    fn sees_unmarked_call(&self, mut input: Input) -> Partial<bool> {
        let Some(head) = self.syntax.unmarked_head.filter(|_| self.held.is_empty()) else { return Ok(false) };
        Ok(input.eat("{")? && input.pattern(head)?.is_some_and(|name| self.signatures.has(name)) && input.eat("{")?)
    }

    fn eat_separator(&self, input: &mut Input) -> Partial<bool> {
        Ok(eat_whitespace(input)? || input.eat_any(self.syntax.closes)? || input.eat_any([",", ";", "]", "}"])?)
    }

    fn eat_header(&self, has_marker: bool, input: &mut Input) -> Partial<Option<Call>> {
        for (pattern, arguments) in self.syntax.headers {
            let mut after = *input;
            if let Some(name) = after.pattern(pattern)?.filter(|name| self.is_callable(name, has_marker)) {
                let reader = match *arguments {
                    Arguments::Json => Reader::Literal(Literal::object(None)),
                    Arguments::Quoted(quote) => Reader::Literal(Literal::object(Some(quote))),
                    Arguments::Keywords => Reader::Literal(Literal::keywords()),
                    Arguments::Xml(tags) => Reader::Xml(XmlArguments::new(tags)),
                };
                *input = after;
                return Ok(Some(Call { name: name.to_owned(), reader, is_emitted: false }));
            }
        }
        Ok(None)
    }

    /// Without a marker, only the name of one of the request's functions tells a call from an answer.
    fn is_callable(&self, name: &str, has_marker: bool) -> bool {
        (has_marker && !self.syntax.is_ambiguous) || self.signatures.has(name)
    }

    fn in_call(&mut self, input: &mut Input, deltas: &mut Vec<Delta>) -> Partial<()> {
        let State::InCall(Call { name, reader, is_emitted }) = &mut self.state else { return Ok(()) };
        input.expect_more();
        let (before, mut arguments) = (*input, String::new());
        let progress = match reader {
            Reader::Whole(call) => call.step(input, name, &mut arguments)?,
            Reader::Literal(literal) => literal.step(input, &mut arguments)?,
            Reader::Xml(xml) => xml.step(input, |key| self.signatures.types(name, key), &mut arguments)?,
        };
        let mut has_call = *is_emitted;
        if !has_call {
            self.held += input.since(before);
        }
        let is_free_text = self.syntax.takes_free_text && matches!(reader, Reader::Literal(_));
        let breaks = progress == Progress::Invalid && (has_call || is_free_text);
        // Closing broken arguments would make up a call that the model did not write, so they stay as written.
        let rest = breaks.then(|| {
            reader.cut_off("", &mut arguments);
            reader.rest()
        });
        if !has_call && (breaks || !arguments.is_empty()) {
            *is_emitted = true;
            let name = name.clone();
            if !self.is_callable(&name, self.has_marker) {
                self.return_to_content(deltas);
                return Ok(());
            }
            self.held.clear();
            Delta::Call(name).append_to(deltas);
            has_call = true;
        }
        Delta::Arguments(arguments).append_to(deltas);
        match (progress, rest) {
            (_, Some(rest)) => self.state = State::InBrokenCall(rest),
            (Progress::Reading, _) => {}
            (Progress::Done, _) if has_call => self.state = State::Between { follows_call: true },
            (Progress::Done | Progress::Invalid, _) => self.return_to_content(deltas),
        }
        Ok(())
    }

    fn return_to_content(&mut self, deltas: &mut Vec<Delta>) {
        Delta::Content(take(&mut self.held)).append_to(deltas);
        self.state = if matches!(self.mode, CallMode::Auto(_)) { State::Content } else { State::Verbatim };
        self.has_marker = false;
    }

    fn is_cut_off_in_closing_marker(&self, unread: &str) -> bool {
        matches!(self.state, State::Between { follows_call: true })
            && self.syntax.closes.iter().any(|close| close.starts_with(unread))
    }

    fn finish(&mut self, unread: &str, deltas: &mut Vec<Delta>) {
        let mut reader = match replace(&mut self.state, State::Verbatim) {
            State::InCall(Call { reader, is_emitted: true, .. }) => reader,
            // Where arguments may be any text, the header alone makes a call.
            State::InCall(Call { name, reader: reader @ Reader::Literal(_), .. }) if self.syntax.takes_free_text => {
                self.held.clear();
                Delta::Call(name).append_to(deltas);
                reader
            }
            _ => return Delta::Content(take(&mut self.held) + unread).append_to(deltas),
        };
        let mut arguments = String::new();
        reader.cut_off(unread, &mut arguments);
        Delta::Arguments(arguments).append_to(deltas);
    }
}

fn eat_whitespace(input: &mut Input) -> Partial<bool> {
    Ok(input.peek()?.is_whitespace() && input.next().is_ok())
}
