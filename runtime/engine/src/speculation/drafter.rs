//! Runs a draft model or a draft head: one pass for each draft token, over all the sequences that want one.
//!
//! A draft model is lazy. It takes in a sequence's tokens only when that is to speculate, so it costs nothing under load.

use std::collections::HashMap;
use std::iter::{once, repeat_n};
use std::time::Instant;

use anyhow::Result;
use shardwright_kernels::{BLOCK, SampleRequest};
use shardwright_planner::Plan;
use shardwright_worker::{Batch, Replica};

use super::costs::StepCosts;
use super::draft_head::HeadInput;
use crate::request_state::RequestState;
use crate::scheduler::Scheduler;
use crate::sequence::SequenceGroup;

type Requests = Scheduler<RequestState>;

pub struct Drafter {
    is_head: bool,
    /// Set from the end of one step until the head has taken it.
    pub head_input: Option<HeadInput>,
    /// A head that scores only some tokens cannot share the model's noise, which is keyed on a token's id.
    is_greedy: bool,
    /// How many sequences a recurrent draft model can follow, or else zero.
    most_states: usize,
    /// By the id of their group.
    states: HashMap<u64, State>,
    vocab: u32,
    most_tokens: usize,
    most_rows: usize,
    /// Up to this, a draft model's first pass is a decode step, which has a graph.
    short_lag: usize,
}

/// Of a recurrent draft model.
#[derive(Clone, Copy)]
struct State {
    /// It has seen only accepted tokens. The slot after it runs ahead.
    slot: u32,
    tokens: usize,
}

/// A sequence that is being drafted for.
pub struct Draft {
    /// Its place among the running groups.
    pub group: usize,
    pub wanted: usize,
    pub tokens: Vec<u32>,
    /// Its row of logits in the last pass, if it had one.
    row: Option<usize>,
}

impl Draft {
    pub fn new(group: usize, wanted: usize) -> Self {
        Self { group, wanted, tokens: Vec::new(), row: None }
    }
}

impl Drafter {
    /// None if the plan has no draft.
    pub fn new(plan: &Plan) -> Option<Self> {
        let layout = plan.ranks()[0].draft()?;
        Some(Self {
            is_head: layout.is_draft_head(),
            head_input: None,
            is_greedy: !layout.scores_whole_vocabulary(),
            most_states: layout.state_slots as usize / 2,
            states: HashMap::new(),
            vocab: plan.model().vocab as u32,
            most_tokens: plan.max_batch_tokens() as usize,
            most_rows: plan.max_batch_rows() as usize,
            short_lag: 1 + plan.speculation()?.num_speculative_tokens as usize,
        })
    }

    pub fn is_head(&self) -> bool {
        self.is_head
    }

    pub fn keep_only(&mut self, is_running: impl Fn(u64) -> bool) {
        self.states.retain(|id, _| is_running(*id));
    }

    /// How many of a sequence's computed tokens the draft has yet to take in. None if it cannot draft for it now.
    pub fn lag(&self, scheduler: &Requests, index: usize) -> Option<usize> {
        let SequenceGroup { id, sequences, .. } = &scheduler.running[index];
        let computed = sequences[0].computed;
        match (&self.head_input, self.states.get(id)) {
            // It has no hidden state of a sequence that sat the last step out.
            (Some(input), _) => input.row(*id, computed.checked_sub(1)?).map(|_| 0),
            _ if self.is_head => Some(0),
            _ if self.most_states == 0 => Some(computed.saturating_sub(scheduler.draft_keys(index))),
            (_, Some(state)) => Some(computed - state.tokens),
            (_, None) => (self.states.len() < self.most_states).then_some(computed),
        }
    }

    /// Fills in the tokens of `drafts`, for which there must be room. One may get fewer than it wants.
    pub fn draft(
        &mut self,
        scheduler: &mut Requests,
        drafts: &mut [Draft],
        replica: &Replica,
        mut costs: Option<&mut StepCosts>,
    ) -> Result<()> {
        let mut batch = match self.head_input.take() {
            Some(input) => self.first_pass_of_head(scheduler, drafts, input),
            None if self.is_head => return Ok(()),
            None => self.first_pass_of_model(scheduler, drafts),
        };
        while !batch.token_ids.is_empty() {
            let (shape, start) = (batch.shape(), Instant::now());
            let samples = replica.draft(batch)?;
            if let Some(costs) = costs.as_mut().filter(|_| shape.is_decode()) {
                costs.observe(shape.tokens, start.elapsed().as_secs_f64());
            }
            for draft in drafts.iter_mut() {
                draft.row = draft.row.filter(|row| samples[*row].is_finite() && samples[*row].token < self.vocab);
                draft.tokens.extend(draft.row.map(|row| samples[row].token));
            }
            batch = self.next_pass(scheduler, drafts);
        }
        Ok(())
    }

