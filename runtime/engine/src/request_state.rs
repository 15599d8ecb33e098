//! One request while it runs: its grammar, its search, and its output streams.

use std::sync::Arc;
use std::time::Instant;

use shardwright_loader::LoraAdapter;
use tokio::sync::mpsc::UnboundedSender;

use crate::bad_words::BadWords;
use crate::beam_search::BeamSearch;
use crate::bitmask::TokenBitmask;
use crate::logits_processors::LogitsProcessors;
use crate::memory::Reservation;
use crate::metrics::Metrics;
use crate::output::{Continuation, Event, FinishReason, RequestError, Token};
use crate::request::{Request, SamplingParams};
use crate::sampler::RowRequest;
use crate::structured_output::{GrammarState, Wake};

pub struct RequestState {
    params: Arc<SamplingParams>,
    pub processors: LogitsProcessors,
    grammar: Option<GrammarState>,
    memory: Reservation,
    search: Option<BeamSearch>,
    /// One, or one for each sequence that a search returns. There are none once it has finished.
    streams: Vec<UnboundedSender<Event>>,
    metrics: Arc<Metrics>,
    queued: Option<Instant>,
    /// When the request came, and then when its last token was made.
    clock: Instant,
}

impl RequestState {
    pub fn new(
        request: Request,
        bad_words: Arc<BadWords>,
        vocab: usize,
        streams: Vec<UnboundedSender<Event>>,
        metrics: Arc<Metrics>,
        wake: Wake,
    ) -> Self {
        let processors = LogitsProcessors::new(&request, bad_words, vocab);
        let Request { params, max_tokens, grammar, memory, received, .. } = request;
        Self {
            params: params.clone(),
            processors,
            grammar: grammar.map(|grammar| GrammarState::new(grammar, wake)),
            memory,
            search: params.beams.map(|beams| BeamSearch::new(beams, max_tokens)),
            streams,
            metrics,
            queued: Some(Instant::now()),
            clock: received,
        }
    }

    pub fn lora(&self) -> Option<Arc<LoraAdapter>> {
        self.params.lora.clone()
    }

    pub fn is_finished(&self) -> bool {
        self.streams.iter().all(UnboundedSender::is_closed)
    }

    pub fn awaits_grammar(&self) -> bool {
        self.grammar.as_ref().is_some_and(GrammarState::is_pending)
    }

    pub fn awaits_quick_grammar(&self) -> bool {
        self.grammar.as_ref().is_some_and(GrammarState::is_due_soon)
    }

    /// Notes that it has been scheduled, with so many tokens from the prefix cache. Only the first time counts.
    pub fn start(&mut self, cached_tokens: usize) {
        if let Some(queued) = self.queued.take() {
            self.metrics.queue_time.observe(queued.elapsed().as_secs_f64());
            let LogitsProcessors { prompt_tokens, encoder_input, .. } = &self.processors;
            self.metrics.prompt_tokens.inc_by(encoder_input.len().max(*prompt_tokens) as u64);
            self.metrics.prefix_hit_tokens.inc_by(cached_tokens as u64);
            self.send(&Event::Started { cached_tokens });
        }
    }

    /// What it wants of the logits at `position`. This is worked out while the ranks are busy.
    pub fn row_request(&self, tokens: &[u32], position: usize) -> RowRequest {
        self.processors.row_request(tokens, position, self.grammar.as_ref().and_then(GrammarState::bitmask))
    }

    /// The most draft tokens that a step could verify for it, if its next token is number `generated` of its output.
    pub fn most_drafts(&self, generated: usize) -> usize {
        let left = self.processors.max_tokens.saturating_sub(generated);
        if self.search.is_some() { 0 } else { left.min(self.grammar.as_ref().map_or(left, GrammarState::reach)) }
    }

    pub fn has_slow_grammar(&self) -> bool {
        self.grammar.as_ref().is_some_and(GrammarState::is_slow)
    }

