//! Splits PTX into words and punctuation.

use super::{Literal, invalid};
use crate::status::{Error, Result};

#[derive(Clone, Copy)]
struct Token<'a> {
    text: &'a str,
    line: usize,
}

pub struct Tokens<'a> {
    tokens: Vec<Token<'a>>,
    position: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(mut text: &'a str) -> Self {
        let (mut tokens, mut line) = (Vec::new(), 1);
        while let Some(first) = text.chars().next() {
            let through =
                |from: usize, end: &str| text[from..].find(end).map_or(text.len(), |at| from + at + end.len());
            let (length, counts) = match first {
                '/' if text.starts_with("//") => (through(2, "\n"), false),
                '/' if text.starts_with("/*") => (through(2, "*/"), false),
                '"' => (through(1, "\""), true),
                _ => (word_length(text).max(first.len_utf8()), !first.is_whitespace()),
            };
            let (token, rest) = text.split_at(length);
            if counts {
                tokens.push(Token { text: token, line });
            }
            line += token.matches('\n').count();
            text = rest;
        }
        Self { tokens, position: 0 }
    }

    /// The next token, which is empty at the end.
    pub fn peek(&self) -> &'a str {
        self.tokens.get(self.position).map_or("", |token| token.text)
    }

    pub fn line(&self) -> usize {
        self.tokens.get(self.position).or(self.tokens.last()).map_or(1, |token| token.line)
    }

    pub fn unexpected(&self, wanted: &str) -> Error {
        match self.peek() {
            "" => invalid(self.line(), format_args!("expected {wanted}, found the end")),
            found => invalid(self.line(), format_args!("expected {wanted}, found `{found}`")),
        }
    }

    /// Takes the next token if `read` makes something of it.
    pub fn take<T>(&mut self, read: impl FnOnce(&'a str) -> Option<T>) -> Option<T> {
        read(self.tokens.get(self.position)?.text).inspect(|_| self.position += 1)
    }

    pub fn require<T>(&mut self, wanted: &str, read: impl FnOnce(&'a str) -> Option<T>) -> Result<T> {
        self.take(read).ok_or_else(|| self.unexpected(wanted))
    }

    pub fn eat(&mut self, text: &str) -> bool {
        self.take(|token| (token == text).then_some(())).is_some()
    }

    pub fn expect(&mut self, text: &str) -> Result {
        if self.eat(text) { Ok(()) } else { Err(self.unexpected(&format!("`{text}`"))) }
    }

    pub fn name(&mut self) -> Result<&'a str> {
        self.require("a name", |token| is_name(token).then_some(token))
    }

    pub fn count(&mut self) -> Result<u32> {
        self.require("a count", |token| integer(token)?.try_into().ok())
    }

    pub fn offset(&mut self) -> Result<u64> {
        let negative = self.eat("-");
        self.require("an offset", integer).map(|value| if negative { value.wrapping_neg() } else { value })
    }

    pub fn literal(&mut self) -> Result<Literal> {
        let negative = self.eat("-");
        Ok(match self.require("an operand", literal)? {
            Literal::Integer(value) if negative => Literal::Integer(value.wrapping_neg()),
            Literal::Single(value) if negative => Literal::Single(-value),
            Literal::Double(value) if negative => Literal::Double(-value),
            value => value,
        })
    }

    /// Skips a directive that ends with its line, and not with a semicolon.
    pub fn skip_line(&mut self) {
        let line = self.line();
        self.position += self.tokens[self.position..].iter().take_while(|token| token.line == line).count();
    }

    pub fn skip_through(&mut self, end: &str) -> Result {
        while !self.eat(end) {
            self.require(end, Some)?;
        }
        Ok(())
    }
}

pub fn is_name(token: &str) -> bool {
    token.starts_with(|first: char| first.is_ascii_alphabetic() || "_$%".contains(first))
}

/// A word holds its dots and any `::`, so that an opcode comes with its modifiers.
fn word_length(text: &str) -> usize {
    let mut length = 0;
    loop {
        match &text.as_bytes()[length..] {
            [b':', b':', ..] => length += 2,
            [byte, ..] if byte.is_ascii_alphanumeric() || b"_$%.".contains(byte) => length += 1,
            _ => return length,
        }
    }
}

fn integer(token: &str) -> Option<u64> {
    let digits = token.strip_suffix('U').unwrap_or(token);
    match digits.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => u64::from_str_radix(digits, 16).ok(),
        Some(("0b" | "0B", digits)) => u64::from_str_radix(digits, 2).ok(),
        _ => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }).ok(),
    }
}

fn literal(token: &str) -> Option<Literal> {
    match token.split_at_checked(2) {
        Some(("0f" | "0F", bits)) => u32::from_str_radix(bits, 16).ok().map(f32::from_bits).map(Literal::Single),
        Some(("0d" | "0D", bits)) => u64::from_str_radix(bits, 16).ok().map(f64::from_bits).map(Literal::Double),
        _ if token.contains('.') => token.parse().ok().map(Literal::Double),
        _ => integer(token).map(Literal::Integer),
    }
}
