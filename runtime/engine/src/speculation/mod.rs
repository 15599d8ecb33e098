//! Speculative decoding: drafts the next tokens of a sequence cheaply, so that one step can verify them all.
//!
//! The step samples after every draft token just as it would have without speculation, with the noise of that position.
//! A draft token is accepted if it is the token that was sampled. So a draft decides how many tokens a step gives, and
//! never which.
//!
//! `ngram.rs` and `drafter.rs` make drafts. `lengths.rs` decides how long, from `acceptance.rs` and `costs.rs`.

mod acceptance;
mod costs;
mod draft_head;
mod drafter;
mod lengths;
mod ngram;

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use anyhow::Result;
use shardwright_planner::Plan;
use shardwright_worker::Replica;
use shardwright_worker::startup::StepTimes;

use self::acceptance::{Acceptance, Class, OF_A_REQUEST, OF_THE_ENGINE};
use self::costs::StepCosts;
pub use self::draft_head::HeadInput;
use self::drafter::{Draft, Drafter};
use self::lengths::{Candidate, Costs};
use crate::request_state::RequestState;
use crate::scheduler::Scheduler;

/// Few requests run to their `max_tokens`. One is taken to go on for so many tokens, or for as many as it has had.
const USUAL_OUTPUT: usize = 256;
/// A step that speculates well gives about so many tokens.
const TOKENS_PER_STEP: usize = 2;

pub struct Speculator {
    /// None for `ngram`.
    drafter: Option<Drafter>,
    /// None if every step is to draft all that it can.
    costs: Option<Costs>,
    most_drafts: usize,
    most_rows: usize,
    /// Each request starts from this.
    acceptance: Acceptance,
    /// By the id of their group.
    requests: HashMap<u64, RequestStats>,
}

struct RequestStats {
    acceptance: Acceptance,
    /// What its next tokens are guessed to be. A lookup is judged by these even if no step verifies them.
    guesses: VecDeque<(Class, u32)>,
}

impl Speculator {
    /// None if the plan does not speculate. Without `times`, it drafts all that it can, whether or not that pays.
    pub fn new(plan: &Plan, times: Option<StepTimes>) -> Option<Self> {
        let costs_of = |times| StepCosts::new(times, plan.is_on_gpus());
        Some(Self {
            most_drafts: plan.speculation()?.num_speculative_tokens as usize,
            most_rows: plan.max_batch_rows() as usize,
            drafter: Drafter::new(plan),
            costs: times.and_then(|times| Some(Costs { model: costs_of(times.model)?, draft: costs_of(times.draft) })),
            acceptance: Acceptance::default(),
            requests: HashMap::new(),
        })
    }

    pub fn is_adaptive(&self) -> bool {
        self.costs.is_some()
    }

    /// Where a step's batch waits for the draft head, if there is one.
    pub fn head_input(&mut self) -> Option<&mut Option<HeadInput>> {
        self.drafter.as_mut().filter(|drafter| drafter.is_head()).map(|drafter| &mut drafter.head_input)
    }

    /// Whether a step of these groups would get drafts. They are places among the running ones, each of which decodes.
    pub fn would_draft(&mut self, scheduler: &Scheduler<RequestState>, groups: &[usize]) -> bool {
        !self.choose(scheduler, groups).is_empty()
    }

    /// Gives drafts to a step that has just been scheduled. It has a decode for each of `groups`, and nothing else.
    pub fn propose(
        &mut self,
        scheduler: &mut Scheduler<RequestState>,
        groups: &[usize],
        replica: &Replica,
    ) -> Result<()> {
        let mut drafts = self.choose(scheduler, groups);
        let mut planned = self.most_drafts;
        for draft in &mut drafts {
            draft.wanted = scheduler.reserve_drafts(draft.group, draft.wanted, planned);
            planned = planned.saturating_sub(draft.wanted);
        }
        drafts.retain(|draft| draft.wanted > 0);
        if let Some(drafter) = self.drafter.as_mut().filter(|_| !drafts.is_empty()) {
            let costs = self.costs.as_mut().and_then(|costs| costs.draft.as_mut());
            drafter.draft(scheduler, &mut drafts, replica, costs)?;
        }
        for Draft { group, wanted, mut tokens, .. } in drafts {
            let Some(RequestStats { guesses, .. }) = self.requests.get_mut(&scheduler.running[group].id) else {
                continue;
            };
            match self.drafter {
                Some(_) => *guesses = (0..).map(Class::of_model).zip(tokens.iter().copied()).collect(),
                None => tokens.extend(guesses.iter().take(wanted).map(|(_, token)| token)),
            }
            scheduler.running[group].request.look_ahead(&tokens);
            scheduler.set_drafts(group, tokens);
        }
        Ok(())
    }

