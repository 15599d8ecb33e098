//! Rewrites a value as JSON while it arrives. The value may be in JSON, in Python, or in Gemma's notation.
//!
//! Valid JSON comes out unchanged. The usual slips are repaired: a raw newline or an unknown escape in a string, and a
//! trailing comma. What has been written is always the start of valid JSON.

use serde::de::IgnoredAny;
use serde_json::{Number, json};

use super::input::{Input, Partial, Progress};

#[derive(Clone)]
pub struct Literal {
    /// The marker at both ends of a string that has no escapes.
    raw_quote: Option<&'static str>,
    /// The containers that are open, outermost first.
    open: Vec<Container>,
    expected: Expected,
    string: Option<Quote>,
    /// A comma or the first brace, and whitespace. It is written once the next token is known to be valid.
    held: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Container {
    Object,
    Keywords,
    Array,
    Tuple,
}

#[derive(Clone, Copy, PartialEq)]
enum Expected {
    Object,
    Value,
    Key,
    Colon,
    Comma,
}

#[derive(Clone, Copy)]
struct Quote {
    marker: &'static str,
    escapes: Escapes,
}

#[derive(Clone, Copy, PartialEq)]
enum Escapes {
    None,
    Json,
    Python,
}

impl Container {
    fn closer(self) -> char {
        match self {
            Self::Object => '}',
            Self::Array => ']',
            Self::Keywords | Self::Tuple => ')',
        }
    }

    fn has_keys(self) -> bool {
        matches!(self, Self::Object | Self::Keywords)
    }

    fn first(self) -> Expected {
        if self.has_keys() { Expected::Key } else { Expected::Value }
    }
}

/// The JSON for `text`, if that is one whole value.
pub fn to_json(text: &str) -> Option<String> {
    let mut literal = Literal { expected: Expected::Value, ..Literal::object(None) };
    let (mut input, mut json) = (Input::whole(text.trim()), String::new());
    loop {
        match literal.step(&mut input, &mut json).ok()? {
            Progress::Reading => {}
            Progress::Done => return input.rest().is_empty().then_some(json),
            Progress::Invalid => return None,
        }
    }
}

/// Writes a character of a JSON string.
pub fn escape(character: char, json: &mut String) {
    match character {
        '"' | '\\' | ..' ' => {
            let quoted = json!(character).to_string();
            *json += &quoted[1..quoted.len() - 1];
        }
        _ => json.push(character),
    }
}

impl Literal {
    pub fn object(raw_quote: Option<&'static str>) -> Self {
        Self { raw_quote, open: Vec::new(), expected: Expected::Object, string: None, held: String::new() }
    }

    /// Reads Python's keyword arguments, from after the opening parenthesis, as an object.
    pub fn keywords() -> Self {
        Self { open: vec![Container::Keywords], expected: Expected::Key, held: "{".into(), ..Self::object(None) }
    }

    pub fn depth(&self) -> usize {
        self.open.len()
    }

    /// Whether the last token was a whole value.
    pub fn follows_value(&self) -> bool {
        self.expected == Expected::Comma
    }

    pub fn step(&mut self, input: &mut Input, json: &mut String) -> Partial<Progress> {
        let before = *input;
        if let Some(quote) = self.string {
            self.in_string(quote, input, json)?;
        } else if !self.token(input, json)? {
            *input = before;
            return Ok(Progress::Invalid);
        }
        let is_done = self.open.is_empty() && self.string.is_none() && self.expected == Expected::Comma;
        Ok(if is_done { Progress::Done } else { Progress::Reading })
    }

    /// Writes what was held back or left `unread` when the output was cut off.
    pub fn cut_off(&self, unread: &str, json: &mut String) {
        json.extend([&self.held, unread]);
    }

    /// Returns whether the next token is valid.
    fn token(&mut self, input: &mut Input, json: &mut String) -> Partial<bool> {
        let (character, innermost) = (input.peek()?, self.open.last().copied());
        let can_close = |container: Container| [container.first(), Expected::Comma].contains(&self.expected);
        match (character, self.expected, innermost) {
            (' ' | '\n' | '\r' | '\t', _, None) => {}
            (' ' | '\n' | '\r' | '\t', ..) if self.held.is_empty() => json.push(character),
            (' ' | '\n' | '\r' | '\t', ..) => self.held.push(character),
            (_, _, Some(container)) if character == container.closer() && can_close(container) => {
                self.held.retain(|held| held != ',');
                self.open.pop();
                self.write(if container.has_keys() { "}" } else { "]" }, Expected::Comma, json);
            }
            (',', Expected::Comma, Some(container)) => (self.held, self.expected) = (",".into(), container.first()),
            (':', Expected::Colon, _) => self.write(":", Expected::Value, json),
            ('{', Expected::Object | Expected::Value, _) => self.enter(Container::Object, json),
            ('[', Expected::Value, _) => self.enter(Container::Array, json),
            ('(', Expected::Value, _) => self.enter(Container::Tuple, json),
            (_, Expected::Key, Some(Container::Keywords)) => return self.bare_key(input, json),
            (_, Expected::Key, _) => {
                return Ok(self.open_string(Expected::Colon, input, json)? || self.bare_key(input, json)?);
            }
            (_, Expected::Value, _) => {
                return Ok(self.open_string(Expected::Comma, input, json)? || self.word(input, json)?);
            }
            _ => return Ok(false),
        }
        input.next()?;
        Ok(true)
    }

