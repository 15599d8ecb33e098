//! Converts GBNF to llguidance's Lark.
//!
//! GBNF has no lexer, but llguidance is fast only within a terminal, which is a regex. So whatever is free of recursion
//! becomes a terminal. A grammar without any is one terminal, and is matched exactly. In the others, a terminal takes
//! the longest match.

mod parser;

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

pub use self::parser::is_gbnf;
use self::parser::{Expr, parse};
use super::lark::literal;

pub fn to_lark(text: &str) -> Result<String> {
    let rules = parse(text)?;
    let mut indices = HashMap::new();
    for (index, (name, _)) in rules.iter().enumerate() {
        ensure!(indices.insert(*name, index).is_none(), "the grammar defines the rule `{name}` twice");
    }
    let root = *indices.get("root").context("the grammar has no rule named `root`")?;
    let mut users = vec![Vec::new(); rules.len()];
    for (index, (_, body)) in rules.iter().enumerate() {
        for name in references(body) {
            users[*indices.get(name).with_context(|| format!("the grammar has no rule named `{name}`"))?].push(index);
        }
    }

    let mut writer =
        Writer { indices, is_terminal: vec![false; rules.len()], splits_whitespace: false, terminals: Vec::new() };
    writer.find_terminals(&rules, &users);
    if !writer.is_terminal[root] {
        writer.splits_whitespace = true;
        writer.find_terminals(&rules, &users);
    }
    let mut lines = vec![format!("start: {}", writer.name(root))];
    for (index, (_, body)) in rules.iter().enumerate() {
        let body = writer.write(body, writer.is_terminal[index]);
        lines.push(format!("{}: {body}", writer.name(index)));
    }
    lines.extend(writer.terminals.iter().enumerate().map(|(index, body)| format!("PART_{index}: {body}")));
    Ok(lines.join("\n"))
}

fn references<'a>(expr: &Expr<'a>) -> Vec<&'a str> {
    match expr {
        Expr::Rule(name) => vec![name],
        Expr::Choice(alternatives) => alternatives.iter().flatten().flat_map(references).collect(),
        Expr::Repeat { item, .. } => references(item),
        Expr::Literal(_) | Expr::Class { .. } => Vec::new(),
    }
}

struct Writer<'a> {
    indices: HashMap<&'a str, usize>,
    is_terminal: Vec<bool>,
    /// Leaves runs of whitespace to the parser. In a terminal, they would swallow a newline that the next rule needs.
    splits_whitespace: bool,
    /// The parts of other rules that have become terminals.
    terminals: Vec<String>,
}

impl Writer<'_> {
    /// Visits each rule after all that it refers to, and so never one that leads to a cycle.
    fn find_terminals(&mut self, rules: &[(&str, Expr)], users: &[Vec<usize>]) {
        let mut unvisited = Vec::from_iter(rules.iter().map(|(_, body)| references(body).len()));
        let mut ready = Vec::from_iter((0..rules.len()).filter(|index| unvisited[*index] == 0));
        while let Some(index) = ready.pop() {
            self.is_terminal[index] = self.fits_terminal(&rules[index].1);
            for user in &users[index] {
                unvisited[*user] -= 1;
                ready.extend((unvisited[*user] == 0).then_some(*user));
            }
        }
    }

    fn fits_terminal(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Rule(name) => self.is_terminal[self.indices[name]],
            Expr::Choice(alternatives) => alternatives.iter().flatten().all(|item| self.fits_terminal(item)),
            Expr::Repeat { item, .. } => !(self.splits_whitespace && is_whitespace(item)) && self.fits_terminal(item),
            Expr::Literal(_) | Expr::Class { .. } => true,
        }
    }

    fn name(&self, index: usize) -> String {
        if self.is_terminal[index] { format!("RULE_{index}") } else { format!("rule_{index}") }
    }

    fn write(&mut self, expr: &Expr, is_in_terminal: bool) -> String {
        match expr {
            Expr::Literal(text) => literal(text),
            Expr::Class { is_negated, ranges } => {
                let ranges = ranges
                    .iter()
                    .map(|range| format!(r"\x{{{:x}}}-\x{{{:x}}}", *range.start() as u32, *range.end() as u32));
                format!("/[{}{}]/", if *is_negated { "^" } else { "" }, String::from_iter(ranges))
            }
            Expr::Rule(name) => self.name(self.indices[name]),
            Expr::Choice(alternatives) => {
                let sequences = Vec::from_iter(alternatives.iter().map(|items| self.sequence(items, is_in_terminal)));
                format!("({})", sequences.join(" | "))
            }
            Expr::Repeat { item, min, max } => {
                format!(
                    "{}{{{min},{}}}",
                    self.write(item, is_in_terminal),
                    max.map_or(String::new(), |max| max.to_string())
                )
            }
        }
    }

    /// In a rule, each run of items that fit a terminal becomes one.
    fn sequence(&mut self, items: &[Expr], is_in_terminal: bool) -> String {
        let mut written = Vec::new();
        for run in Vec::from_iter(items.chunk_by(|a, b| self.fits_terminal(a) && self.fits_terminal(b))) {
            let is_new_terminal = !is_in_terminal && self.fits_terminal(&run[0]);
            let text =
                Vec::from_iter(run.iter().map(|item| self.write(item, is_in_terminal || is_new_terminal))).join(" ");
            if is_new_terminal {
                written.push(format!("PART_{}", self.terminals.len()));
                self.terminals.push(text);
            } else {
                written.push(text);
            }
        }
        if written.is_empty() { literal("") } else { written.join(" ") }
    }
}

fn is_whitespace(expr: &Expr) -> bool {
    match expr {
        Expr::Literal(text) => text.trim_ascii().is_empty(),
        Expr::Class { is_negated, ranges } => !is_negated && ranges.iter().all(|range| *range.end() <= ' '),
        Expr::Choice(alternatives) => alternatives.iter().flatten().all(is_whitespace),
        Expr::Repeat { item, .. } => is_whitespace(item),
        Expr::Rule(_) => false,
    }
}
