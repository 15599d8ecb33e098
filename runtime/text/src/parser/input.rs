//! Reads text that is still arriving.
//!
//! A parser advances in steps. A step that needs more text returns [`Incomplete`] before it has changed any state, and
//! is run again when there is more. So the result does not depend on where the text was cut into tokens.

/// The most bytes that a step can see. It keeps the cost linear in the output, and bounds the length of a name.
const MAX_LOOKAHEAD: usize = 1024;

pub struct Incomplete;

pub type Partial<T> = Result<T, Incomplete>;

/// Where a reader of a value stands after a step.
#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    Reading,
    Done,
    /// The next text cannot continue the value. It has not been consumed.
    Invalid,
}

#[derive(Clone, Copy)]
pub struct Input<'a> {
    rest: &'a str,
    end: End,
}

/// What follows the text that a step can see.
#[derive(Clone, Copy, PartialEq)]
enum End {
    Unknown,
    OutOfSight,
    Nothing,
}

/// Runs `step` on `unread` for as long as it can advance, and removes what it has consumed.
pub fn advance(unread: &mut String, is_last: bool, mut step: impl FnMut(&mut Input) -> Partial<()>) {
    let mut position = 0;
    while position < unread.len() {
        let sight = unread.floor_char_boundary(position + MAX_LOOKAHEAD);
        let end = match (sight < unread.len(), is_last) {
            (true, _) => End::OutOfSight,
            (false, true) => End::Nothing,
            (false, false) => End::Unknown,
        };
        let mut input = Input { rest: &unread[position..sight], end };
        if step(&mut input).is_err() {
            break;
        }
        position = sight - input.rest.len();
    }
    unread.drain(..position);
}

impl<'a> Input<'a> {
    pub fn whole(text: &'a str) -> Self {
        Self { rest: text, end: End::Nothing }
    }

    pub fn rest(&self) -> &'a str {
        self.rest
    }

    /// The text that has been consumed since this input was `earlier`.
    pub fn since(&self, earlier: Self) -> &'a str {
        &earlier.rest[..earlier.rest.len() - self.rest.len()]
    }

    /// Makes the step wait even at the end of the output, for where that end means that the output was cut off.
    pub fn expect_more(&mut self) {
        if self.end == End::Nothing {
            self.end = End::Unknown;
        }
    }

    pub fn peek(&self) -> Partial<char> {
        self.rest.chars().next().ok_or(Incomplete)
    }

    pub fn next(&mut self) -> Partial<char> {
        let character = self.peek()?;
        self.rest = &self.rest[character.len_utf8()..];
        Ok(character)
    }

    /// Consumes `marker`, if it comes next.
    pub fn eat(&mut self, marker: &str) -> Partial<bool> {
        match self.rest.strip_prefix(marker) {
            Some(rest) => self.rest = rest,
            None if self.end == End::Unknown && marker.starts_with(self.rest) => return Err(Incomplete),
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Consumes the first of `markers` that comes next.
    pub fn eat_any(&mut self, markers: impl IntoIterator<Item: AsRef<str>>) -> Partial<bool> {
        for marker in markers {
            if self.eat(marker.as_ref())? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn sees_any(mut self, markers: impl IntoIterator<Item: AsRef<str>>) -> Partial<bool> {
        self.eat_any(markers)
    }

    pub fn take_while(&mut self, is_wanted: impl Fn(char) -> bool) -> Partial<&'a str> {
        let length = match self.rest.find(|character| !is_wanted(character)) {
            None if self.end == End::Unknown => return Err(Incomplete),
            length => length.unwrap_or(self.rest.len()),
        };
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        Ok(taken)
    }

    /// Consumes a match of `pattern`, and returns its `{name}` or `{key}`. A pattern is literal text, apart from:
    ///
    /// | part | matches |
    /// | --- | --- |
    /// | a space | any whitespace, or none |
    /// | `{name}`, `{word}` | a word, up to whitespace, a bracket or the pattern's next character |
    /// | `{key}` | text on one line, up to the pattern's next character |
    /// | `{any}` | any text on one line, or none, up to the pattern's next literal |
    /// | `{end}` | the end of the output |
    pub fn pattern(&mut self, mut pattern: &str) -> Partial<Option<&'a str>> {
        let (mut input, mut captured) = (*self, "");
        while !pattern.is_empty() {
            let (part, later) = split_part(pattern);
            let before = input;
            let is_match = match part {
                " " => input.take_while(char::is_whitespace).map(|_| true)?,
                "{name}" | "{word}" => {
                    let ends_word = |c: char| c.is_whitespace() || "<>[](){}\"',;".contains(c) || later.starts_with(c);
                    !input.take_while(|c| !ends_word(c))?.is_empty()
                }
                "{key}" => !input.take_while(|c| c != '\n' && !later.starts_with(c))?.is_empty(),
                "{any}" => input.skip_to(split_part(later).0)?,
                "{end}" if input.rest.is_empty() && input.end == End::Unknown => return Err(Incomplete),
                "{end}" => input.rest.is_empty() && input.end == End::Nothing,
                literal => input.eat(literal)?,
            };
            if !is_match {
                return Ok(None);
            }
            if matches!(part, "{name}" | "{key}") {
                captured = input.since(before);
            }
            pattern = later;
        }
        *self = input;
        Ok(Some(captured))
    }

    /// Consumes a match of the first of `patterns` that has one.
    pub fn any_pattern(&mut self, patterns: &[&str]) -> Partial<bool> {
        for pattern in patterns {
            if self.pattern(pattern)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Skips to `literal`, if it is on this line.
    fn skip_to(&mut self, literal: &str) -> Partial<bool> {
        let line_end = self.rest.find('\n');
        match self.rest[..line_end.unwrap_or(self.rest.len())].find(literal) {
            Some(start) => self.rest = &self.rest[start..],
            None if line_end.is_none() && self.end == End::Unknown => return Err(Incomplete),
            None => return Ok(false),
        }
        Ok(true)
    }
}

/// Splits a pattern after its first part, which is a space, a placeholder or a literal.
fn split_part(pattern: &str) -> (&str, &str) {
    let length = match pattern.find([' ', '{']) {
        Some(0) if pattern.starts_with(' ') => Some(1),
        Some(0) => pattern.find('}').map(|brace| brace + 1),
        length => length,
    };
    pattern.split_at(length.unwrap_or(pattern.len()))
}
