//! Parses GBNF, as llama.cpp and XGrammar write it.

use std::ops::RangeInclusive;

use anyhow::{Result, anyhow, bail, ensure};

const MAX_NESTING: usize = 24;

pub enum Expr<'a> {
    Literal(String),
    Class {
        is_negated: bool,
        ranges: Vec<RangeInclusive<char>>,
    },
    Rule(&'a str),
    /// Alternatives, each of which is a sequence.
    Choice(Vec<Vec<Expr<'a>>>),
    Repeat {
        item: Box<Expr<'a>>,
        min: u32,
        max: Option<u32>,
    },
}

/// Whether the text starts with `name ::=`.
pub fn is_gbnf(text: &str) -> bool {
    Parser { rest: text }.rule_head().is_some()
}

pub fn parse(text: &str) -> Result<Vec<(&str, Expr<'_>)>> {
    let mut parser = Parser { rest: text };
    parser.rules().map_err(|error| {
        let line = 1 + text[..text.len() - parser.rest.len()].matches('\n').count();
        anyhow!("line {line} of the grammar: {error}")
    })
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn rules(&mut self) -> Result<Vec<(&'a str, Expr<'a>)>> {
        let mut rules = Vec::new();
        while let Some(next) = self.peek() {
            let Some(name) = self.rule_head() else { bail!("unexpected `{next}`") };
            rules.push((name, self.choice(0)?));
        }
        Ok(rules)
    }

    /// Takes nothing unless a rule starts here.
    fn rule_head(&mut self) -> Option<&'a str> {
        let mut ahead = *self;
        let name = ahead.name().filter(|_| ahead.take("::="))?;
        *self = ahead;
        Some(name)
    }

    fn choice(&mut self, depth: usize) -> Result<Expr<'a>> {
        let mut alternatives = vec![self.sequence(depth)?];
        while self.take("|") {
            alternatives.push(self.sequence(depth)?);
        }
        Ok(Expr::Choice(alternatives))
    }

    /// A rule may span lines: it ends where the next one starts.
    fn sequence(&mut self, depth: usize) -> Result<Vec<Expr<'a>>> {
        let mut items = Vec::new();
        while !matches!(self.peek(), None | Some('|' | ')')) && { *self }.rule_head().is_none() {
            let mut item = self.atom(depth)?;
            if let Some((min, max)) = self.repetition()? {
                item = Expr::Repeat { item: item.into(), min, max };
            }
            items.push(item);
        }
        Ok(items)
    }

    fn atom(&mut self, depth: usize) -> Result<Expr<'a>> {
        if let Some(name) = self.name() {
            return Ok(Expr::Rule(name));
        }
        match self.letter()? {
            '"' => self.literal(),
            '[' => self.class(),
            '.' => Ok(Expr::Class { is_negated: false, ranges: vec!['\0'..=char::MAX] }),
            '(' => {
                ensure!(depth < MAX_NESTING, "groups may be nested {MAX_NESTING} deep");
                let group = self.choice(depth + 1)?;
                ensure!(self.take(")"), "a `(` is not closed");
                Ok(group)
            }
            other => bail!("unexpected `{other}`"),
        }
    }

    fn repetition(&mut self) -> Result<Option<(u32, Option<u32>)>> {
        let signs = [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))];
        if let Some((_, counts)) = signs.into_iter().find(|(sign, _)| self.take(sign)) {
            return Ok(Some(counts));
        }
        if !self.take("{") {
            return Ok(None);
        }
        let min = self.count()?;
        let max = if self.take(",") { self.count()? } else { min };
        ensure!(self.take("}") && min.or(max).is_some(), "a repetition must be {{m}}, {{m,}} or {{m,n}}");
        ensure!(max.is_none() || min <= max, "a repetition's minimum is above its maximum");
        Ok(Some((min.unwrap_or(0), max)))
    }

    fn count(&mut self) -> Result<Option<u32>> {
        self.name().map(|digits| digits.parse().map_err(|_| anyhow!("`{digits}` is not a count"))).transpose()
    }

    fn literal(&mut self) -> Result<Expr<'a>> {
        let mut text = String::new();
        while !self.take_here("\"") {
            ensure!(!self.rest.is_empty(), "a string is not closed");
            text.push(self.escaped_letter()?);
        }
        Ok(Expr::Literal(text))
    }

    fn class(&mut self) -> Result<Expr<'a>> {
        let (is_negated, mut ranges) = (self.take_here("^"), Vec::new());
        while !self.take_here("]") {
            ensure!(!self.rest.is_empty(), "a `[` is not closed");
            let first = self.escaped_letter()?;
            let last = if !self.rest.starts_with("-]") && self.take_here("-") { self.escaped_letter()? } else { first };
            ensure!(first <= last, "the range from {first:?} to {last:?} is backwards");
            ranges.push(first..=last);
        }
        ensure!(!ranges.is_empty(), "a character class is empty");
        Ok(Expr::Class { is_negated, ranges })
    }

    fn escaped_letter(&mut self) -> Result<char> {
        if !self.take_here("\\") {
            return self.letter();
        }
        let digits = match self.letter()? {
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'b' => return Ok('\x08'),
            'f' => return Ok('\x0c'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            sign if sign.is_ascii_punctuation() => return Ok(sign),
            other => bail!("`\\{other}` is not an escape"),
        };
        let code = self.rest.get(..digits).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        let Some(letter) = code.and_then(char::from_u32) else {
            bail!("an escape needs a character's {digits} hex digits")
        };
        self.rest = &self.rest[digits..];
        Ok(letter)
    }

    fn name(&mut self) -> Option<&'a str> {
        self.peek()?;
        let after =
            self.rest.trim_start_matches(|letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter));
        let name = &self.rest[..self.rest.len() - after.len()];
        self.rest = after;
        Some(name).filter(|name| !name.is_empty())
    }

    fn letter(&mut self) -> Result<char> {
        let Some(letter) = self.rest.chars().next() else { bail!("it ends too early") };
        self.rest = &self.rest[letter.len_utf8()..];
        Ok(letter)
    }

    fn take(&mut self, text: &str) -> bool {
        self.peek().is_some() && self.take_here(text)
    }

    fn take_here(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    /// Skips whitespace and comments.
    fn peek(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
        self.rest.chars().next()
    }
}
