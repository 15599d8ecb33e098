//! The engine's loop, on a thread of its own: schedule a step, run it, and hand out its tokens.
//!
//! On GPUs, scheduling is asynchronous: the next decode step is launched before this one's tokens are read, so the
//! GPUs never wait for the host. That step takes its tokens from the device. If a sequence turns out to have ended, its
//! extra token is thrown away. Over several nodes, `pipeline.rs` has the loop.

mod pipeline;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use shardwright_kernels::FUTURE_TOKEN;
use shardwright_worker::{Batch, Replica, RunningBatch};

use crate::inbox::{Message, wait};
use crate::loaded_loras::{Load, LoadedLoras};
use crate::metrics::Metrics;
use crate::prefill_budget::PrefillBudget;
use crate::request_state::RequestState;
use crate::sampler::{self, Outcome, RowRequest};
use crate::scheduler::{Chunk, Scheduler, SchedulerConfig, SchedulerOutput};
use crate::sequence::{PLACEHOLDER, SequenceGroup};

/// The next step waits for grammars for at most this part of the last step's time.
const GRAMMAR_WAIT_SHARE: f32 = 0.2;

pub struct EngineCore {
    scheduler: Scheduler<RequestState>,
    loras: LoadedLoras,
    prefill_budget: PrefillBudget,
    metrics: Arc<Metrics>,
    last_step: Duration,
}

/// `B` is a [`Batch`] once the step is scheduled, and a [`RunningBatch`] once the ranks have been given it.
struct Step<B> {
    batch: B,
    /// The adapters that must be in their slots before it is launched.
    loads: Vec<Load>,
    chunks: Vec<Chunk>,
    encoder_tokens: usize,
    /// One for each row of its logits.
    owners: Vec<RowOwner>,
}

type RunningStep<'a> = Step<RunningBatch<'a>>;

impl Step<Batch> {
    fn launch<'a>(self, replica: &'a Replica, loras: &mut LoadedLoras) -> Result<RunningStep<'a>> {
        let Self { batch, loads, chunks, encoder_tokens, owners } = self;
        loras.load(replica, loads)?;
        Ok(Step { batch: RunningBatch::launch(replica, batch)?, loads: Vec::new(), chunks, encoder_tokens, owners })
    }
}

#[derive(Clone, Copy)]
struct RowOwner {
    group_id: u64,
    sequence: usize,
    position: usize,
}

impl EngineCore {
    pub fn new(config: SchedulerConfig, loras: LoadedLoras, metrics: Arc<Metrics>) -> Self {
        let prefill_budget = PrefillBudget::new(config.max_batch_tokens);
        Self { scheduler: Scheduler::new(config), loras, prefill_budget, metrics, last_step: Duration::ZERO }
    }

    /// Returns when told to stop or when a rank fails.
    pub fn run(&mut self, replica: &Replica, inbox: &Receiver<Message>) -> Result<()> {
        let (is_async, mut launched, mut message) = (replica.is_async()?, None, None);
        let mut step_ended = Instant::now();
        while self.take_in(message.take(), inbox) {
            if let Some(step) = launched.take() {
                launched = self.finish(step, replica, is_async)?;
                step_ended = Instant::now();
            } else if let Some(left) = self.grammar_wait(step_ended) {
                message = inbox.recv_timeout(left).ok();
            } else if let Some(step) = self.schedule(&[]) {
                let step = step.launch(replica, &mut self.loras)?;
                self.commit(&step.chunks);
                launched = Some(step);
            } else {
                message = self.idle(replica, inbox)?;
            }
        }
        Ok(())
    }

    /// Takes in all that has happened since the last step. Returns false when told to stop.
    fn take_in(&mut self, first: Option<Message>, inbox: &Receiver<Message>) -> bool {
        for message in first.into_iter().chain(inbox.try_iter()) {
            match message {
                Message::Add(groups) => groups.into_iter().for_each(|group| self.scheduler.add(group)),
                Message::Pool(..) | Message::Wake => {}
                Message::Stop => return false,
            }
        }
        self.update_requests();
        true
    }

