//! The engine's loop for a model that embeds or reranks.

use std::collections::{HashSet, VecDeque};
use std::sync::mpsc::Receiver;

use anyhow::Result;
use shardwright_planner::layout::Pooling;
use shardwright_worker::{Batch, PoolingBatch, Replica};

use crate::inbox::{Message, wait};
use crate::loaded_loras::LoadedLoras;
use crate::metrics::Metrics;
use crate::pooling::{PoolingQueue, Scheduled};
use crate::scheduler::SchedulerConfig;

/// It keeps a step in flight for each pipeline stage. Returns when told to stop or when a rank fails.
pub fn run(
    replica: &Replica,
    inbox: &Receiver<Message>,
    config: &SchedulerConfig,
    pooling: Pooling,
    mut loras: LoadedLoras,
    metrics: &Metrics,
) -> Result<()> {
    let (mut queue, mut message) = (PoolingQueue::new(config.max_loras), None);
    // Each with the request of each of its inputs.
    let mut in_flight: VecDeque<(PoolingBatch, Vec<u64>)> = VecDeque::new();
    loop {
        for message in message.take().into_iter().chain(inbox.try_iter()) {
            match message {
                Message::Pool(request, reply) => queue.add(request, reply),
                Message::Add(_) | Message::Wake => {}
                Message::Stop => return Ok(()),
            }
        }
        let has_room = in_flight.len() < config.stages;
        let step =
            if has_room { queue.schedule(config.max_batch_tokens, config.max_batch_sequences) } else { Vec::new() };
        let ids = Vec::from_iter(step.iter().map(|each| each.request));
        let running = HashSet::<&u64>::from_iter(in_flight.iter().flat_map(|(_, ids)| ids).chain(&ids)).len();
        metrics.running.set(running as i64);
        metrics.waiting.set(queue.len().saturating_sub(running) as i64);
        if !step.is_empty() {
            let mut batch = Batch::default();
            for Scheduled { input, lora_slot, .. } in &step {
                batch.push_pooled(&input.tokens, input.second_segment, pooling);
                batch.use_lora(*lora_slot);
            }
            loras.load(replica, loras.missing(&queue.lora_slots, |id| queue.adapter(id)))?;
            metrics.prompt_tokens.inc_by(batch.token_ids.len() as u64);
            in_flight.push_back((PoolingBatch::launch(replica, batch)?, ids));
        } else if let Some((batch, ids)) = in_flight.pop_front() {
            let outputs = batch.finish()?;
            ids.iter()
                .zip(outputs.chunks(outputs.len() / ids.len()))
                .for_each(|(id, output)| queue.deliver(*id, output));
        } else {
            message = wait(replica, inbox)?;
        }
    }
}