    /// Has any grammar work out its bitmasks along `drafts`, while the ranks are busy.
    pub fn look_ahead(&mut self, drafts: &[u32]) {
        if let Some(grammar) = &mut self.grammar {
            let mut ahead = self.processors.clone();
            grammar.look_ahead(drafts.iter().copied().filter(|token| ahead.push(*token)).collect());
        }
    }

    pub fn looks_ahead(&self) -> bool {
        self.grammar.as_ref().is_some_and(GrammarState::looks_ahead)
    }

    /// What it would want of the logits after each of `drafts`, which follow `tokens`. The list ends early where a
    /// grammar refuses a token or is complete, or has not answered by `deadline`.
    pub fn draft_row_requests(&mut self, tokens: &[u32], drafts: &[u32], deadline: Instant) -> Vec<RowRequest> {
        let mut bitmasks = self.grammar.as_mut().map(|grammar| grammar.bitmasks_ahead(deadline).into_iter());
        let mut bitmask = self.grammar.as_ref().and_then(GrammarState::bitmask).map(TokenBitmask::from);
        let (mut ahead, all) = (self.processors.clone(), [tokens, drafts].concat());
        let row = |position: usize| {
            if let (true, Some(bitmasks)) = (ahead.push(all[position]), &mut bitmasks) {
                bitmask = Some(bitmasks.next()?);
            }
            Some(ahead.row_request(&all, position, bitmask.as_deref()))
        };
        (tokens.len()..all.len()).map_while(row).collect()
    }

    pub fn send_prompt_logprob(&mut self, token: Token) {
        if self.reserve(self.streams.len() * Token::memory(self.params.prompt_alternatives)) {
            self.send(&Event::PromptLogprob(token));
        }
    }

    /// `is_draft` says that it was drafted, and that the step has logits to go on from it.
    pub fn accept(&mut self, token: Token, is_draft: bool) {
        if self.processors.max_tokens == 0 {
            return self.end(&Event::Generated(None, Some(FinishReason::Length)));
        }
        if !self.reserve(self.params.memory_per_output_token()) {
            return;
        }
        self.count_token();
        let (is_for_grammar, is_last) = (self.processors.push(token.id), self.is_at_length());
        match &mut self.grammar {
            _ if is_last && self.processors.forced(self.processors.generated).is_some() => self.send_token(token, None),
            _ if self.params.end_tokens.contains(&token.id) => self.send_token(token, Some(FinishReason::EndToken)),
            // The grammar has looked past it already.
            Some(grammar) if is_for_grammar && is_draft => {
                grammar.defer(token.id);
                self.send_token(token, None);
            }
            // The token is sent once the grammar has said whether it completes the output.
            Some(grammar) if is_for_grammar => grammar.submit(token, !is_last),
            _ => self.send_token(token, None),
        }
    }

    /// Sends the last token, if the grammar has accepted it by now.
    pub fn poll_grammar(&mut self) {
        match self.grammar.as_mut().and_then(GrammarState::poll) {
            Some(Ok((token, is_complete))) => {
                self.send_token(token, is_complete.then_some(FinishReason::GrammarComplete))
            }
            Some(Err(error)) => self.fail(error),
            None => {}
        }
    }

    pub fn add_continuations(&mut self, beam: usize, continuations: Vec<Continuation>) {
        if let Some(search) = &mut self.search {
            search.add_continuations(beam, continuations);
        }
    }

