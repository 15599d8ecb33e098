//! Structured output, as the engine sees it. Grammars work on other threads, and a sequence sits out every step for
//! which its bitmask is not ready. So a slow grammar delays only its own request.

use std::sync::Arc;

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

/// Asks a grammar to accept a token.
pub struct GrammarJob {
    pub sequence: usize,
    pub token: u32,
    /// False after the last token.
    pub needs_bitmask: bool,
    pub answer: Box<dyn FnOnce(GrammarAnswer) + Send>,
}

pub struct GrammarAnswer {
    pub outcome: Result<GrammarOutcome, RequestError>,
    /// If so, the engine does not hold up a step for the next bitmask.
    pub is_slow: bool,
}

pub enum GrammarOutcome {
    /// Nothing can follow the token.
    Complete,
    /// It has the next bitmask, if that was asked for.
    Incomplete(Option<TokenBitmask>),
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
}

impl GrammarState {
    pub fn new(grammar: Grammar, wake: Wake) -> Self {
        Self { bitmask: Some(grammar.first_bitmask.clone()), grammar, wake, pending: None, is_slow: false }
    }

    pub fn first_bitmask(&self) -> &[u32] {
        &self.grammar.first_bitmask
    }

    pub fn take_bitmask(&mut self) -> Option<TokenBitmask> {
        self.bitmask.take()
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
        let job = GrammarJob { sequence: self.grammar.sequence, token: token.id, needs_bitmask, answer };
        let _ = self.grammar.jobs.send(job);
        self.pending = Some((token, receiver));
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
            let GrammarOutcome::Incomplete(bitmask) = outcome else { return (token, true) };
            self.bitmask = bitmask;
            (token, false)
        }))
    }
}
