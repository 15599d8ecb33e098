//! Structured output, as the engine sees it. Grammars work on other threads, and a sequence sits out every step for
//! which its bitmask is not ready. So a slow grammar delays only its own request.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use shardwright_planner::MAX_SPECULATIVE_TOKENS;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::bitmask::TokenBitmask;
use crate::output::{RequestError, Token};

/// One sequence's end of a grammar.
#[derive(Clone)]
pub struct Grammar {
    pub first_bitmask: TokenBitmask,
    /// Tells the sequences of one request apart.
    pub sequence: usize,
    /// All sequences of a request send here.
    pub jobs: UnboundedSender<GrammarJob>,
}

/// Asks a grammar to follow some tokens.
pub struct GrammarJob {
    pub sequence: usize,
    pub tokens: Vec<u32>,
    pub kind: GrammarJobKind,
    pub answer: Box<dyn FnOnce(GrammarAnswer) + Send>,
}

#[derive(Clone, Copy)]
pub enum GrammarJobKind {
    /// `needs_bitmask` is false after the last token.
    Accept { needs_bitmask: bool },
    /// The tokens are drafts, so the grammar stays where it is.
    LookAhead,
}

pub struct GrammarAnswer {
    pub outcome: Result<GrammarOutcome, RequestError>,
    /// If so, the engine does not hold up a step for the next bitmask.
    pub is_slow: bool,
}

pub enum GrammarOutcome {
    /// Nothing can follow the token.
    Complete,
    /// It has the next bitmask, if that was asked for. Or it has one after each draft token, up to the first that is
    /// refused, or that completes the output.
    Incomplete(Vec<TokenBitmask>),
}

/// Wakes the engine's thread.
pub type Wake = Arc<dyn Fn() + Send + Sync>;

pub struct GrammarState {
    grammar: Grammar,
    wake: Wake,
    bitmask: Option<TokenBitmask>,
    /// The token that the grammar has been given, and where its answer will come.
    pending: Option<(Token, oneshot::Receiver<GrammarAnswer>)>,
    is_slow: bool,
    /// Accepted draft tokens, which go with the next token.
    deferred: Vec<u32>,
    /// Where the bitmasks along this step's drafts will come.
    ahead: Option<mpsc::Receiver<GrammarAnswer>>,
    /// How many draft tokens it gets through in the time of a step.
    reach: usize,
}

impl GrammarState {
    pub fn new(grammar: Grammar, wake: Wake) -> Self {
        let (bitmask, reach) = (Some(grammar.first_bitmask.clone()), MAX_SPECULATIVE_TOKENS as usize);
        Self { bitmask, grammar, wake, pending: None, is_slow: false, deferred: Vec::new(), ahead: None, reach }
    }

    pub fn bitmask(&self) -> Option<&[u32]> {
        self.bitmask.as_deref()
    }

    pub fn is_slow(&self) -> bool {
        self.is_slow
    }

    pub fn reach(&self) -> usize {
        self.reach
    }

    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    pub fn is_due_soon(&self) -> bool {
        self.is_pending() && !self.is_slow
    }

    /// Hands `token` to the grammar. [`poll`](Self::poll) gives the outcome.
    pub fn submit(&mut self, token: Token, needs_bitmask: bool) {
        let ((sender, receiver), wake) = (oneshot::channel(), self.wake.clone());
        let answer = Box::new(move |answer| {
            let _ = sender.send(answer);
            wake();
        });
        let tokens = self.deferred.drain(..).chain([token.id]).collect();
        self.send(tokens, GrammarJobKind::Accept { needs_bitmask }, answer);
        self.pending = Some((token, receiver));
    }

    pub fn defer(&mut self, token: u32) {
        self.deferred.push(token);
    }

    /// [`bitmasks_ahead`](Self::bitmasks_ahead) gives the outcome.
    pub fn look_ahead(&mut self, drafts: Vec<u32>) {
        if !drafts.is_empty() {
            let (sender, receiver) = mpsc::channel();
            self.send(drafts, GrammarJobKind::LookAhead, Box::new(move |answer| drop(sender.send(answer))));
            self.ahead = Some(receiver);
        }
    }

    pub fn looks_ahead(&self) -> bool {
        self.ahead.is_some()
    }

    /// There are none if the grammar is late. It then gets fewer drafts for a while.
    pub fn bitmasks_ahead(&mut self, deadline: Instant) -> Vec<TokenBitmask> {
        let Some(receiver) = self.ahead.take() else { return Vec::new() };
        let answer = receiver.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        self.reach = if answer.is_ok() { self.reach + 1 } else { self.reach / 2 };
        self.reach = self.reach.clamp(1, MAX_SPECULATIVE_TOKENS as usize);
        match answer.map(|answer| answer.outcome) {
            Ok(Ok(GrammarOutcome::Incomplete(bitmasks))) => bitmasks,
            // An error comes again with the next token.
            _ => Vec::new(),
        }
    }

    fn send(&self, tokens: Vec<u32>, kind: GrammarJobKind, answer: Box<dyn FnOnce(GrammarAnswer) + Send>) {
        let _ = self.grammar.jobs.send(GrammarJob { sequence: self.grammar.sequence, tokens, kind, answer });
    }

    /// Once the grammar has accepted the token, returns it, and whether it completes the output.
    pub fn poll(&mut self) -> Option<Result<(Token, bool), RequestError>> {
        let GrammarAnswer { outcome, is_slow } = match self.pending.as_mut()?.1.try_recv() {
            Ok(answer) => answer,
            Err(TryRecvError::Empty) => return None,
            Err(TryRecvError::Closed) => return Some(Err(RequestError::Internal("the grammar has stopped"))),
        };
        let (token, _) = self.pending.take()?;
        self.is_slow = is_slow;
        Some(outcome.map(|outcome| {
            let GrammarOutcome::Incomplete(mut bitmasks) = outcome else { return (token, true) };
            self.bitmask = bitmasks.pop();
            (token, false)
        }))
    }
}