    /// Once every beam has its continuations, returns each new beam's parent and token: none when it is over.
    pub fn choose_beams(&mut self) -> Vec<(usize, u32)> {
        self.count_token();
        self.processors.generated += 1;
        if !self.reserve(self.params.memory_per_output_token()) {
            return Vec::new();
        }
        // A forced last token only marks where the length has cut the output.
        let is_cut = self.is_at_length() && self.params.forced_last_token.is_some();
        let Some(search) = &mut self.search else { return Vec::new() };
        let forks = search.advance(|token| !is_cut && self.params.end_tokens.contains(&token));
        if forks.is_empty() {
            let mut results = search.results();
            for stream in self.streams.drain(..) {
                let Some((tokens, finish)) = results.next() else {
                    let cause = "the request's constraints leave too few sequences";
                    let _ = stream.send(Event::Failed(RequestError::Invalid(cause.into())));
                    continue;
                };
                for (left, token) in (0..tokens.len()).rev().zip(tokens) {
                    let _ = stream.send(Event::Generated(Some(token), (left == 0).then_some(finish)));
                }
            }
        }
        forks
    }

    pub fn fail(&mut self, error: RequestError) {
        self.end(&Event::Failed(error));
    }

    fn is_at_length(&self) -> bool {
        self.processors.generated == self.processors.max_tokens
    }

    /// Fails the request if there is no memory.
    fn reserve(&mut self, bytes: usize) -> bool {
        self.memory.grow(bytes).map_err(|error| self.fail(RequestError::Memory(error))).is_ok()
    }

    fn send_token(&mut self, token: Token, finish: Option<FinishReason>) {
        let finish = finish.or(self.is_at_length().then_some(FinishReason::Length));
        // A client that has gone is noticed before the next step.
        let _ = self.streams.first().map(|stream| stream.send(Event::Generated(Some(token), finish)));
        if finish.is_some() {
            self.streams.clear();
        }
    }

    fn count_token(&mut self) {
        let Metrics { time_to_first_token, time_between_tokens, generated_tokens, .. } = &*self.metrics;
        let before = std::mem::replace(&mut self.clock, Instant::now());
        let histogram = if self.processors.generated == 0 { time_to_first_token } else { time_between_tokens };
        histogram.observe((self.clock - before).as_secs_f64());
        generated_tokens.inc();
    }

    fn send(&self, event: &Event) {
        self.streams.iter().for_each(|stream| drop(stream.send(event.clone())));
    }

    fn end(&mut self, event: &Event) {
        self.send(event);
        self.streams.clear();
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;
    use crate::{Grammar, MemoryBudget, Reasoning, ThoughtMarkers};

    #[test]
    fn a_grammar_sees_nothing_of_a_thought() {
        // The grammar starts with `a`, and `.` is the end token.
        let bytes = |token: u32| vec![b"[]a.x"[token as usize]];
        let markers = Arc::new(ThoughtMarkers::new("[", "]", 5, bytes, |_| false).unwrap());
        let ((jobs, mut submitted), (stream, _events)) = (unbounded_channel(), unbounded_channel());
        let request = Request {
            prompt: vec![4],
            encoder_input: Vec::new(),
            params: Arc::new(SamplingParams { end_tokens: [3].into(), ..SamplingParams::default() }),
            max_tokens: 9,
            seed: 0,
            grammar: Some(Grammar { first_bitmask: [0b00100].into(), sequence: 0, jobs }),
            reasoning: Some(Reasoning::new(markers, bytes, false, Some(1))),
            memory: MemoryBudget::new(1 << 20).reservation(),
            received: Instant::now(),
        };
        let (bad_words, metrics) = (BadWords::new(&[]).into(), Metrics::new().unwrap().into());
        let mut state = RequestState::new(request, bad_words, 5, vec![stream], metrics, Arc::new(|| ()));
        let mut tokens = vec![4];
        for (allowed, id) in [(0b00101, 0), (0b10111, 2), (0b00010, 1), (0b00100, 2)] {
            assert!(submitted.is_empty());
            assert_eq!(state.row_request(&tokens, tokens.len() - 1).token_bitmask.unwrap()[0] & 0b11111, allowed);
            state.accept(Token { id, log_probability: 0.0, rank: None, alternatives: Box::default() }, false);
            tokens.push(id);
        }
        assert_eq!(submitted.try_recv().unwrap().tokens, [2]);
    }
}
