//! Rewrites arguments that are written between tags as a JSON object. The values have no quotes and no escapes.

use std::mem::take;

use serde_json::json;

use super::input::{Input, Partial, Progress};
use super::literal::{escape, to_json};
use super::schema::Types;
use super::tool_formats::{Tags, Typed};

/// Longer text is not a number, a boolean or null.
const MAX_SCALAR_BYTES: usize = 64;

#[derive(Clone)]
pub struct XmlArguments {
    tags: &'static Tags,
    has_parameter: bool,
    state: State,
}

#[derive(Clone)]
enum State {
    BetweenParameters,
    /// In a value that is held back, because it may be something other than a string.
    Undecided {
        types: Types,
        text: String,
    },
    InString,
}

impl XmlArguments {
    pub fn new(tags: &'static Tags) -> Self {
        Self { tags, has_parameter: false, state: State::BetweenParameters }
    }

    pub fn step(
        &mut self,
        input: &mut Input,
        types_of: impl Fn(&str) -> Types,
        json: &mut String,
    ) -> Partial<Progress> {
        if matches!(self.state, State::BetweenParameters) {
            return self.between_parameters(input, types_of, json);
        }
        if self.eat_value_end(input)? {
            self.end_value(json);
            return Ok(Progress::Reading);
        }
        let character = input.next()?;
        match &mut self.state {
            State::Undecided { types, text } => {
                text.push(character);
                if must_be_a_string(text, *types) {
                    self.start_string(json);
                }
            }
            _ => escape(character, json),
        }
        Ok(Progress::Reading)
    }

    /// Writes the rest of a value when the output was cut off. The object stays open, since the call is incomplete.
    pub fn cut_off(&mut self, unread: &str, json: &mut String) {
        if self.tags.value_ends.iter().any(|end| unread.starts_with(end)) {
            self.end_value(json);
        } else if !matches!(self.state, State::BetweenParameters) {
            self.start_string(json);
            unread.chars().for_each(|character| escape(character, json));
        }
    }

    fn between_parameters(
        &mut self,
        input: &mut Input,
        types_of: impl Fn(&str) -> Types,
        json: &mut String,
    ) -> Partial<Progress> {
        if input.peek()?.is_whitespace() {
            input.next()?;
        } else if input.eat_any(self.tags.call_ends)? {
            *json += if self.has_parameter { "}" } else { "{}" };
            return Ok(Progress::Done);
        } else if let Some((key, typed)) = self.eat_parameter(input)? {
            *json += &format!("{}{}: ", if self.has_parameter { ", " } else { "{" }, json!(key));
            let types = match typed {
                Typed::BySchema => types_of(key),
                Typed::AsString => Types::STRING,
                Typed::AsJson => Types::NOT_STRING,
            };
            (self.has_parameter, self.state) = (true, State::Undecided { types, text: String::new() });
        } else {
            return Ok(Progress::Invalid);
        }
        Ok(Progress::Reading)
    }

    fn eat_parameter<'a>(&self, input: &mut Input<'a>) -> Partial<Option<(&'a str, Typed)>> {
        for (pattern, typed) in self.tags.parameters {
            if let Some(key) = input.pattern(pattern)? {
                return Ok(Some((key.trim(), *typed)));
            }
        }
        Ok(None)
    }

    /// A value may contain its own closing tag, so that counts only before another parameter or the end of the call.
    fn eat_value_end(&self, input: &mut Input) -> Partial<bool> {
        let mut after_tag = *input;
        if !after_tag.eat_any(self.tags.value_ends)? {
            return after_tag.any_pattern(self.tags.implied_ends);
        }
        let mut next = after_tag;
        next.take_while(char::is_whitespace)?;
        let is_end = next.eat_any(self.tags.call_ends)? || self.eat_parameter(&mut next)?.is_some();
        if is_end {
            *input = after_tag;
        }
        Ok(is_end)
    }

    fn start_string(&mut self, json: &mut String) {
        if let State::Undecided { text, .. } = &mut self.state {
            json.push('"');
            take(text).chars().for_each(|character| escape(character, json));
            self.state = State::InString;
        }
    }

    fn end_value(&mut self, json: &mut String) {
        match &self.state {
            State::BetweenParameters => {}
            State::Undecided { types, text } => *json += &typed_value(text, *types),
            State::InString => json.push('"'),
        }
        self.state = State::BetweenParameters;
    }
}

/// Whether a value that starts with `text` is a string however it goes on.
fn must_be_a_string(text: &str, types: Types) -> bool {
    let may_be_a_container = || text.trim_start().starts_with(['[', '{']) && types.allows(text.trim_start());
    types == Types::STRING || (types.allows_strings() && text.len() > MAX_SCALAR_BYTES && !may_be_a_container())
}

/// Text that is no other value stays a string whatever the schema says, so that the client sees what the model wrote.
fn typed_value(text: &str, types: Types) -> String {
    let fits = |value: &String| !types.allows_strings() || (types.allows(value) && !value.starts_with('"'));
    to_json(text).filter(fits).unwrap_or_else(|| json!(text).to_string())
}
