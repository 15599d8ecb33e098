//! The engine's thread: schedule, run, hand out the tokens.
//!
//! On GPUs, a decode step is queued before the last one's tokens are read, so that they never wait for the host.
//! It takes those tokens from where they lie on the device. A sequence that turns out to have ended runs once in vain.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Instant;

use anyhow::{Context, Result};
use shardwright_kernels::FUTURE_TOKEN;

use super::Message;
use super::client::Client;
use super::draw::{self, Outcome, Row};
use super::pace::Pace;
use super::scheduler::{Job, Schedule, Scheduler, Share, UNDRAWN};
use crate::metrics::Metrics;
use crate::replica::{Replica, RunningStep, Shape, Step, WATCH_INTERVAL};

pub(super) struct Worker {
    pub scheduler: Scheduler<Client>,
    pub pace: Pace,
    pub metrics: Arc<Metrics>,
}

/// A [`Step`] once it is scheduled, and a [`RunningStep`] once the ranks have been given it.
struct Batch<S> {
    step: S,
    shares: Vec<Share>,
    /// One for each row of its logits.
    owners: Vec<RowOwner>,
}

type Running<'a> = Batch<RunningStep<'a>>;

impl Batch<Step> {
    fn begin(self, replica: &Replica) -> Result<Running<'_>> {
        Ok(Batch { step: replica.begin(self.step)?, shares: self.shares, owners: self.owners })
    }
}

#[derive(Clone, Copy)]
struct RowOwner {
    job: u64,
    sequence: usize,
    position: usize,
}

impl Worker {
    /// Returns when told to stop or when a rank fails.
    pub fn run(&mut self, replica: &Replica, inbox: &Receiver<Message>) -> Result<()> {
        let (queues_steps, mut queued) = (replica.queues_steps()?, None);
        loop {
            if self.scheduler.remove(Client::is_over) {
                self.publish();
            }
            let awaited = (self.scheduler.is_idle() && queued.is_none()).then(|| wait(replica, inbox)).transpose()?;
            for message in awaited.into_iter().chain(inbox.try_iter()) {
                let Message::Run(jobs) = message else { return Ok(()) };
                self.scheduler.waiting.extend(jobs);
            }
            let batch = match queued {
                Some(batch) => batch,
                None => {
                    let batch =
                        self.schedule(&[]).context("the scheduler has jobs, and no step for them")?.begin(replica)?;
                    self.advance(&batch.shares);
                    batch
                }
            };
            queued = self.finish(batch, replica, queues_steps)?;
        }
    }

    /// The next step, if there is one. `drawing` owns the rows of a step whose tokens are unread.
    fn schedule(&mut self, drawing: &[RowOwner]) -> Option<Batch<Step>> {
        let Schedule { shares, copies } = self.scheduler.schedule(self.pace.tokens());
        if shares.is_empty() {
            return None;
        }
        let last_rows: HashMap<u64, u32> = drawing.iter().map(|owner| owner.job).zip(0..).collect();
        let (mut step, mut owners) = (Step { copies, ..Step::default() }, Vec::new());
        for share in &shares {
            let job = &self.scheduler.running[share.job];
            let sequence = &job.sequences[share.sequence];
            let draws = share.rows().map(|position| job.owner.request(&sequence.tokens, position));
            let (drawn, tokens) =
                (last_rows.get(&job.id).map(|row| [FUTURE_TOKEN + row]), &sequence.tokens[share.positions.clone()]);
            let tokens = drawn.as_ref().filter(|_| tokens == [UNDRAWN]).map_or(tokens, |drawn| drawn);
            step.push(tokens, share.positions.start, &sequence.table, draws);
            owners.extend(share.rows().map(|position| RowOwner { job: job.id, sequence: share.sequence, position }));
        }
        Some(Batch { step, shares, owners })
    }

    /// This must wait until the step's tokens are known, since full blocks are named by their tokens.
    fn advance(&mut self, shares: &[Share]) {
        self.scheduler.advance(shares);
        shares.iter().for_each(|share| self.scheduler.running[share.job].owner.start(share.positions.start));
        self.publish();
    }

    /// Hands out a step's tokens, and returns the next step, if that could begin meanwhile.
    fn finish<'a>(&mut self, batch: Running<'a>, replica: &'a Replica, queues: bool) -> Result<Option<Running<'a>>> {
        let (Batch { mut step, shares, owners }, begun) = (batch, Instant::now());
        let mut row = |&RowOwner { job, sequence, position }| {
            self.scheduler.running_job(job).map(|job| job.owner.row(&job.sequences[sequence].tokens, position))
        };
        let rows: Vec<Row> = owners.iter().map(|owner| row(owner).unwrap_or_default()).collect();
        let looks_ahead = queues && rows.iter().all(Row::is_answered_by_the_pass) && self.scheduler.can_look_ahead();
        let mut scheduled = looks_ahead.then(|| self.schedule(&owners)).flatten();
        let mut next = None;
        // A prompt has no graph. Its launches can fill the driver's queue, which would hold these tokens back.
        if let Some(decode) = scheduled.take_if(|next| Shape::of(&next.step).is_decode()) {
            // A rank that fails to launch a step may leave the others waiting, so its error must be seen first.
            step.await_launch()?;
            next.insert(decode.begin(replica)?).step.await_launch()?;
        }

        let (logits, first) = step.finish()?;
        let lengths = || shares.iter().map(|share| share.positions.len());
        self.pace.observe(lengths().sum(), lengths().filter(|length| *length > 1).sum(), begun.elapsed());
        let outcomes = draw::outcomes(logits, &first, &rows)?;
        let next = next.or(scheduled.map(|next| next.begin(replica)).transpose()?);
        for (owner, outcome) in owners.into_iter().zip(outcomes) {
            self.deliver(owner, outcome);
        }
        for index in 0..self.scheduler.running.len() {
            let job = &mut self.scheduler.running[index];
            if job.awaits_fork() && !job.owner.is_over() {
                let continuations = job.owner.choose_beams();
                self.scheduler.fork(index, &continuations);
            }
        }
        Ok(next.inspect(|next| self.advance(&next.shares)))
    }

    fn deliver(&mut self, RowOwner { job, sequence, position }: RowOwner, outcome: Outcome) {
        let Some(Job { sequences, owner, .. }) = self.scheduler.running_job(job) else { return };
        match outcome {
            Outcome::Scored(token) => owner.score(token),
            Outcome::Drawn(token) => {
                sequences[sequence].tokens[position + 1] = token.id;
                owner.accept(token);
            }
            Outcome::Best(continuations) => owner.offer(sequence, continuations),
            Outcome::Failed(cause) => owner.fail(cause),
        }
    }

    fn publish(&self) {
        let Self { scheduler, metrics, .. } = self;
        metrics.running.set(scheduler.running.len() as i64);
        metrics.waiting.set(scheduler.waiting.len() as i64);
        metrics.cache_usage.set(scheduler.cache_usage());
        metrics.preemptions.inc_by(scheduler.preemptions - metrics.preemptions.get());
    }
}

fn wait(replica: &Replica, inbox: &Receiver<Message>) -> Result<Message> {
    loop {
        match inbox.recv_timeout(WATCH_INTERVAL) {
            Err(RecvTimeoutError::Timeout) => replica.health()?,
            received => return Ok(received.unwrap_or(Message::Stop)),
        }
    }
}
