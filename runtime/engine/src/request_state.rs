//! One request while it runs: what it asks of the logits, and its output streams.

use std::sync::Arc;
use std::time::Instant;

use shardwright_kernels::SampleRequest;
use tokio::sync::mpsc::UnboundedSender;

use crate::beam_search::BeamSearch;
use crate::metrics::Metrics;
use crate::output::{Continuation, Event, FinishReason, Token};
use crate::penalties::PenaltyState;
use crate::request::{Grammar, Request, SamplingParams};
use crate::sampler::{RowRequest, Wanted};

pub struct RequestState {
    params: Arc<SamplingParams>,
    prompt_tokens: usize,
    max_tokens: usize,
    seed: u64,
    penalties: PenaltyState,
    grammar: Option<Box<dyn Grammar>>,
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
    pub fn new(request: Request, streams: Vec<UnboundedSender<Event>>, metrics: Arc<Metrics>) -> Self {
        let Request { prompt, params, max_tokens, seed, grammar, received } = request;
        Self {
            params: params.clone(),
            prompt_tokens: prompt.len(),
            max_tokens,
            seed,
            penalties: PenaltyState::new(&prompt, &params.penalties),
            grammar,
            search: params.beams.map(|beams| BeamSearch::new(beams, max_tokens)),
            generated: 0,
            streams,
            metrics,
            queued: Some(Instant::now()),
            clock: received,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.streams.iter().all(UnboundedSender::is_closed)
    }

    /// Notes that it has been scheduled, from `position` on. Only the first time counts.
    pub fn start(&mut self, position: usize) {
        if let Some(queued) = self.queued.take() {
            self.metrics.queue_time.observe(queued.elapsed().as_secs_f64());
            self.metrics.prompt_tokens.inc_by(self.prompt_tokens as u64);
            self.metrics.prefix_hit_tokens.inc_by(position as u64);
            self.send(&Event::Started { cached_tokens: position });
        }
    }

    /// How the forward pass itself samples the logits at `position`.
    pub fn first_sample(&self, tokens: &[u32], position: usize) -> SampleRequest {
        let mut request = self.params.sampling.request(self.seed, position + 1);
        if position + 1 < self.prompt_tokens {
            request.target = tokens[position + 1];
        }
        // If the row is sure to be sampled again, top-p waits until then.
        let is_resampled =
            self.params.sampling.has_floor() || self.grammar.is_some() || !self.penalties.edits.is_empty();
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
                alternatives,
                ..RowRequest::default()
            };
        }
        let mut edits = self.penalties.edits.clone();
        edits.ban_repeats(&tokens[..=position], *no_repeat_ngram_size);
        if self.generated < *min_tokens {
            end_tokens.iter().for_each(|token| edits.ban(*token));
        }
        let wanted = beams.map_or(Wanted::Sample(*sampling), |beams| Wanted::Best(beams.width + end_tokens.len()));
        match self.grammar.as_mut().map(|grammar| grammar.token_bitmask()).transpose() {
            Ok(token_bitmask) => RowRequest { wanted, alternatives, edits, token_bitmask },
            Err(error) => {
                self.fail(&error.to_string());
                RowRequest::default()
            }
        }
    }

    pub fn send_prompt_logprob(&self, token: Token) {
        self.send(&Event::PromptLogprob(token));
    }

    pub fn accept(&mut self, token: Token) {
        if self.max_tokens == 0 {
            return self.end(&Event::Generated(None, Some(FinishReason::Length)));
        }
        self.count_token();
        self.penalties.push(token.id, &self.params.penalties);
        let finish = match self.grammar.as_mut().map(|grammar| grammar.accept_token(token.id)) {
            _ if self.params.end_tokens.contains(&token.id) => Some(FinishReason::EndToken),
            Some(Err(error)) => return self.fail(&error.to_string()),
            Some(Ok(true)) => Some(FinishReason::GrammarComplete),
            _ => (self.generated == self.max_tokens).then_some(FinishReason::Length),
        };
        // A client that has gone is noticed before the next step.
        let _ = self.streams.first().map(|stream| stream.send(Event::Generated(Some(token), finish)));
        if finish.is_some() {
            self.streams.clear();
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
        let Some(search) = &mut self.search else { return Vec::new() };
        let forks = search.advance(|token| self.params.end_tokens.contains(&token));
        if forks.is_empty() {
            let mut results = search.results();
            for stream in self.streams.drain(..) {
                let Some((tokens, finish)) = results.next() else {
                    let _ = stream.send(Event::Failed("the request's constraints leave too few sequences".into()));
                    continue;
                };
                for (left, token) in (0..tokens.len()).rev().zip(tokens) {
                    let _ = stream.send(Event::Generated(Some(token), (left == 0).then_some(finish)));
                }
            }
        }
        forks
    }

    pub fn fail(&mut self, cause: &str) {
        self.end(&Event::Failed(cause.into()));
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