    fn idle(&self, replica: &Replica, inbox: &Receiver<Message>) -> Result<Option<Message>> {
        let is_blocked = self.scheduler.running.iter().any(|group| group.is_blocked);
        ensure!(is_blocked || self.scheduler.is_idle(), "the scheduler has requests, and no step for them");
        self.update_metrics();
        wait(replica, inbox)
    }

    /// Takes in the grammars' answers, and removes the requests that have ended.
    fn update_requests(&mut self) {
        for group in self.scheduler.running.iter_mut().chain(&mut self.scheduler.waiting) {
            group.request.poll_grammar();
            group.is_blocked = group.request.awaits_grammar();
        }
        if self.scheduler.remove(RequestState::is_finished) {
            self.update_metrics();
        }
    }

    /// How much longer to hold up the next step, so that sequences with a grammar need not sit it out.
    fn grammar_wait(&self, step_ended: Instant) -> Option<Duration> {
        let left = self.last_step.mul_f32(GRAMMAR_WAIT_SHARE).checked_sub(step_ended.elapsed())?;
        self.scheduler.running.iter().any(|group| group.request.awaits_quick_grammar()).then_some(left)
    }

    /// The next step, if there is one. `unread` owns the rows of a step whose tokens have not been read yet.
    fn schedule(&mut self, unread: &[RowOwner]) -> Option<Step<Batch>> {
        let SchedulerOutput { encoder_inputs, chunks, blocks_to_copy, states_to_copy } =
            self.scheduler.schedule(self.prefill_budget.tokens());
        if chunks.is_empty() && encoder_inputs.is_empty() {
            return None;
        }
        let unread_rows: HashMap<u64, u32> = unread.iter().map(|owner| owner.group_id).zip(0..).collect();
        let (mut batch, mut owners) = (Batch::default(), Vec::new());
        (batch.blocks_to_copy, batch.states_to_copy) = (blocks_to_copy, states_to_copy);
        encoder_inputs.iter().for_each(|input| batch.encode(&input.tokens, &input.blocks, input.lora_slot));
        for chunk in &chunks {
            let group = &self.scheduler.running[chunk.group];
            let sequence = &group.sequences[chunk.sequence];
            let tokens = &sequence.tokens[chunk.positions.clone()];
            let future = unread_rows.get(&group.id).filter(|_| tokens == [PLACEHOLDER]).map(|row| [FUTURE_TOKEN + row]);
            batch.push(
                future.as_ref().map_or(tokens, |future| future),
                chunk.positions.start,
                sequence.tables.iter().map(|table| (table.first, &table.blocks[..])),
                chunk.logits_positions().map(|position| group.request.first_sample(&sequence.tokens, position)),
            );
            batch.use_lora(group.lora_slot);
            if let Some(slot) = sequence.state.slot {
                batch.keep_state_in(slot);
            }
            if let Some(input) = &group.encoder_input {
                batch.attend_to(&input.blocks, input.tokens.len());
            }
            let owner = |position| RowOwner { group_id: group.id, sequence: chunk.sequence, position };
            owners.extend(chunk.logits_positions().map(owner));
        }
        let encoder_tokens = encoder_inputs.iter().map(|input| input.tokens.len()).sum();
        // A group that was preempted just after its admission may still have its input in this step.
        let Scheduler { lora_slots, running, waiting, .. } = &self.scheduler;
        let adapter = |id| running.iter().chain(waiting).find(|group| group.lora == Some(id))?.request.lora();
        Some(Step { batch, loads: self.loras.missing(lora_slots, adapter), chunks, encoder_tokens, owners })
    }

    /// This must wait until the step's tokens are known, since the prefix cache hashes them.
    fn commit(&mut self, chunks: &[Chunk]) {
        self.scheduler.commit(chunks, RequestState::is_finished);
        for chunk in chunks {
            let SequenceGroup { encoder_input, request, .. } = &mut self.scheduler.running[chunk.group];
            request.start(encoder_input.as_ref().map_or(chunk.positions.start, |input| input.cached_tokens()));
        }
        self.update_metrics();
    }

