//! Penalties, biases and bans, as edits to a row of logits.

use std::collections::{BTreeSet, HashSet};

use shardwright_kernels::LogitEdit;

/// A bias that rules a token out, and leaves its logit finite.
const BAN: f32 = -1e30;

#[derive(Clone, Debug, PartialEq)]
pub struct Penalties {
    /// For tokens in the prompt or the output.
    pub repetition: f32,
    /// These two are for tokens in the output.
    pub presence: f32,
    pub frequency: f32,
    pub bias: Vec<(u32, f32)>,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { repetition: 1.0, presence: 0.0, frequency: 0.0, bias: Vec::new() }
    }
}

impl Penalties {
    pub fn depend_on_tokens(&self) -> bool {
        (self.repetition, self.presence, self.frequency) != (1.0, 0.0, 0.0)
    }
}

/// At most one for each token, in their order.
#[derive(Clone, Default)]
pub struct LogitEdits(Vec<LogitEdit>);

impl LogitEdits {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn in_row(&self, row: usize) -> impl Iterator<Item = LogitEdit> {
        self.0.iter().map(move |edit| LogitEdit { row: row as u32, ..*edit })
    }

    pub fn ban(&mut self, token: u32) {
        self.of(token).bias = BAN;
    }

    /// Bans what would make `tokens` end with a run of `size` that `source` has. Zero bans nothing.
    pub fn ban_repeats(&mut self, source: &[u32], tokens: &[u32], size: usize) {
        if (1..=tokens.len() + 1).contains(&size) {
            let start = &tokens[tokens.len() + 1 - size..];
            let runs = source.windows(size).filter(|run| run.starts_with(start));
            // In order, so that thousands of bans are mostly appended.
            BTreeSet::from_iter(runs.map(|run| run[size - 1])).into_iter().for_each(|token| self.ban(token));
        }
    }

    /// What the model gave for a token whose logit is now `logit`. None if it is ruled out.
    pub fn undo(&self, token: u32, logit: f32) -> Option<f32> {
        let edit = self.position(token).ok().map(|at| self.0[at]);
        let (penalty, unbiased) = edit.map_or((1.0, logit), |edit| (edit.penalty, logit - edit.bias));
        (logit > BAN / 2.0).then_some(if unbiased > 0.0 { unbiased * penalty } else { unbiased / penalty })
    }

    fn position(&self, token: u32) -> Result<usize, usize> {
        self.0.binary_search_by_key(&token, |edit| edit.token)
    }

    fn of(&mut self, token: u32) -> &mut LogitEdit {
        let at = self.position(token).unwrap_or_else(|at| {
            self.0.insert(at, LogitEdit { row: 0, token, penalty: 1.0, bias: 0.0 });
            at
        });
        &mut self.0[at]
    }
}

/// The edits that a sequence's tokens so far call for, updated a token at a time.
#[derive(Clone)]
pub struct PenaltyState {
    pub edits: LogitEdits,
    generated: HashSet<u32>,
}

impl PenaltyState {
    pub fn new(prompt: &[u32], penalties: &Penalties) -> Self {
        let mut edits = LogitEdits::default();
        if penalties.repetition != 1.0 {
            let mut tokens = prompt.to_vec();
            tokens.sort_unstable();
            tokens.into_iter().for_each(|token| edits.of(token).penalty = penalties.repetition);
        }
        penalties.bias.iter().for_each(|(token, bias)| edits.of(*token).bias = *bias);
        Self { edits, generated: HashSet::new() }
    }

    pub fn push(&mut self, token: u32, penalties: &Penalties) {
        let &Penalties { repetition, presence, frequency, .. } = penalties;
        if penalties.depend_on_tokens() {
            let edit = self.edits.of(token);
            edit.penalty = repetition;
            edit.bias -= frequency + if self.generated.insert(token) { presence } else { 0.0 };
        }
    }
}
