//! The engine's loop for a model that embeds or reranks.

use std::collections::HashSet;
use std::sync::mpsc::Receiver;

use anyhow::Result;
use shardwright_planner::layout::Pooling;
use shardwright_worker::{Batch, Replica};

use crate::inbox::{Message, wait};
use crate::metrics::Metrics;
use crate::pooling::PoolingQueue;
use crate::scheduler::SchedulerConfig;

/// Returns when told to stop or when a rank fails.
pub fn run(
    replica: &Replica,
    inbox: &Receiver<Message>,
    config: &SchedulerConfig,
    pooling: Pooling,
    metrics: &Metrics,
) -> Result<()> {
    let (mut queue, mut message) = (PoolingQueue::default(), None);
    loop {
        for message in message.take().into_iter().chain(inbox.try_iter()) {
            match message {
                Message::Pool(request, reply) => queue.add(request, reply),
                Message::Add(_) | Message::Wake => {}
                Message::Stop => return Ok(()),
            }
        }
        let step = queue.schedule(config.max_batch_tokens, config.max_batch_sequences);
        let running = HashSet::<u64>::from_iter(step.iter().map(|(id, _)| *id)).len();
        metrics.running.set(running as i64);
        metrics.waiting.set((queue.len() - running) as i64);
        if step.is_empty() {
            message = wait(replica, inbox)?;
            continue;
        }
        let mut batch = Batch::default();
        step.iter().for_each(|(_, input)| batch.push_pooled(&input.tokens, input.second_segment, pooling));
        metrics.prompt_tokens.inc_by(batch.token_ids.len() as u64);
        let outputs = replica.pool(batch)?;
        for ((id, _), output) in step.iter().zip(outputs.chunks(outputs.len() / step.len())) {
            queue.deliver(*id, output);
        }
    }
}