    /// Hands out a step's tokens, and returns the next step, if that could be launched meanwhile.
    fn finish<'a>(
        &mut self,
        step: RunningStep<'a>,
        replica: &'a Replica,
        is_async: bool,
    ) -> Result<Option<RunningStep<'a>>> {
        let (Step { mut batch, chunks, encoder_tokens, owners, .. }, begun) = (step, Instant::now());
        let rows = self.row_requests(&owners);
        let runs_ahead =
            is_async && rows.iter().all(RowRequest::needs_only_first_sample) && self.scheduler.can_schedule_ahead();
        let mut scheduled = runs_ahead.then(|| self.schedule(&owners)).flatten();
        let mut next = None;
        // A prefill has no graph. Its launches can fill the driver's queue, which would hold these tokens back.
        let is_decode = |next: &mut Step<Batch>| {
            next.batch.shape().is_decode() && next.encoder_tokens == 0 && next.loads.is_empty()
        };
        if let Some(decode) = scheduled.take_if(is_decode) {
            // A rank that fails to launch a step may leave the others waiting, so its error must be seen first.
            batch.await_launch()?;
            next.insert(decode.launch(replica, &mut self.loras)?).batch.await_launch()?;
        }

        let (logits, first_samples) = batch.finish()?;
        self.last_step = begun.elapsed();
        self.observe(&chunks, encoder_tokens, self.last_step);
        let outcomes = sampler::outcomes(logits, &first_samples, &rows)?;
        let next = next.or(scheduled.map(|next| next.launch(replica, &mut self.loras)).transpose()?);
        self.hand_out(owners, outcomes);
        Ok(next.inspect(|next| self.commit(&next.chunks)))
    }

    fn row_requests(&mut self, owners: &[RowOwner]) -> Vec<RowRequest> {
        let mut row = |&RowOwner { group_id, sequence, position }| {
            let group = self.scheduler.running_group(group_id)?;
            Some(group.request.row_request(&group.sequences[sequence].tokens, position))
        };
        owners.iter().map(|owner| row(owner).unwrap_or_default()).collect()
    }

    fn observe(&mut self, chunks: &[Chunk], encoder_tokens: usize, took: Duration) {
        let lengths = || chunks.iter().map(|chunk| chunk.positions.len()).chain([encoder_tokens]);
        self.prefill_budget.observe(lengths().sum(), lengths().filter(|length| *length > 1).sum(), took);
    }

    fn hand_out(&mut self, owners: Vec<RowOwner>, outcomes: Vec<Outcome>) {
        for (owner, outcome) in owners.into_iter().zip(outcomes) {
            self.deliver(owner, outcome);
        }
        for index in 0..self.scheduler.running.len() {
            let group = &mut self.scheduler.running[index];
            if group.awaits_fork() && !group.request.is_finished() {
                let continuations = group.request.choose_beams();
                self.scheduler.fork(index, &continuations);
            }
        }
    }

    fn deliver(&mut self, RowOwner { group_id, sequence, position }: RowOwner, outcome: Outcome) {
        let Some(SequenceGroup { sequences, request, .. }) = self.scheduler.running_group(group_id) else { return };
        match outcome {
            Outcome::PromptLogprob(token) => request.send_prompt_logprob(token),
            Outcome::Sampled(token) => {
                sequences[sequence].tokens[position + 1] = token.id;
                request.accept(token);
            }
            Outcome::Best(continuations) => request.add_continuations(sequence, continuations),
            Outcome::Failed(error) => request.fail(error),
        }
    }

    fn update_metrics(&self) {
        let Self { scheduler, metrics, .. } = self;
        metrics.running.set(scheduler.running.len() as i64);
        metrics.waiting.set(scheduler.waiting.len() as i64);
        metrics.cache_usage.set(scheduler.kv_cache_usage());
        metrics.preemptions.inc_by(scheduler.preemptions - metrics.preemptions.get());
    }
}
