//! Beam search, with the results of transformers' `generate(num_beams=…, do_sample=False)`.

use crate::output::{Continuation, FinishReason, Token};

#[derive(Clone, Copy, Debug)]
pub struct BeamSearchParams {
    /// At least two.
    pub width: usize,
    /// A finished sequence's score is divided by its length to this power.
    pub length_penalty: f32,
    pub stopping: EarlyStopping,
}

/// When to stop, once there are as many finished sequences as beams.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EarlyStopping {
    AtOnce,
    /// When the best beam would not be among them if it ended now.
    IfUnlikelyToImprove,
    /// When it could not be at any length.
    IfUnableToImprove,
}

pub struct BeamSearch {
    beams: BeamSearchParams,
    max_tokens: usize,
    /// Every token that any beam has taken, with the index of the one before it.
    tree: Vec<(Option<usize>, Token)>,
    length: usize,
    live: Vec<Beam>,
    /// Best first.
    finished: Vec<(Beam, FinishReason)>,
}

#[derive(Default)]
struct Beam {
    score: f32,
    last: Option<usize>,
    continuations: Vec<Continuation>,
}

impl BeamSearch {
    pub fn new(beams: BeamSearchParams, max_tokens: usize) -> Self {
        Self { beams, max_tokens, tree: Vec::new(), length: 0, live: vec![Beam::default()], finished: Vec::new() }
    }

    /// They must include the best `width` that do not end the sequence.
    pub fn add_continuations(&mut self, beam: usize, continuations: Vec<Continuation>) {
        self.live[beam].continuations = continuations;
    }

    /// Takes the best of all continuations, and returns each new beam's parent and token: none when it is over.
    pub fn advance(&mut self, is_end: impl Fn(u32) -> bool) -> Vec<(usize, u32)> {
        let (width, mut candidates) = (self.beams.width, Vec::new());
        for (parent, Beam { score, last, continuations }) in std::mem::take(&mut self.live).into_iter().enumerate() {
            candidates.extend(continuations.into_iter().map(|next| (score + next.score, parent, last, next.token)));
        }
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        self.length += 1;

        let mut forks = Vec::new();
        for (rank, (score, parent, before, token)) in candidates.into_iter().enumerate() {
            let at_the_limit = (self.length == self.max_tokens).then_some(FinishReason::Length);
            match is_end(token.id).then_some(FinishReason::EndToken).or(at_the_limit) {
                Some(finish) if rank < width => {
                    let beam = self.extend(before, token, self.normalised(score, self.length));
                    self.finished.push((beam, finish));
                }
                None if forks.len() < width => {
                    forks.push((parent, token.id));
                    let beam = self.extend(before, token, score);
                    self.live.push(beam);
                }
                _ => {}
            }
        }
        self.finished.sort_by(|(a, _), (b, _)| b.score.total_cmp(&a.score));
        self.finished.truncate(width);
        if self.is_settled() { Vec::new() } else { forks }
    }

    /// The finished sequences, best first.
    pub fn results(&self) -> impl Iterator<Item = (Vec<Token>, FinishReason)> {
        self.finished.iter().map(|(beam, finish)| {
            let places = std::iter::successors(beam.last, |at| self.tree[*at].0);
            let mut tokens: Vec<Token> = places.map(|at| self.tree[at].1.clone()).collect();
            tokens.reverse();
            (tokens, *finish)
        })
    }

    fn extend(&mut self, before: Option<usize>, token: Token, score: f32) -> Beam {
        self.tree.push((before, token));
        Beam { score, last: Some(self.tree.len() - 1), continuations: Vec::new() }
    }

    fn normalised(&self, score: f32, length: usize) -> f32 {
        score / (length as f32).powf(self.beams.length_penalty)
    }

    fn is_settled(&self) -> bool {
        let BeamSearchParams { width, length_penalty, stopping } = self.beams;
        let (Some(best), Some((worst, _))) = (self.live.first(), self.finished.get(width - 1)) else { return false };
        let length = match stopping {
            EarlyStopping::AtOnce => return true,
            EarlyStopping::IfUnableToImprove if length_penalty > 0.0 => self.max_tokens,
            _ => self.length,
        };
        self.normalised(best.score, length) <= worst.score
    }
}
