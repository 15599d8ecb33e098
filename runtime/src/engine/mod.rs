//! Turns many requests into one stream of batched steps.

mod blocks;
mod sampling;
mod scheduler;
mod worker;

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use shardwright_planner::Plan;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

pub use self::sampling::Sampling;
use self::scheduler::{Capacity, Scheduler};
use self::worker::Worker;
use crate::replica::Replica;

pub struct Engine {
    inbox: mpsc::Sender<Message>,
    seats: Arc<Semaphore>,
    seat_count: u32,
    pub counters: Arc<Counters>,
}

/// Gets the cause if the engine fails.
pub type Failure = oneshot::Receiver<anyhow::Error>;

/// A place in the batch or the queue. It is taken before any work is done for a request.
pub struct Seat(#[expect(dead_code, reason = "held until the request is over")] OwnedSemaphorePermit);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// At least one, and within the context together with the prompt.
    pub max_tokens: usize,
    pub sampling: Sampling,
    pub ignore_eos: bool,
}

pub enum Event {
    Token {
        id: u32,
        log_probability: f32,
        finish: Option<Finish>,
    },
    /// The logits overflowed for this sequence, which ends it.
    NotFinite,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    Stop,
    Length,
}

#[derive(Default)]
pub struct Counters {
    pub running: AtomicU64,
    pub waiting: AtomicU64,
    pub used_blocks: AtomicU64,
    pub preemptions: AtomicU64,
    pub prompt_tokens: AtomicU64,
    pub generated_tokens: AtomicU64,
}

enum Message {
    Generate(Vec<u32>, Client),
    Stop,
}

struct Client {
    settings: Settings,
    finished: bool,
    /// Dropped before `events`, so a client that has its last token finds the seat free soon after.
    _seat: Seat,
    /// Never holds more than `max_tokens`, and a slow reader cannot block the engine on it.
    events: UnboundedSender<Event>,
}

impl Client {
    fn is_over(&self) -> bool {
        self.finished || self.events.is_closed()
    }
}

impl Engine {
    pub fn start(replica: Replica, plan: &Plan, end_tokens: BTreeSet<u32>, queue: u32) -> Result<(Self, Failure)> {
        let capacity = Capacity {
            step_tokens: plan.max_batch_tokens() as usize,
            sequences: plan.max_batch_sequences() as usize,
            blocks: plan.kv_blocks() as u32,
        };
        let counters = Arc::<Counters>::default();
        let worker = Worker { replica, scheduler: Scheduler::new(capacity), end_tokens, counters: counters.clone() };
        let ((inbox, messages), (report, failure)) = (mpsc::channel(), oneshot::channel());
        std::thread::Builder::new().name("engine".into()).spawn(move || {
            if let Err(error) = worker.run(messages) {
                let _ = report.send(error);
            }
        })?;
        let seat_count = queue.saturating_add(capacity.sequences as u32);
        Ok((Self { inbox, seats: Arc::new(Semaphore::new(seat_count as usize)), seat_count, counters }, failure))
    }

    /// None when the batch and the queue are full.
    pub fn seat(&self) -> Option<Seat> {
        self.seats.clone().try_acquire_owned().ok().map(Seat)
    }

    /// Dropping the receiver cancels the request. It closes early if the engine stops.
    pub fn generate(&self, seat: Seat, prompt: Vec<u32>, settings: Settings) -> UnboundedReceiver<Event> {
        let (events, receiver) = unbounded_channel();
        let _ = self.inbox.send(Message::Generate(prompt, Client { settings, finished: false, _seat: seat, events }));
        receiver
    }

    /// Resolves when no request is left.
    pub async fn drained(&self) {
        let _ = self.seats.acquire_many(self.seat_count).await;
    }

    pub fn stop(&self) {
        let _ = self.inbox.send(Message::Stop);
    }
}
