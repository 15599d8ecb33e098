//! Drops special tokens from the reasoning and the content.

use std::sync::Arc;

use super::delta::Delta;
use super::input::advance;

#[derive(Clone, Default)]
pub struct StrayTokens {
    tokens: Arc<[String]>,
    /// What could be the start of a token. An earlier stage may have held back the rest.
    unread: String,
    is_in_reasoning: bool,
}

impl StrayTokens {
    pub fn new(mut tokens: Vec<String>) -> Self {
        tokens.retain(|token| !token.is_empty());
        // One token may start with another.
        tokens.sort_by_key(|token| std::cmp::Reverse(token.len()));
        Self { tokens: tokens.into(), ..Self::default() }
    }

    pub fn memory(&self) -> usize {
        self.tokens.iter().map(|token| size_of::<String>() + token.len()).sum()
    }

    pub fn filter(&mut self, deltas: Vec<Delta>, is_last: bool) -> Vec<Delta> {
        if self.tokens.is_empty() {
            return deltas;
        }
        let mut kept = Vec::new();
        for delta in deltas {
            let is_reasoning = matches!(delta, Delta::Reasoning(_));
            match delta {
                Delta::Reasoning(text) | Delta::Content(text) => {
                    self.read(is_reasoning != self.is_in_reasoning, &mut kept);
                    self.is_in_reasoning = is_reasoning;
                    self.unread += &text;
                }
                Delta::Call(_) | Delta::Arguments(_) => {
                    self.read(true, &mut kept);
                    kept.push(delta);
                }
            }
        }
        self.read(is_last, &mut kept);
        kept
    }

    fn read(&mut self, is_last: bool, kept: &mut Vec<Delta>) {
        let mut text = String::new();
        advance(&mut self.unread, is_last, |input| {
            if !input.eat_any(self.tokens.iter())? {
                text.push(input.next()?);
            }
            Ok(())
        });
        if self.is_in_reasoning { Delta::Reasoning(text) } else { Delta::Content(text) }.append_to(kept);
    }
}
