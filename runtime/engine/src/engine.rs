//! The handle through which requests reach the engine's thread.

use std::sync::{Arc, mpsc};

use anyhow::Result;
use shardwright_planner::Plan;
use shardwright_worker::Replica;
use shardwright_worker::startup::StepTimes;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::bad_words::BadWords;
use crate::engine_core::EngineCore;
use crate::inbox::Message;
use crate::loaded_loras::LoadedLoras;
use crate::metrics::Metrics;
use crate::output::Event;
use crate::pooling::{PoolingRequest, PoolingResult};
use crate::pooling_core;
use crate::request::{Request, SamplingParams};
use crate::request_state::RequestState;
use crate::scheduler::SchedulerConfig;
use crate::sequence::{Prompt, SequenceGroup};
use crate::speculation::Speculator;
use crate::structured_output::Wake;

pub struct Engine {
    inbox: mpsc::Sender<Message>,
    permits: Arc<Semaphore>,
    metrics: Arc<Metrics>,
    vocab: usize,
    /// The sequences that the batch and the queue hold together.
    pub max_permits: u32,
    pub config: SchedulerConfig,
}

/// Gets the cause if the engine fails.
pub type Failure = oneshot::Receiver<anyhow::Error>;

/// Places in the batch or the queue, one for each sequence. They are held until the reply has been
/// read, which bounds the memory that slow readers can tie up.
pub type Permits = OwnedSemaphorePermit;

impl Engine {
    /// Speculation goes by `step_times`. Without them, it drafts all that it can in every step.
    pub fn start(
        replica: Replica,
        plan: &Plan,
        step_times: Option<StepTimes>,
        max_queued: u32,
        metrics: Arc<Metrics>,
    ) -> Result<(Self, Failure)> {
        let config = SchedulerConfig::of(plan);
        let (pooling, own_config, own_metrics) = (plan.ranks()[0].pooling(), config.clone(), metrics.clone());
        let (loras, speculator) = (LoadedLoras::new(plan, metrics.clone()), Speculator::new(plan, step_times));
        let run = move |messages| match pooling {
            Some(pooling) => pooling_core::run(&replica, &messages, &own_config, pooling, loras, &own_metrics),
            None if replica.stages() > 1 => {
                EngineCore::new(own_config, loras, None, own_metrics).run_pipeline(&replica, &messages)
            }
            None => EngineCore::new(own_config, loras, speculator, own_metrics).run(&replica, &messages),
        };
        let ((inbox, messages), (report, failure)) = (mpsc::channel(), oneshot::channel());
        // The output streams close as the thread ends.
        std::thread::Builder::new().name("engine".into()).spawn(move || {
            if let Err(error) = run(messages) {
                let _ = report.send(error);
            }
        })?;
        let max_permits = max_queued.saturating_add(config.max_batch_sequences as u32);
        let permits = Arc::new(Semaphore::new(max_permits as usize));
        Ok((Self { inbox, permits, metrics, vocab: plan.model().vocab as usize, max_permits, config }, failure))
    }

    /// None when the batch and the queue are too full.
    pub fn try_acquire(&self, count: u32) -> Option<Permits> {
        self.permits.clone().try_acquire_many_owned(count).ok()
    }

    /// Returns `outputs_each` output streams for each request, in order. Only a beam search has more than one.
    ///
    /// Dropping a stream cancels its sequence, and it closes early if the engine stops. The engine never
    /// waits for its reader: unread tokens count against the request's memory.
    pub fn add_requests(
        &self,
        requests: impl Iterator<Item = Request>,
        outputs_each: usize,
    ) -> Vec<UnboundedReceiver<Event>> {
        let (mut receivers, inbox) = (Vec::new(), self.inbox.clone());
        let wake: Wake = Arc::new(move || drop(inbox.send(Message::Wake)));
        let mut indexed: Option<(Arc<SamplingParams>, Arc<BadWords>)> = None;
        let group = |request: Request| {
            let (senders, own): (Vec<_>, Vec<_>) = (0..outputs_each).map(|_| unbounded_channel()).unzip();
            receivers.extend(own);
            let (prompt, params, max_tokens) = (request.prompt.clone(), request.params.clone(), request.max_tokens);
            let (encoder_input, lora) = (request.encoder_input.clone(), params.lora.as_ref().map(|lora| lora.id()));
            let prompt = Prompt { tokens: prompt, encoder_input, salt: &params.cache_salt, lora };
            // Requests that share their parameters share one index.
            indexed.take_if(|(other, _)| !Arc::ptr_eq(other, &params));
            let (_, bad_words) =
                indexed.get_or_insert_with(|| (params.clone(), BadWords::new(&params.bad_words).into()));
            let state =
                RequestState::new(request, bad_words.clone(), self.vocab, senders, self.metrics.clone(), wake.clone());
            let SamplingParams { prompt_logprobs, priority, .. } = &*params;
            SequenceGroup::new(prompt, max_tokens, params.width(), *prompt_logprobs, *priority, state)
        };
        let _ = self.inbox.send(Message::Add(requests.map(group).collect()));
        receivers
    }

    /// For a model that embeds or reranks. Dropping the receiver cancels the inputs that have not started.
    pub fn pool(&self, request: PoolingRequest) -> oneshot::Receiver<PoolingResult> {
        let (reply, result) = oneshot::channel();
        let _ = self.inbox.send(Message::Pool(request, reply));
        result
    }

    pub fn stop(&self) {
        let _ = self.inbox.send(Message::Stop);
    }
}
