//! Splits the output into thoughts and the answer, and drops the markers around them.

use std::mem::take;

use super::input::{Input, Partial, advance};
use super::reasoning_formats::ReasoningSyntax;

pub enum Part {
    Thought(String),
    Answer(String),
    /// The header of a message to a tool. Its body follows as an answer.
    CallHeader(String),
    /// The end of a message that was not a thought.
    MessageEnd,
}

/// Where the answer so far ends.
#[derive(PartialEq)]
pub enum Place {
    InContent,
    InCall,
    AfterCall,
}

/// The later stages.
pub trait Receiver {
    fn receive(&mut self, part: Part);
    fn place(&mut self) -> Place;
}

#[derive(Clone)]
pub struct ReasoningParser {
    syntax: ReasoningSyntax,
    /// A grammar writes the answer, so nothing in it is a marker.
    is_constrained: bool,
    state: State,
    unread: String,
    /// Whitespace, which is dropped if a marker follows.
    held: String,
    /// Only newlines have come since the last marker.
    follows_marker: bool,
    has_answered: bool,
    /// The answer's last line has more than whitespace.
    is_in_line: bool,
    /// The answer has an odd number of backticks.
    is_in_code: bool,
    is_reasoning: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Before a thought or an answer.
    Start,
    /// In a thought that the prompt opened, where the model may repeat the marker.
    OpenedByPrompt,
    Thought,
    /// Before an answer.
    AfterThought,
    Answer,
    /// In an answer that lasts to the end.
    Verbatim,
}

impl ReasoningParser {
    pub fn new(syntax: ReasoningSyntax, is_constrained: bool) -> Self {
        let state =
            if syntax.starts.is_empty() && syntax.answer_starts.is_empty() { State::Verbatim } else { State::Start };
        let (unread, held) = Default::default();
        Self {
            syntax,
            is_constrained,
            state,
            unread,
            held,
            follows_marker: false,
            has_answered: false,
            is_in_line: false,
            is_in_code: false,
            is_reasoning: false,
        }
    }

    pub fn constrain(&mut self) {
        self.is_constrained = true;
    }

    pub fn start_in_thought(&mut self) {
        if !self.syntax.ends.is_empty() {
            self.pass_marker(State::OpenedByPrompt);
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.is_reasoning
    }

    pub fn push(&mut self, text: &str, is_last: bool, receiver: &mut impl Receiver) {
        self.is_reasoning = self.is_in_thought();
        let (mut unread, mut parts) = (take(&mut self.unread) + text, Vec::new());
        advance(&mut unread, is_last, |input| self.step(input, &mut parts, receiver));
        // A marker of several tokens counts from its first, unless that could be plain text or a later header.
        let is_opening = unread.contains('>') && self.syntax.starts.iter().any(|start| start.starts_with(&unread));
        self.is_reasoning |= is_opening && self.state == State::Start && !self.follows_marker;
        self.unread = unread;
        if is_last {
            self.release(&mut parts);
        }
        parts.into_iter().for_each(|part| receiver.receive(part));
    }

    fn step(&mut self, input: &mut Input, parts: &mut Vec<Part>, receiver: &mut impl Receiver) -> Partial<()> {
        if self.drops_newlines() && input.peek()? == '\n' {
            input.next()?;
            return Ok(());
        }
        let syntax = &self.syntax;
        match self.state {
            State::Start | State::AfterThought => self.before_text(input, parts)?,
            State::OpenedByPrompt => {
                input.eat_any(syntax.starts)?;
                self.state = State::Thought;
            }
            State::Thought if input.eat_any(syntax.ends)? => {
                self.pass_marker(if syntax.has_messages { State::Start } else { State::AfterThought });
            }
            State::Answer if input.any_pattern(syntax.answer_ends)? => {
                parts.extend(syntax.has_messages.then_some(Part::MessageEnd));
                self.pass_marker(if syntax.has_messages { State::Start } else { State::Answer });
            }
            State::Answer if input.sees_any(syntax.tag_starts())? => {
                let before = *input;
                input.eat_any(syntax.tag_starts())?;
                parts.drain(..).for_each(|part| receiver.receive(part));
                if self.opens_later_thought(input.since(before), receiver.place()) {
                    self.open_thought();
                } else {
                    self.held += input.since(before);
                    self.release(parts);
                }
            }
            State::Thought | State::Answer | State::Verbatim => {
                let character = input.next()?;
                self.held.push(character);
                if self.state != State::Thought || character != '\n' {
                    self.release(parts);
                }
            }
        }
        Ok(())
    }

    fn before_text(&mut self, input: &mut Input, parts: &mut Vec<Part>) -> Partial<()> {
        let (before, answer) = (*input, if self.is_constrained { State::Verbatim } else { State::Answer });
        if input.peek()?.is_whitespace() {
            self.held.push(input.next()?);
        } else if self.eat_start(input)? {
            self.open_thought();
        } else if input.any_pattern(self.syntax.call_headers)? {
            parts.push(Part::CallHeader(input.since(before).to_owned()));
            self.pass_marker(State::Answer);
        } else if input.any_pattern(self.syntax.answer_starts)? {
            self.pass_marker(answer);
            if self.syntax.has_messages && self.has_answered {
                self.held.push('\n');
            }
        } else {
            self.state = answer;
            self.release(parts);
        }
        Ok(())
    }

    fn eat_start(&self, input: &mut Input) -> Partial<bool> {
        match self.state {
            State::Start => input.eat_any(self.syntax.starts),
            _ => Ok(!self.is_constrained && input.eat_any(self.syntax.tag_starts())?),
        }
    }

    /// An answer may speak of `<think>`, so that counts only on a new line. A marker like `<|channel>` is rarer in text.
    fn opens_later_thought(&self, marker: &str, place: Place) -> bool {
        match place {
            Place::InContent => !self.is_in_code && (!self.is_in_line || marker.starts_with("<|")),
            Place::InCall => false,
            Place::AfterCall => true,
        }
    }

    /// Newlines after a marker are its layout, unless a grammar wrote them or they part two pieces of the answer.
    fn drops_newlines(&self) -> bool {
        let are_content = match self.state {
            State::AfterThought => self.is_constrained || self.has_answered,
            State::Verbatim => true,
            _ => false,
        };
        self.follows_marker && self.held.is_empty() && !are_content
    }

    fn open_thought(&mut self) {
        self.pass_marker(State::Thought);
        self.is_reasoning = true;
    }

    fn pass_marker(&mut self, next: State) {
        self.held.clear();
        (self.state, self.follows_marker) = (next, true);
    }

    fn is_in_thought(&self) -> bool {
        matches!(self.state, State::OpenedByPrompt | State::Thought)
    }

    fn release(&mut self, parts: &mut Vec<Part>) {
        match (parts.last_mut(), self.is_in_thought()) {
            _ if self.held.is_empty() => return,
            (Some(Part::Thought(text)), true) | (Some(Part::Answer(text)), false) => *text += &self.held,
            (_, true) => parts.push(Part::Thought(self.held.clone())),
            (_, false) => parts.push(Part::Answer(self.held.clone())),
        }
        if !self.is_in_thought() {
            self.has_answered = true;
            for character in self.held.chars() {
                self.is_in_line = character != '\n' && (self.is_in_line || !character.is_whitespace());
                self.is_in_code ^= character == '`';
            }
        }
        self.held.clear();
        self.follows_marker = false;
    }
}
