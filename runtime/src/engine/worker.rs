//! The engine's thread: schedule, run, hand out the tokens.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use shardwright_kernels::SampleResult;

use super::sampling::confine_to_nucleus;
use super::scheduler::{Scheduler, Sequence};
use super::{Client, Counters, Event, Finish, Message};
use crate::replica::{Replica, Step};

pub(super) struct Worker {
    pub replica: Replica,
    pub scheduler: Scheduler<Client>,
    pub end_tokens: BTreeSet<u32>,
    pub counters: Arc<Counters>,
}

impl Worker {
    /// Returns when told to stop or when a rank fails. Either way its clients' channels close.
    pub fn run(mut self, inbox: mpsc::Receiver<Message>) -> Result<()> {
        loop {
            self.scheduler.remove(Client::is_over);
            self.publish();
            let awaited = self.scheduler.is_idle().then(|| inbox.recv().unwrap_or(Message::Stop));
            for message in awaited.into_iter().chain(inbox.try_iter()) {
                let Message::Generate(prompt, client) = message else { return Ok(()) };
                self.counters.prompt_tokens.fetch_add(prompt.len() as u64, Relaxed);
                self.scheduler.add(prompt, client);
            }
            self.step()?;
        }
    }

    fn step(&mut self) -> Result<()> {
        let shares = self.scheduler.schedule();
        self.publish();
        let (mut step, mut drawing) = (Step::default(), Vec::new());
        for (sequence, share) in self.scheduler.running.iter_mut().zip(shares) {
            let (start, end) = (sequence.cached, sequence.cached + share);
            let draw = (end == sequence.tokens.len()).then(|| sequence.owner.settings.sampling.request(end));
            step.push(&sequence.tokens[start..end], start, &sequence.blocks, draw);
            sequence.cached = end;
            drawing.extend(draw.map(|_| sequence));
        }

        let requests = step.draws.clone();
        let mut drawn = self.replica.forward(step)?;
        let top_p: Vec<f32> = drawing.iter().map(|sequence| sequence.owner.settings.sampling.top_p).collect();
        confine_to_nucleus(&mut drawn, requests, &top_p, |requests| self.replica.draw(requests))?;

        self.counters.generated_tokens.fetch_add(drawn.len() as u64, Relaxed);
        drawing.into_iter().zip(drawn).for_each(|(sequence, result)| extend(sequence, result, &self.end_tokens));
        Ok(())
    }

    fn publish(&self) {
        let Self { scheduler, counters, .. } = self;
        counters.running.store(scheduler.running.len() as u64, Relaxed);
        counters.waiting.store(scheduler.waiting.len() as u64, Relaxed);
        counters.used_blocks.store(scheduler.used_blocks() as u64, Relaxed);
        counters.preemptions.store(scheduler.preemptions, Relaxed);
    }
}

fn extend(sequence: &mut Sequence<Client>, result: SampleResult, end_tokens: &BTreeSet<u32>) {
    let Sequence { tokens, owner: client, .. } = sequence;
    tokens.push(result.token);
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
