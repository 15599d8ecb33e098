//! A streaming parser that splits a model's output into content and tool calls. Text that looked like a call but is not
//! one is emitted as content.

use std::mem::take;
use std::sync::Arc;

use super::ToolFormat;
use super::object::PartialObject;

#[derive(Clone, Debug, PartialEq)]
pub enum Delta {
    Content(String),
    /// The start of a call to the function with this name.
    Call(String),
    /// More of the JSON arguments of the latest call.
    Arguments(String),
}

impl Delta {
    /// Joins it to the last delta, if it continues that.
    pub fn append_to(self, deltas: &mut Vec<Self>) {
        match (deltas.last_mut(), self) {
            (Some(Self::Content(text)), Self::Content(more)) | (Some(Self::Arguments(text)), Self::Arguments(more)) => {
                *text += &more;
            }
            (_, delta) => deltas.push(delta),
        }
    }
}

#[derive(Clone)]
pub struct ToolCallParser {
    format: ToolFormat,
    functions: Arc<[String]>,
    state: State,
    /// Text that is held back until it is known to be content or a call.
    held: String,
    has_content: bool,
    has_marker: bool,
    deltas: Vec<Delta>,
}

#[derive(Clone)]
enum State {
    Content,
    /// After a marker or a call. `word` is a possible partial marker. Mistral may write the function's `name` here.
    Between {
        word: String,
        name: String,
        after_call: bool,
    },
    /// In an object that is not yet known to be a call.
    Head(PartialObject),
    /// In the arguments. They end when the object's depth returns to `outside`.
    Arguments {
        object: PartialObject,
        outside: usize,
    },
    Tail(PartialObject),
}

impl State {
    fn between(after_call: bool) -> Self {
        Self::Between { word: String::new(), name: String::new(), after_call }
    }
}

impl ToolCallParser {
    pub fn new(format: ToolFormat, functions: Vec<String>) -> Self {
        let (functions, (held, deltas)) = (functions.into(), Default::default());
        Self { format, functions, state: State::Content, held, has_content: false, has_marker: false, deltas }
    }

    /// The bytes that its clones share.
    pub fn memory(&self) -> usize {
        self.functions.iter().map(|name| size_of::<String>() + name.len()).sum()
    }

    pub fn markers(&self) -> &'static [&'static str] {
        self.format.markers()
    }

    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Delta> {
        text.chars().for_each(|character| self.feed(character));
        let only_punctuation = matches!(&self.state, State::Between { after_call: true, name, .. } if name.is_empty());
        if is_last && !only_punctuation {
            self.release();
        }
        take(&mut self.deltas)
    }

    fn feed(&mut self, character: char) {
        self.state = match std::mem::replace(&mut self.state, State::Content) {
            State::Content => self.in_content(character),
            State::Between { word, name, after_call } => self.between(word, name, after_call, character),
            State::Head(object) => self.in_head(object, character),
            State::Arguments { mut object, outside } => {
                object.push(character);
                Delta::Arguments(character.into()).append_to(&mut self.deltas);
                if object.depth > outside { State::Arguments { object, outside } } else { Self::rest_of(object) }
            }
            State::Tail(mut object) => {
                object.push(character);
                Self::rest_of(object)
            }
        }
    }

    /// Whitespace is held back too, because it is dropped if a call follows.
    fn in_content(&mut self, character: char) -> State {
        // `held` is any amount of whitespace, and then a part of the marker.
        let (opener, before) = (self.markers()[0], self.held.rsplit(char::is_whitespace).next().unwrap_or_default());
        let candidate = format!("{before}{character}");
        // A reply may start with a call that has no marker: Llama 3 does so, as do small models of any family.
        if !self.has_content && candidate == "{" {
            return self.in_head(PartialObject::default(), character);
        }
        if !before.is_empty() && !opener.starts_with(&candidate) {
            self.release();
            return self.in_content(character);
        }
        self.held.push(character);
        if !opener.starts_with(candidate.trim_start()) {
            self.release();
        }
        self.has_marker |= candidate == opener;
        if candidate == opener { State::between(false) } else { State::Content }
    }

    fn between(&mut self, mut word: String, mut name: String, mut after_call: bool, character: char) -> State {
        let (markers, is_mistral) = (self.markers(), self.format == ToolFormat::Mistral);
        // This bracket opens a list of calls, and is not the start of a marker.
        if word == "[" && (character == '{' || character.is_whitespace()) {
            word.clear();
        }
        word.push(character);
        if word == "{" && name.is_empty() {
            return self.in_head(PartialObject::default(), character);
        } else if word == "{" {
            let mut object = PartialObject::default();
            object.push(character);
            return self.open_call(name, object, 0);
        }
        self.held.push(character);
        let is_alone = word.len() == character.len_utf8();
        let is_separator = is_alone && name.is_empty() && (character.is_whitespace() || ",;]".contains(character));
        if is_separator || markers.contains(&word.as_str()) {
            after_call &= take(&mut word) != markers[0];
            if after_call {
                self.held.clear();
            }
        } else if is_mistral
            && is_alone
            && !after_call
            && (character.is_ascii_alphanumeric() || "_-.".contains(character))
        {
            name.push_str(&take(&mut word));
        } else if word != "[" && !markers.iter().any(|marker| marker.starts_with(&word)) {
            self.release();
            return State::Content;
        }
        State::Between { word, name, after_call }
    }

    fn in_head(&mut self, mut object: PartialObject, character: char) -> State {
        self.held.push(character);
        object.push(character);
        // Without a marker, only a known function name distinguishes a call from a JSON answer.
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
        self.deltas.extend([Delta::Call(name), Delta::Arguments(arguments)]);
        State::between(true)
    }

    fn open_call(&mut self, name: String, object: PartialObject, outside: usize) -> State {
        self.held.clear();
        self.deltas.extend([Delta::Call(name), Delta::Arguments("{".into())]);
        State::Arguments { object, outside }
    }

    fn rest_of(object: PartialObject) -> State {
        if object.depth > 0 { State::Tail(object) } else { State::between(true) }
    }

    fn release(&mut self) {
        if !self.held.is_empty() {
            self.has_content = true;
            Delta::Content(take(&mut self.held)).append_to(&mut self.deltas);
        }
    }
}
