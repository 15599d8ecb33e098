//! Passes on the rest of a call that was emitted and then stopped being valid. The client gets what the model wrote,
//! and can tell the model what is wrong with it.

use super::input::{Input, Partial, Progress};
use super::tool_formats::ToolSyntax;

#[derive(Clone)]
pub struct BrokenCall {
    /// The brackets that are open in the arguments, or `None` if those are free text. Quotes can no longer be trusted,
    /// so brackets in strings count too.
    pub depth: Option<usize>,
    /// The arguments are a field of an object, whose last brace is not theirs.
    pub is_wrapped: bool,
    /// The arguments were whole before the call broke, so the rest is dropped.
    pub has_arguments: bool,
}

impl BrokenCall {
    pub fn step(&mut self, input: &mut Input, syntax: &ToolSyntax, arguments: &mut String) -> Partial<Progress> {
        if self.eat_end(input, syntax)? {
            return Ok(Progress::Done);
        }
        let before = *input;
        if input.take_while(char::is_whitespace)?.is_empty() {
            self.depth = match input.next()? {
                '{' | '[' | '(' => self.depth.map(|depth| depth + 1),
                '}' | ']' | ')' => self.depth.map(|depth| depth.saturating_sub(1)),
                _ => self.depth,
            };
        }
        if !self.has_arguments {
            *arguments += input.since(before);
        }
        Ok(Progress::Reading)
    }

    /// A tag ends the call anywhere. Balanced brackets may be chance, so they end it only before what can follow a call,
    /// or if the wrapping object ends a line.
    fn eat_end(&self, input: &mut Input, syntax: &ToolSyntax) -> Partial<bool> {
        let mut ahead = *input;
        ahead.take_while(char::is_whitespace)?;
        let is_balanced = self.depth == Some(0) && (!self.is_wrapped || ahead.eat("}")?);
        let starts_line = ahead.take_while(char::is_whitespace)?.contains('\n');
        if is_balanced && self.is_wrapped && starts_line {
            *input = ahead;
            return Ok(true);
        }
        let tags = syntax.closes.iter().filter(|close| close.starts_with('<'));
        let is_end = ahead.pattern("{end}")?.is_some()
            || ahead.sees_any(syntax.opens.iter().chain(tags))?
            || (is_balanced && ahead.sees_any(syntax.closes.iter().chain(&[",", ";", "]", "{"]))?);
        if is_end {
            *input = ahead;
        }
        Ok(is_end)
    }
}
