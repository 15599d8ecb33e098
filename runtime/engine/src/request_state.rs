//! One request while it runs: what it asks of the logits, and its output streams.

use std::sync::Arc;
use std::time::Instant;

use shardwright_kernels::SampleRequest;
use shardwright_loader::LoraAdapter;
use tokio::sync::mpsc::UnboundedSender;

use crate::bad_words::BadWords;
use crate::beam_search::BeamSearch;
use crate::bitmask::{AllowedTokens, bitmask_of};
use crate::memory::Reservation;
use crate::metrics::Metrics;
use crate::output::{Continuation, Event, FinishReason, RequestError, Token};
use crate::penalties::PenaltyState;
use crate::reasoning::{Next, Reasoning};
use crate::request::{Request, SamplingParams};
use crate::sampler::{RowRequest, Wanted};
use crate::structured_output::{GrammarState, Wake};

pub struct RequestState {
    params: Arc<SamplingParams>,
    prompt_tokens: usize,
    encoder_input: Vec<u32>,
    max_tokens: usize,
    seed: u64,
    penalties: PenaltyState,
    bad_words: Arc<BadWords>,
    vocab: usize,
    grammar: Option<GrammarState>,
    reasoning: Option<Reasoning>,
    memory: Reservation,
    search: Option<BeamSearch>,
    generated: usize,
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
        let Request { prompt, encoder_input, params, max_tokens, seed, grammar, reasoning, memory, received } = request;
        Self {
            params: params.clone(),
            prompt_tokens: prompt.len(),
            encoder_input,
            max_tokens,
            seed,
            penalties: PenaltyState::new(&prompt, &params.penalties),
            bad_words,
            vocab,
            grammar: grammar.map(|grammar| GrammarState::new(grammar, wake)),
            reasoning,
            memory,
            search: params.beams.map(|beams| BeamSearch::new(beams, max_tokens)),
            generated: 0,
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
            self.metrics.prompt_tokens.inc_by(self.prompt_tokens.max(self.encoder_input.len()) as u64);
            self.metrics.prefix_hit_tokens.inc_by(cached_tokens as u64);
            self.send(&Event::Started { cached_tokens });
        }
    }

    /// How the forward pass itself samples the logits at `position`.
    pub fn first_sample(&self, tokens: &[u32], position: usize) -> SampleRequest {
        let mut request = self.params.sampling.request(self.seed, position + 1);
        if position + 1 < self.prompt_tokens {
            request.target = tokens[position + 1];
        } else if let Some(token) = self.forced(position + 2 - self.prompt_tokens) {
            request.target = token;
        }
        // If the row is sure to be sampled again, top-p waits until then.
        let is_masked = self.params.allowed_tokens.is_some() || (self.grammar.is_some() && self.reasoning.is_none());
        let is_resampled = self.params.sampling.has_floor() || is_masked || !self.penalties.edits.is_empty();
        if is_resampled || position + 1 < self.prompt_tokens {
            request.top_p = 1.0;
        }
        request
    }

    /// What else it wants of those logits. This is worked out while the ranks are busy.
    pub fn row_request(&mut self, tokens: &[u32], position: usize) -> RowRequest {
        let SamplingParams { sampling, alternatives, beams, end_tokens, min_tokens, no_repeat_ngram_size, .. } =
            &*self.params;
        let alternatives = *alternatives;
        if position + 1 < self.prompt_tokens {
            return RowRequest {
                wanted: Wanted::PromptLogprob(tokens[position + 1]),
                alternatives: self.params.prompt_alternatives,
                ..RowRequest::default()
            };
        }
        if let Some(token) = self.forced(position + 2 - self.prompt_tokens) {
            let wanted = Wanted::Forced { token, is_for_beam: beams.is_some() };
            return RowRequest { wanted, alternatives, ..RowRequest::default() };
        }
        let renormalizes = self.params.renormalizes_logits;
        let wanted = beams.map_or(Wanted::Sample(*sampling), |beams| Wanted::Best {
            count: beams.width + end_tokens.len(),
            renormalizes,
        });
        let mut allowed = AllowedTokens::all(self.vocab);
        match self.reasoning.as_ref().map_or(Next::Answer, |reasoning| reasoning.next(self.grammar.is_some())) {
            Next::Answer => {
                self.grammar.as_mut().and_then(GrammarState::take_bitmask).iter().for_each(|own| allowed.intersect(own))
            }
            Next::AnswerOrOpener(openers) => {
                self.grammar.iter().for_each(|grammar| allowed.intersect(grammar.first_bitmask()));
                openers.iter().for_each(|token| allowed.set(*token, true));
            }
            Next::Thought { banned } => end_tokens.iter().chain(banned).for_each(|token| allowed.set(*token, false)),
            Next::Forced(tokens) => {
                let token_bitmask = Some(bitmask_of(tokens, self.vocab));
                return RowRequest { wanted, alternatives, token_bitmask, ..RowRequest::default() };
            }
        }
        self.params.allowed_tokens.iter().for_each(|own| allowed.intersect(own));
        // As in transformers, a bad word may begin with the decoder's start token.
        let start = if self.encoder_input.is_empty() { self.prompt_tokens } else { 0 };
        self.bad_words.banned(&tokens[start..=position]).into_iter().for_each(|token| allowed.set(token, false));

        let mut edits = self.penalties.edits.clone();
        let tokens = &tokens[..=position];
        edits.ban_repeats(tokens, tokens, *no_repeat_ngram_size);
        edits.ban_repeats(&self.encoder_input, tokens, self.params.encoder_no_repeat_ngram_size);
        if self.generated < *min_tokens {
            end_tokens.iter().for_each(|token| edits.ban(*token));
        }
        RowRequest { wanted, alternatives, edits, token_bitmask: allowed.into_bitmask() }
    }

    pub fn send_prompt_logprob(&mut self, token: Token) {
        if self.reserve(self.streams.len() * Token::memory(self.params.prompt_alternatives)) {
            self.send(&Event::PromptLogprob(token));
        }
    }

    pub fn accept(&mut self, token: Token) {
        if self.max_tokens == 0 {
            return self.end(&Event::Generated(None, Some(FinishReason::Length)));
        }
        if !self.reserve(self.params.memory_per_output_token()) {
            return;
        }
        self.count_token();
        self.penalties.push(token.id, &self.params.penalties);
        let first_bitmask = self.grammar.as_ref().map(GrammarState::first_bitmask);
        let is_answer = self.reasoning.as_mut().is_none_or(|reasoning| reasoning.push(token.id, first_bitmask));
        let is_forced = self.forced(self.generated).is_some();
        match &mut self.grammar {
            _ if is_forced && self.generated == self.max_tokens => self.send_token(token, None),
            _ if self.params.end_tokens.contains(&token.id) => self.send_token(token, Some(FinishReason::EndToken)),
            // The token is sent once the grammar has said whether it completes the output.
            Some(grammar) if is_answer && !is_forced => grammar.submit(token, self.generated < self.max_tokens),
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
        if !self.reserve(self.params.memory_per_output_token()) {
            return Vec::new();
        }
        // A forced last token only marks where the length has cut the output.
        let is_cut = self.generated == self.max_tokens && self.params.forced_last_token.is_some();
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

    /// The output's token with this number, counted from one, if there is no choice of it.
    fn forced(&self, number: usize) -> Option<u32> {
        let SamplingParams { forced_first_token, forced_last_token, .. } = *self.params;
        forced_last_token.filter(|_| number == self.max_tokens).or(forced_first_token.filter(|_| number == 1))
    }

    /// Fails the request if there is no memory.
    fn reserve(&mut self, bytes: usize) -> bool {
        self.memory.grow(bytes).map_err(|error| self.fail(RequestError::Memory(error))).is_ok()
    }

    fn send_token(&mut self, token: Token, finish: Option<FinishReason>) {
        let finish = finish.or((self.generated == self.max_tokens).then_some(FinishReason::Length));
        // A client that has gone is noticed before the next step.
        let _ = self.streams.first().map(|stream| stream.send(Event::Generated(Some(token), finish)));
        if finish.is_some() {
            self.streams.clear();
        }
    }

    fn count_token(&mut self) {
        let Metrics { time_to_first_token, time_between_tokens, generated_tokens, .. } = &*self.metrics;
        let before = std::mem::replace(&mut self.clock, Instant::now());
        let histogram = if self.generated == 0 { time_to_first_token } else { time_between_tokens };
        histogram.observe((self.clock - before).as_secs_f64());
        generated_tokens.inc();
        self.generated += 1;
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
    use crate::{Grammar, MemoryBudget, ThoughtMarkers};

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
            state.accept(Token { id, log_probability: 0.0, rank: None, alternatives: Box::default() });
            tokens.push(id);
        }
        assert_eq!(submitted.try_recv().unwrap().token, 2);
    }
}
