//! The engine's loop, on a thread of its own: schedule a step, run it, and hand out its tokens.
//!
//! On GPUs, scheduling is asynchronous: the next decode step is launched before this one's tokens are read, so the
//! GPUs never wait for the host. That step takes its tokens from the device. If a sequence turns out to have ended, its
//! extra token is thrown away. A step with drafts needs the tokens before it, so it is never launched early.
//!
//! Over several nodes, `pipeline.rs` has the loop.

mod outputs;
mod pipeline;
mod step;

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use shardwright_worker::{Batch, Replica};

use self::step::{RowOwner, RunningStep, Step, only_decodes};
use crate::inbox::{Message, wait};
use crate::loaded_loras::LoadedLoras;
use crate::metrics::Metrics;
use crate::prefill_budget::PrefillBudget;
use crate::request_state::RequestState;
use crate::sampler::{self, Outcome, RowRequest};
use crate::scheduler::{Chunk, Scheduler, SchedulerConfig, SchedulerOutput};
use crate::sequence::SequenceGroup;
use crate::speculation::{HeadInput, Speculator};

/// The next step waits for grammars for at most this part of the last step's time.
const GRAMMAR_WAIT_SHARE: f32 = 0.2;
/// If every step is to speculate whatever it costs, it waits so long for a grammar to look ahead.
const LONGEST_GRAMMAR_WAIT: Duration = Duration::from_secs(5);

pub struct EngineCore {
    scheduler: Scheduler<RequestState>,
    loras: LoadedLoras,
    speculator: Option<Speculator>,
    prefill_budget: PrefillBudget,
    metrics: Arc<Metrics>,
    last_step: Duration,
}

impl EngineCore {
    pub fn new(
        config: SchedulerConfig,
        loras: LoadedLoras,
        speculator: Option<Speculator>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let prefill_budget = PrefillBudget::new(config.max_batch_tokens);
        Self {
            scheduler: Scheduler::new(config),
            loras,
            speculator,
            prefill_budget,
            metrics,
            last_step: Duration::ZERO,
        }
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
            } else if let Some(step) = self.schedule_with_drafts(replica)? {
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

    fn next_chunks(&mut self) -> Option<SchedulerOutput> {
        let output = self.scheduler.schedule(self.prefill_budget.tokens());
        (!output.chunks.is_empty() || !output.encoder_inputs.is_empty()).then_some(output)
    }

    /// The next step, if there is one. `unread` owns the rows of a step whose tokens have not been read yet.
    fn schedule(&mut self, unread: &[RowOwner]) -> Option<Step<Batch>> {
        self.next_chunks().map(|output| self.step(output, unread))
    }

    /// The same when all tokens are known. A step with a prompt in it has no time to spare for drafts.
    fn schedule_with_drafts(&mut self, replica: &Replica) -> Result<Option<Step<Batch>>> {
        let Some(output) = self.next_chunks() else { return Ok(None) };
        let only_decodes = only_decodes(&output.chunks, output.encoder_inputs.len());
        if let Some(speculator) = self.speculator.as_mut().filter(|_| only_decodes) {
            let groups = Vec::from_iter(output.chunks.iter().map(|chunk| chunk.group));
            speculator.propose(&mut self.scheduler, &groups, replica)?;
        }
        Ok(Some(self.step(output, &[])))
    }

    fn step(&mut self, output: SchedulerOutput, unread: &[RowOwner]) -> Step<Batch> {
        let step = Step::new(&self.scheduler, output, unread, &mut self.loras);
        match self.speculator.as_mut().and_then(Speculator::head_input) {
            Some(earlier) => step.with_head_input(&self.scheduler, earlier.take()),
            None => step,
        }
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
        let (Step { mut batch, chunks, encoder_tokens, owners, mut head_input, .. }, begun) = (step, Instant::now());
        // A grammar that follows drafts gets the time of the forward pass.
        let looks_ahead = self.scheduler.running.iter().any(|group| group.request.looks_ahead());
        let rows = (!looks_ahead).then(|| self.row_requests(&owners, begun));
        let runs_ahead = is_async && rows.as_ref().is_some_and(|rows| self.can_run_ahead(&owners, rows));
        let mut scheduled = runs_ahead.then(|| self.schedule(&owners)).flatten();
        if let Some(next) = &mut scheduled {
            next.earlier_head_input = head_input.take().map(HeadInput::with_future_tokens);
        }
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
        let rows = rows.unwrap_or_else(|| self.row_requests(&owners, Instant::now() + self.look_ahead_wait()));
        let outcomes = sampler::outcomes(logits, &first_samples, &rows)?;
        let next = next.or(scheduled.map(|next| next.launch(replica, &mut self.loras)).transpose()?);
        if let Some(speculator) = &mut self.speculator {
            if only_decodes(&chunks, encoder_tokens) {
                speculator.observe_step(rows.len(), begun.elapsed());
            }
            if let Some((waiting, mut input)) = speculator.head_input().zip(head_input) {
                for (row, outcome) in outcomes.iter().enumerate() {
                    if let Outcome::Sampled(token) = outcome {
                        input.set_sampled(row, token.id);
                    }
                }
                *waiting = Some(input);
            }
        }
        self.hand_out(owners, outcomes);
        Ok(next.inspect(|next| self.commit(&next.chunks)))
    }

    /// Whether the next step can be scheduled before this one's tokens are read, and loses no drafts by that.
    fn can_run_ahead(&mut self, owners: &[RowOwner], rows: &[RowRequest]) -> bool {
        let groups = || Vec::from_iter(owners.iter().filter_map(|owner| self.scheduler.place_of(owner.group_id)));
        rows.iter().all(RowRequest::needs_only_first_sample)
            && !owners.iter().any(|owner| owner.is_draft)
            && self.scheduler.can_schedule_ahead()
            && !self.speculator.as_mut().is_some_and(|speculator| speculator.would_draft(&self.scheduler, &groups()))
    }

    fn look_ahead_wait(&self) -> Duration {
        let is_adaptive = self.speculator.as_ref().is_some_and(Speculator::is_adaptive);
        if is_adaptive { self.last_step.mul_f32(GRAMMAR_WAIT_SHARE) } else { LONGEST_GRAMMAR_WAIT }
    }

    fn observe(&mut self, chunks: &[Chunk], encoder_tokens: usize, took: Duration) {
        let lengths = || chunks.iter().map(|chunk| chunk.positions.len()).chain([encoder_tokens]);
        self.prefill_budget.observe(lengths().sum(), lengths().filter(|length| *length > 1).sum(), took);
    }

    fn update_metrics(&self) {
        let Self { scheduler, metrics, .. } = self;
        metrics.running.set(scheduler.running.len() as i64);
        metrics.waiting.set(scheduler.waiting.len() as i64);
        metrics.cache_usage.set(scheduler.kv_cache_usage());
        metrics.preemptions.inc_by(scheduler.preemptions - metrics.preemptions.get());
    }
}