    fn write(&mut self, token: &str, next: Expected, json: &mut String) {
        json.extend([&self.held, token]);
        self.held.clear();
        self.expected = next;
    }

    fn enter(&mut self, container: Container, json: &mut String) {
        self.open.push(container);
        self.write(if container.has_keys() { "{" } else { "[" }, container.first(), json);
    }

    fn bare_key(&mut self, input: &mut Input, json: &mut String) -> Partial<bool> {
        let key = input.take_while(|character| !":=,{}[]()<\"'\n".contains(character))?.trim_end();
        let is_key = !key.is_empty() && input.eat_any([":", "="])?;
        if is_key {
            self.write(&format!("{}:", json!(key)), Expected::Value, json);
        }
        Ok(is_key)
    }

    fn word(&mut self, input: &mut Input, json: &mut String) -> Partial<bool> {
        let word = input.take_while(|character| character.is_ascii_alphanumeric() || "+-.".contains(character))?;
        let value = match word.to_ascii_lowercase().as_str() {
            "null" | "none" => Some("null".to_owned()),
            boolean @ ("true" | "false") => Some(boolean.to_owned()),
            _ if serde_json::from_str::<IgnoredAny>(word).is_ok() => Some(word.to_owned()),
            // Python also has `.5` and `5.`.
            _ if word.contains('.') => word.parse().ok().and_then(Number::from_f64).map(|number| number.to_string()),
            _ => None,
        };
        Ok(value.map(|value| self.write(&value, Expected::Comma, json)).is_some())
    }

    fn open_string(&mut self, next: Expected, input: &mut Input, json: &mut String) -> Partial<bool> {
        let double = if self.open.first() == Some(&Container::Keywords) { Escapes::Python } else { Escapes::Json };
        let usual = [("\"\"\"", Escapes::Python), ("'''", Escapes::Python), ("\"", double), ("'", Escapes::Python)];
        for (marker, escapes) in self.raw_quote.map(|marker| (marker, Escapes::None)).into_iter().chain(usual) {
            if input.eat(marker)? {
                self.string = Some(Quote { marker, escapes });
                self.write("\"", next, json);
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn in_string(&mut self, quote: Quote, input: &mut Input, json: &mut String) -> Partial<()> {
        if input.eat(quote.marker)? {
            self.string = None;
            json.push('"');
            return Ok(());
        }
        match input.next()? {
            '\\' if quote.escapes != Escapes::None => after_backslash(quote.escapes, input, json)?,
            character => escape(character, json),
        }
        Ok(())
    }
}

fn after_backslash(escapes: Escapes, input: &mut Input, json: &mut String) -> Partial<()> {
    let mut ahead = *input;
    let letter = ahead.next()?;
    let code = match letter {
        'u' => hexadecimal(&mut ahead, 4)?,
        'x' if escapes == Escapes::Python => hexadecimal(&mut ahead, 2)?,
        'U' if escapes == Escapes::Python => hexadecimal(&mut ahead, 8)?,
        '\'' => Some(letter.into()),
        _ => None,
    };
    if "\"\\/bfnrt".contains(letter) || (letter == 'u' && code.is_some()) {
        json.extend(["\\", ahead.since(*input)]);
    } else if let Some(character) = code.and_then(char::from_u32) {
        escape(character, json);
    } else {
        // As in Python, the backslash of an unknown escape stands for itself.
        escape('\\', json);
        return Ok(());
    }
    *input = ahead;
    Ok(())
}

fn hexadecimal(input: &mut Input, digits: usize) -> Partial<Option<u32>> {
    let mut number = 0;
    for _ in 0..digits {
        let Some(digit) = input.next()?.to_digit(16) else { return Ok(None) };
        number = number * 16 + digit;
    }
    Ok(Some(number))
}