    fn first_pass_of_head(&self, scheduler: &Requests, drafts: &mut [Draft], input: HeadInput) -> Batch {
        let mut samples = Vec::new();
        for draft in drafts {
            let group = &scheduler.running[draft.group];
            draft.row = input.row(group.id, group.sequences[0].computed - 1);
            samples.extend(draft.row.map(|row| (row, self.sample(group, 0))));
        }
        input.sampled_as(samples.into_iter())
    }

    /// Takes in what it lacks of each sequence, as far as one batch goes. One that is then still behind gets no draft.
    fn first_pass_of_model(&mut self, scheduler: &mut Requests, drafts: &mut [Draft]) -> Batch {
        let lags = Vec::from_iter(drafts.iter().filter_map(|draft| self.lag(scheduler, draft.group)));
        let decodes =
            lags.iter().all(|lag| *lag < self.short_lag) && lags.len() + lags.iter().sum::<usize>() <= self.most_rows;
        let mut batch = Batch::of_draft();
        for draft in drafts {
            // An earlier sequence of this batch may have taken in a prefix that they share.
            let Some(lag) = self.lag(scheduler, draft.group) else { continue };
            let group = &scheduler.running[draft.group];
            let tokens = &group.sequences[0].tokens;
            let start = tokens.len() - 1 - lag;
            let end = tokens.len().min(start + self.most_tokens - batch.token_ids.len());
            if start == end {
                break;
            }
            let rows = if decodes { end - start } else { usize::from(end == tokens.len()) };
            push(&mut batch, group, &tokens[start..end], start, repeat_n(self.sample(group, 0), rows));
            draft.row = (rows > 0).then(|| batch.samples.len() - 1);
            let slot = self.advance_state(group.id, end).inspect(|slot| batch.keep_state_in(*slot));
            if decodes {
                batch.decode_each_token(slot.into_iter().cycle().take(rows - 1));
            }
            scheduler.set_draft_keys(draft.group, start..end);
        }
        batch
    }

    /// It is empty when all have their tokens.
    fn next_pass(&self, scheduler: &Requests, drafts: &mut [Draft]) -> Batch {
        let mut batch = Batch::of_draft();
        for draft in drafts {
            let Some(row) = draft.row.take().filter(|_| draft.tokens.len() < draft.wanted) else { continue };
            let (group, depth) = (&scheduler.running[draft.group], draft.tokens.len());
            // A head takes each token at the position before it.
            let position = group.sequences[0].computed + depth - usize::from(self.is_head);
            draft.row = Some(batch.samples.len());
            push(&mut batch, group, &draft.tokens[depth - 1..], position, once(self.sample(group, depth)));
            batch.hidden_rows.push(row as u32);
            if let Some(State { slot, .. }) = self.states.get(&group.id) {
                batch.states_to_copy.extend((depth == 1).then_some([*slot, slot + 1]));
                batch.keep_state_in(slot + 1);
            }
        }
        batch
    }

    /// Notes that a recurrent draft model will have seen so many tokens of a group, and returns its slot.
    fn advance_state(&mut self, group: u64, tokens: usize) -> Option<u32> {
        let is_free = |slot: &u32| self.states.values().all(|state| state.slot != *slot);
        let own = self.states.get(&group).map(|state| state.slot);
        let slot = own.or_else(|| (0..2 * self.most_states as u32).step_by(2).find(is_free))?;
        self.states.insert(group, State { slot, tokens });
        Some(slot)
    }

    /// For the draft token with this number, counted from zero.
    fn sample(&self, group: &SequenceGroup<RequestState>, depth: usize) -> SampleRequest {
        match self.is_greedy {
            true => SampleRequest::new(0, 0.0, f32::NEG_INFINITY),
            false => group.request.processors.draft_sample(group.sequences[0].tokens.len() + depth),
        }
    }
}

/// A draft's keys go by the first table, which is a full group's.
fn push<T>(
    batch: &mut Batch,
    group: &SequenceGroup<T>,
    tokens: &[u32],
    position: usize,
    samples: impl ExactSizeIterator<Item = SampleRequest>,
) {
    let blocks = &group.sequences[0].tables[0].blocks[..(position + tokens.len()).div_ceil(BLOCK)];
    batch.push(tokens, position, once((0, blocks)), samples);
}