    /// Learns from a token that a group has generated.
    pub fn observe_token(&mut self, group: u64, token: u32) {
        let Some(RequestStats { acceptance, guesses }) = self.requests.get_mut(&group) else { return };
        let Some((class, guess)) = guesses.pop_front() else { return };
        acceptance.observe(class, guess == token, OF_A_REQUEST);
        self.acceptance.observe(class, guess == token, OF_THE_ENGINE);
        if guess != token {
            guesses.clear();
        }
    }

    /// Learns from a step that only decoded.
    pub fn observe_step(&mut self, rows: usize, took: Duration) {
        self.costs.iter_mut().for_each(|costs| costs.model.observe(rows, took.as_secs_f64()));
        self.requests.values_mut().for_each(|stats| stats.acceptance.forget_a_little());
        self.acceptance.forget_a_little();
    }

    /// Those that should get drafts, each with the number that it wants.
    fn choose(&mut self, scheduler: &Scheduler<RequestState>, groups: &[usize]) -> Vec<Draft> {
        let is_running = |id: u64| scheduler.place_of(id).is_some();
        self.requests.retain(|id, _| is_running(*id));
        self.drafter.iter_mut().for_each(|drafter| drafter.keep_only(is_running));
        let spare_rows = self.most_rows.saturating_sub(groups.len());
        if self.costs.as_ref().is_some_and(|costs| !costs.could_gain(groups.len(), spare_rows)) {
            return Vec::new();
        }
        let candidates =
            Vec::from_iter(groups.iter().map(|group| self.candidate(scheduler, *group).unwrap_or_default()));
        let lengths = lengths::choose(&candidates, groups.len(), spare_rows, self.costs.as_ref());
        groups
            .iter()
            .zip(lengths)
            .filter(|(_, length)| *length > 0)
            .map(|(group, length)| Draft::new(*group, length))
            .collect()
    }

    fn candidate(&mut self, scheduler: &Scheduler<RequestState>, index: usize) -> Option<Candidate> {
        let group = &scheduler.running[index];
        // A chunk in the middle of a prompt may be one token with logits too, if the request has `prompt_logprobs`.
        if !group.sequences[0].is_decoding() {
            return None;
        }
        let (request, tokens) = (&group.request, group.sequences[0].known_tokens());
        let generated = tokens.len().checked_sub(request.processors.prompt_tokens)?;
        let most = self.most_drafts.min(request.most_drafts(generated + 1));
        if most == 0 || (request.has_slow_grammar() && self.is_adaptive()) {
            return None;
        }
        let new = || RequestStats { acceptance: self.acceptance.clone(), guesses: VecDeque::new() };
        let RequestStats { acceptance, guesses } = self.requests.entry(group.id).or_insert_with(new);
        let Some(drafter) = &self.drafter else {
            let found = ngram::longest_match(&request.processors.encoder_input, tokens, most);
            *guesses = (found.length..).map(Class::of_match).zip(found.continuation).collect();
            let survival = acceptance.survival(guesses.iter().map(|(class, _)| *class));
            return Some(Candidate { survival, ..Candidate::default() });
        };
        let to_come = (request.processors.max_tokens - generated).min(generated.max(USUAL_OUTPUT));
        Some(Candidate {
            survival: acceptance.survival((0..most).map(Class::of_model)),
            lag: drafter.lag(scheduler, index)?,
            horizon: to_come / TOKENS_PER_STEP,
        })
    }
}
