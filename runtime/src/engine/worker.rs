//! The engine's thread: schedule, run, hand out the tokens.
//!
//! While the ranks run one step, the next is prepared, with gaps for the tokens still to be drawn.
//! It is thrown away if a request comes or goes meanwhile.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use shardwright_kernels::SampleResult;

use super::sampling::confine_to_nucleus;
use super::scheduler::{Scheduler, Sequence};
use super::{Client, Counters, Event, Finish, Message};
use crate::replica::{Replica, Step};

/// Holds the place of a token that is being drawn.
const UNDRAWN: u32 = u32::MAX;

pub(super) struct Worker {
    pub replica: Replica,
    pub scheduler: Scheduler<Client>,
    pub end_tokens: BTreeSet<u32>,
    pub counters: Arc<Counters>,
}

struct Batch {
    step: Step,
    /// How many tokens of each running sequence it holds.
    shares: Vec<usize>,
}

impl Worker {
    /// Returns when told to stop or when a rank fails. Either way its clients' channels close.
    pub fn run(mut self, inbox: mpsc::Receiver<Message>) -> Result<()> {
        let mut prepared = None;
        loop {
            if self.scheduler.remove(Client::is_over) {
                prepared = None;
                self.publish();
            }
            let awaited = self.scheduler.is_idle().then(|| inbox.recv().unwrap_or(Message::Stop));
            for message in awaited.into_iter().chain(inbox.try_iter()) {
                let Message::Generate(prompt, client) = message else { return Ok(()) };
                self.counters.prompt_tokens.fetch_add(prompt.len() as u64, Relaxed);
                self.scheduler.add(prompt, client);
                prepared = None;
            }
            let batch = prepared.unwrap_or_else(|| prepare(&mut self.scheduler));
            prepared = self.step(batch)?;
        }
    }

    /// Runs `batch`, and returns the one to follow it, if that could be prepared.
    fn step(&mut self, Batch { step, shares }: Batch) -> Result<Option<Batch>> {
        let requests = step.draws.clone();
        let running = self.replica.begin(step)?;

        self.scheduler.advance(&shares, UNDRAWN);
        self.publish();
        let mut next = self.scheduler.has_room_to_continue().then(|| prepare(&mut self.scheduler));

        // Only the youngest can be partway through its prompt, so those that draw come first, in both steps.
        let drawing = &mut self.scheduler.running[..requests.len()];
        let top_p: Vec<f32> = drawing.iter().map(|sequence| sequence.owner.settings.sampling.top_p).collect();
        let mut drawn = running.finish()?;
        confine_to_nucleus(&mut drawn, requests, &top_p, |requests| self.replica.draw(requests))?;

        self.counters.generated_tokens.fetch_add(drawn.len() as u64, Relaxed);
        let gaps = next.iter_mut().flat_map(|next| &mut next.step.tokens);
        gaps.zip(&drawn).for_each(|(gap, result)| *gap = result.token);
        drawing.iter_mut().zip(drawn).for_each(|(sequence, result)| deliver(sequence, result, &self.end_tokens));
        Ok(next)
    }

    fn publish(&self) {
        let Self { scheduler, counters, .. } = self;
        counters.running.store(scheduler.running.len() as u64, Relaxed);
        counters.waiting.store(scheduler.waiting.len() as u64, Relaxed);
        counters.used_blocks.store(scheduler.used_blocks() as u64, Relaxed);
        counters.preemptions.store(scheduler.preemptions, Relaxed);
    }
}

fn prepare(scheduler: &mut Scheduler<Client>) -> Batch {
    let (shares, mut step) = (scheduler.schedule(), Step::default());
    for (sequence, share) in scheduler.running.iter().zip(&shares) {
        let (start, end) = (sequence.cached, sequence.cached + share);
        let draw = (end == sequence.tokens.len()).then(|| sequence.owner.settings.sampling.request(end));
        step.push(&sequence.tokens[start..end], start, &sequence.blocks, draw);
    }
    Batch { step, shares }
}

fn deliver(sequence: &mut Sequence<Client>, result: SampleResult, end_tokens: &BTreeSet<u32>) {
    let Sequence { tokens, cached, owner: client, .. } = sequence;
    tokens[*cached] = result.token;
    client.settings.max_tokens -= 1;
    let finish = if !client.settings.ignore_eos && end_tokens.contains(&result.token) {
        Some(Finish::Stop)
    } else {
        (client.settings.max_tokens == 0).then_some(Finish::Length)
    };
    client.finished = finish.is_some() || !result.is_finite();
    let token = Event::Token { id: result.token, log_probability: result.log_probability(), finish };
    // A client that has gone is noticed before the next step.
    let _ = client.events.send(if result.is_finite() { token } else { Event::NotFinite });
}
