//! The queue of a model that embeds or reranks: it packs whole inputs into steps, with no padding.
//!
//! Requests of one priority take turns, an input at a time, so that a short one does not wait for a long one.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use shardwright_loader::LoraAdapter;
use tokio::sync::oneshot;

use crate::lora_slots::{LoraId, LoraSlots};
use crate::output::RequestError;

pub struct PoolingInput {
    /// At least one, and within the context.
    pub tokens: Vec<u32>,
    /// Where the tokens of type 1 start, if before the end.
    pub second_segment: usize,
}

pub struct PoolingRequest {
    pub inputs: Vec<PoolingInput>,
    /// Lower runs first.
    pub priority: i64,
    pub lora: Option<Arc<LoraAdapter>>,
}

/// For each input, its pooled hidden state before any normalising, or its one logit.
pub type PoolingResult = Result<Vec<Vec<f32>>, RequestError>;

struct Pending {
    inputs: std::vec::IntoIter<PoolingInput>,
    count: usize,
    lora: Option<Arc<LoraAdapter>>,
    outputs: Vec<Vec<f32>>,
    reply: oneshot::Sender<PoolingResult>,
}

/// An input of a step.
pub struct Scheduled {
    pub request: u64,
    pub input: PoolingInput,
    pub lora_slot: Option<u32>,
}

pub struct PoolingQueue {
    pub lora_slots: LoraSlots,
    requests: HashMap<u64, Pending>,
    /// The requests that have inputs left, by priority and then by turn.
    line: BTreeMap<(i64, u64), u64>,
    turns: u64,
}

impl PoolingQueue {
    pub fn new(max_loras: usize) -> Self {
        Self { lora_slots: LoraSlots::new(max_loras), requests: HashMap::new(), line: BTreeMap::new(), turns: 0 }
    }

    pub fn add(&mut self, request: PoolingRequest, reply: oneshot::Sender<PoolingResult>) {
        let PoolingRequest { inputs, priority, lora } = request;
        if inputs.is_empty() {
            return drop(reply.send(Ok(Vec::new())));
        }
        let id = self.turns;
        self.requests
            .insert(id, Pending { count: inputs.len(), lora, inputs: inputs.into_iter(), outputs: Vec::new(), reply });
        self.enqueue(priority, id);
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn adapter(&self, id: LoraId) -> Option<Arc<LoraAdapter>> {
        self.requests.values().flat_map(|request| &request.lora).find(|lora| lora.id() == id).cloned()
    }

    /// Takes the inputs of the next step. Cancelled requests are dropped.
    pub fn schedule(&mut self, mut tokens: usize, sequences: usize) -> Vec<Scheduled> {
        self.requests.retain(|_, request| !request.reply.is_closed());
        let mut step = Vec::new();
        while step.len() < sequences
            && let Some(first) = self.line.first_entry()
        {
            let ((priority, _), id) = (*first.key(), *first.get());
            let Some(request) = self.requests.get_mut(&id).filter(|request| request.inputs.len() > 0) else {
                first.remove();
                continue;
            };
            // An input that does not fit, or whose adapter does not, keeps its turn and starts the next step.
            let lora = request.lora.as_ref().map(|lora| lora.id());
            if request.inputs.as_slice()[0].tokens.len() > tokens
                || lora.is_some_and(|lora| self.lora_slots.find(lora).is_none())
            {
                break;
            }
            first.remove();
            if let Some(input) = request.inputs.next() {
                tokens -= input.tokens.len();
                let lora_slot = lora.and_then(|lora| self.lora_slots.acquire(lora));
                step.push(Scheduled { request: id, input, lora_slot });
                self.enqueue(priority, id);
            }
        }
        // Every rank runs its commands in order, so the next step may have the slots at once.
        step.iter().filter_map(|each| each.lora_slot).for_each(|slot| self.lora_slots.release(slot));
        step
    }

    /// Takes the output of a request's oldest input that has none, and replies after the last.
    pub fn deliver(&mut self, id: u64, output: &[f32]) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        request.outputs.push(output.to_vec());
        let is_finite = output.iter().all(|value| value.is_finite());
        if (request.outputs.len() == request.count || !is_finite)
            && let Some(Pending { outputs, reply, .. }) = self.requests.remove(&id)
        {
            let overflow = RequestError::Internal("the model's output is NaN or infinite for this input");
            let _ = reply.send(if is_finite { Ok(outputs) } else { Err(overflow) });
        }
    }

    fn enqueue(&mut self, priority: i64, id: u64) {
        self.line.insert((priority, self.turns), id);
        self.turns += 1;
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn add(queue: &mut PoolingQueue, lengths: &[usize], priority: i64) -> oneshot::Receiver<PoolingResult> {
        let input = |length: &usize| PoolingInput { tokens: vec![0; *length], second_segment: *length };
        let (reply, result) = oneshot::channel();
        queue.add(PoolingRequest { inputs: lengths.iter().map(input).collect(), priority, lora: None }, reply);
        result
    }

    #[test]
    fn requests_take_turns_after_the_more_urgent_and_a_cancelled_one_gets_none() {
        let mut queue = PoolingQueue::new(0);
        let _kept = [add(&mut queue, &[1, 2, 3], 0), add(&mut queue, &[4], 0), add(&mut queue, &[5, 6], -1)];
        drop(add(&mut queue, &[7], -2));
        let lengths = Vec::from_iter(queue.schedule(100, 100).iter().map(|each| each.input.tokens.len()));
        assert_eq!(lengths, [5, 6, 1, 4, 2, 3]);
    }

    #[test]
    fn an_output_that_is_not_finite_fails_its_request() {
        let mut queue = PoolingQueue::new(0);
        let mut result = add(&mut queue, &[1, 1], 0);
        queue.schedule(1, 1).into_iter().for_each(|each| queue.deliver(each.request, &[f32::NAN]));
        assert!(result.try_recv().unwrap().is_err() && queue.schedule(1, 1).is_empty());
    }

    proptest! {
        #![proptest_config(shardwright_tests::fuzz::seeded())]

        #[test]
        fn steps_keep_to_their_limits_and_every_input_gets_its_own_output(
            requests in vec((vec(1..=20usize, 0..9), -1..2i64), 0..6), tokens in 20..50usize, sequences in 1..6usize,
        ) {
            let mut queue = PoolingQueue::new(0);
            let results = Vec::from_iter(requests.iter().map(|(lengths, priority)| add(&mut queue, lengths, *priority)));
            while queue.len() > 0 {
                let step = queue.schedule(tokens, sequences);
                prop_assert!((1..=sequences).contains(&step.len()));
                prop_assert!(step.iter().map(|each| each.input.tokens.len()).sum::<usize>() <= tokens);
                step.into_iter().for_each(|each| queue.deliver(each.request, &[each.input.tokens.len() as f32]));
            }
            for ((lengths, _), mut result) in requests.into_iter().zip(results) {
                let outputs = result.try_recv().unwrap().unwrap();
                prop_assert_eq!(Vec::from_iter(outputs.iter().map(|output| output[0] as usize)), lengths);
            }
        }
    }
}
