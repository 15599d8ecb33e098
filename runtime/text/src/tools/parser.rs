//! Splits a model's output into content and calls, as it comes. What turns out to be no call is content after all.

use std::mem::take;

use super::ToolFormat;
use super::object::Object;

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Content(String),
    /// Begins a call of the function with this name.
    Call(String),
    /// More of the latest call's JSON.
    Arguments(String),
}

#[derive(Clone)]
pub struct CallParser {
    format: ToolFormat,
    functions: Vec<String>,
    state: State,
    /// What is neither content nor a call yet.
    held: String,
    has_content: bool,
    has_marker: bool,
    parts: Vec<Part>,
}

#[derive(Clone)]
enum State {
    Content,
    /// After a marker or a call. `word` may become a marker, and Mistral may give a `name` here.
    Between {
        word: String,
        name: String,
        after_call: bool,
    },
    /// In an object that is not yet known to be a call.
    Head(Object),
    /// In the arguments, which are open as long as the object is deeper than `outside`.
    Arguments {
        object: Object,
        outside: usize,
    },
    Tail(Object),
}

impl State {
    fn between(after_call: bool) -> Self {
        Self::Between { word: String::new(), name: String::new(), after_call }
    }
}

impl CallParser {
    pub fn new(format: ToolFormat, functions: Vec<String>) -> Self {
        let (held, parts) = Default::default();
        Self { format, functions, state: State::Content, held, has_content: false, has_marker: false, parts }
    }

    pub fn markers(&self) -> &'static [&'static str] {
        self.format.markers()
    }

    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Part> {
        text.chars().for_each(|letter| self.feed(letter));
        let only_punctuation = matches!(&self.state, State::Between { after_call: true, name, .. } if name.is_empty());
        if is_last && !only_punctuation {
            self.release();
        }
        take(&mut self.parts)
    }

    fn feed(&mut self, letter: char) {
        self.state = match std::mem::replace(&mut self.state, State::Content) {
            State::Content => self.in_content(letter),
            State::Between { word, name, after_call } => self.between(word, name, after_call, letter),
            State::Head(object) => self.in_head(object, letter),
            State::Arguments { mut object, outside } => {
                object.push(letter);
                self.emit(Part::Arguments(letter.into()));
                if object.depth > outside { State::Arguments { object, outside } } else { Self::rest_of(object) }
            }
            State::Tail(mut object) => {
                object.push(letter);
                Self::rest_of(object)
            }
        }
    }

    /// Blanks are held too, since those before a call are no content.
    fn in_content(&mut self, letter: char) -> State {
        let (opener, before) = (self.markers()[0], self.held.trim_start());
        let candidate = format!("{before}{letter}");
        // Llama 3 starts a reply with a bare call, and small models of any family leave out their marker.
        if !self.has_content && candidate == "{" {
            return self.in_head(Object::default(), letter);
        }
        if !before.is_empty() && !opener.starts_with(&candidate) {
            self.release();
            return self.in_content(letter);
        }
        self.held.push(letter);
        if !opener.starts_with(candidate.trim_start()) {
            self.release();
        }
        self.has_marker |= candidate == opener;
        if candidate == opener { State::between(false) } else { State::Content }
    }

    fn between(&mut self, mut word: String, mut name: String, mut after_call: bool, letter: char) -> State {
        let (markers, is_mistral) = (self.markers(), self.format == ToolFormat::Mistral);
        // Such a bracket opens a list of calls.
        if word == "[" && (letter == '{' || letter.is_whitespace()) {
            word.clear();
        }
        word.push(letter);
        if word == "{" && name.is_empty() {
            return self.in_head(Object::default(), letter);
        } else if word == "{" {
            let mut object = Object::default();
            object.push(letter);
            return self.open_call(name, object, 0);
        }
        self.held.push(letter);
        let is_alone = word.len() == letter.len_utf8();
        let is_separator = is_alone && name.is_empty() && (letter.is_whitespace() || ",;]".contains(letter));
        if is_separator || markers.contains(&word.as_str()) {
            after_call &= take(&mut word) != markers[0];
            if after_call {
                self.held.clear();
            }
        } else if is_mistral && is_alone && !after_call && (letter.is_ascii_alphanumeric() || "_-.".contains(letter)) {
            name.push_str(&take(&mut word));
        } else if word != "[" && !markers.iter().any(|marker| marker.starts_with(&word)) {
            self.release();
            return State::Content;
        }
        State::Between { word, name, after_call }
    }

    fn in_head(&mut self, mut object: Object, letter: char) -> State {
        self.held.push(letter);
        object.push(letter);
        // Without a marker, only the name tells a call from an answer in JSON.
        let is_callable = |name: &String| self.has_marker || self.functions.contains(name);
        if let Some(name) = object.name_before_arguments().filter(is_callable) {
            return self.open_call(name, object, 1);
        }
        if object.depth > 0 {
            return State::Head(object);
        }
        let Some((name, arguments)) = object.as_call().filter(|(name, _)| is_callable(name)) else {
            self.release();
            return State::Content;
        };
        self.held.clear();
        self.parts.extend([Part::Call(name), Part::Arguments(arguments)]);
        State::between(true)
    }

    fn open_call(&mut self, name: String, object: Object, outside: usize) -> State {
        self.held.clear();
        self.parts.extend([Part::Call(name), Part::Arguments("{".into())]);
        State::Arguments { object, outside }
    }

    fn rest_of(object: Object) -> State {
        if object.depth > 0 { State::Tail(object) } else { State::between(true) }
    }

    fn release(&mut self) {
        if !self.held.is_empty() {
            self.has_content = true;
            let content = Part::Content(take(&mut self.held));
            self.emit(content);
        }
    }

    fn emit(&mut self, part: Part) {
        match (self.parts.last_mut(), part) {
            (Some(Part::Content(text)), Part::Content(more)) | (Some(Part::Arguments(text)), Part::Arguments(more)) => {
                *text += &more;
            }
            (_, part) => self.parts.push(part),
        }
    }
}
