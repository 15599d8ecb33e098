//! What one request asks of its next logits, given its output so far. A copy can run ahead over draft tokens.

use std::sync::Arc;

use shardwright_kernels::SampleRequest;

use crate::bad_words::BadWords;
use crate::bitmask::{AllowedTokens, TokenBitmask, bitmask_of};
use crate::penalties::PenaltyState;
use crate::reasoning::{Next, Reasoning};
use crate::request::{Request, SamplingParams};
use crate::sampler::{RowRequest, Wanted};

#[derive(Clone)]
pub struct LogitsProcessors {
    params: Arc<SamplingParams>,
    pub prompt_tokens: usize,
    pub encoder_input: Arc<[u32]>,
    pub max_tokens: usize,
    pub generated: usize,
    seed: u64,
    penalties: PenaltyState,
    bad_words: Arc<BadWords>,
    vocab: usize,
    /// That of the grammar, if there is one.
    first_bitmask: Option<TokenBitmask>,
    reasoning: Option<Reasoning>,
}

impl LogitsProcessors {
    pub fn new(request: &Request, bad_words: Arc<BadWords>, vocab: usize) -> Self {
        Self {
            params: request.params.clone(),
            prompt_tokens: request.prompt.len(),
            encoder_input: request.encoder_input[..].into(),
            max_tokens: request.max_tokens,
            generated: 0,
            seed: request.seed,
            penalties: PenaltyState::new(&request.prompt, &request.params.penalties),
            bad_words,
            vocab,
            first_bitmask: request.grammar.as_ref().map(|grammar| grammar.first_bitmask.clone()),
            reasoning: request.reasoning.clone(),
        }
    }

    /// Takes the output's next token, and returns whether it is one for a grammar to follow.
    pub fn push(&mut self, token: u32) -> bool {
        self.generated += 1;
        self.penalties.push(token, &self.params.penalties);
        let first_bitmask = self.first_bitmask.as_deref();
        let is_answer = self.reasoning.as_mut().is_none_or(|reasoning| reasoning.push(token, first_bitmask));
        is_answer && self.forced(self.generated).is_none()
    }

    /// How a draft samples the token at `position`. It gets the model's own noise, so that the two agree more often.
    pub fn draft_sample(&self, position: usize) -> SampleRequest {
        self.params.sampling.request(self.seed, position)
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
        let is_masked =
            self.params.allowed_tokens.is_some() || (self.first_bitmask.is_some() && self.reasoning.is_none());
        let is_resampled = self.params.sampling.has_floor() || is_masked || !self.penalties.edits.is_empty();
        if is_resampled || position + 1 < self.prompt_tokens {
            request.top_p = 1.0;
        }
        request
    }

    /// What else it wants of those logits. `bitmask` is what any grammar allows there.
    pub fn row_request(&self, tokens: &[u32], position: usize, bitmask: Option<&[u32]>) -> RowRequest {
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
        match self.reasoning.as_ref().map_or(Next::Answer, |reasoning| reasoning.next(self.first_bitmask.is_some())) {
            Next::Answer => bitmask.iter().for_each(|own| allowed.intersect(own)),
            Next::AnswerOrOpener(openers) => {
                self.first_bitmask.iter().for_each(|own| allowed.intersect(own));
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

    /// The output's token with this number, counted from one, if there is no choice of it.
    pub fn forced(&self, number: usize) -> Option<u32> {
        let SamplingParams { forced_first_token, forced_last_token, .. } = *self.params;
        forced_last_token.filter(|_| number == self.max_tokens).or(forced_first_token.filter(|_| number == 1))
    }
}
