//! The first pass of a draft head, which takes the hidden states of the model's last step.
//!
//! Those last only until the model's next step. So the head follows every step, whether or not it then drafts. Its keys
//! are in the model's blocks, and so in the prefix cache. The last of a cached prefix was made with the token that came
//! next at the time. That may cost a little acceptance, and never changes the output.

use shardwright_kernels::{FUTURE_TOKEN, SampleRequest};
use shardwright_worker::Batch;

/// A step's batch, in which each token has been replaced by the next.
pub struct HeadInput {
    batch: Batch,
    /// The group that has each row of logits.
    groups: Vec<u64>,
}

impl HeadInput {
    /// `last_tokens` has, for each chunk of `batch`, its end there and the token that follows it, if that is known.
    pub fn new(batch: &Batch, last_tokens: impl Iterator<Item = (usize, Option<u32>)>, groups: Vec<u64>) -> Self {
        let mut batch = batch.for_draft();
        batch.token_ids.rotate_left(1);
        last_tokens.for_each(|(end, token)| batch.token_ids[end - 1] = token.unwrap_or(0));
        Self { batch, groups }
    }

    pub fn set_sampled(&mut self, row: usize, token: u32) {
        self.batch.token_ids[self.batch.logits_indices[row] as usize] = token;
    }

    /// For a step whose tokens have not been read.
    pub fn with_future_tokens(mut self) -> Self {
        (0..self.groups.len()).for_each(|row| self.set_sampled(row, FUTURE_TOKEN + row as u32));
        self
    }

    /// The row of logits that a group had at `position`.
    pub fn row(&self, group: u64, position: usize) -> Option<usize> {
        // The groups are in the order of their admission.
        let first = self.groups.partition_point(|other| *other < group);
        let mut own = (first..self.groups.len()).take_while(|row| self.groups[*row] == group);
        own.find(|row| self.batch.positions[self.batch.logits_indices[*row] as usize] as usize == position)
    }

    /// For a step that gets no drafts.
    pub fn without_logits(mut self) -> Batch {
        (self.batch.logits_indices, self.batch.samples) = Default::default();
        self.batch
    }

    /// `samples` has the rows that matter. The others keep their logits too, so that the batch keeps its graph.
    pub fn sampled_as(mut self, samples: impl Iterator<Item = (usize, SampleRequest)>) -> Batch {
        self.batch.samples.fill(SampleRequest::new(0, 0.0, f32::NEG_INFINITY));
        samples.for_each(|(row, sample)| self.batch.samples[row] = sample);
        self.batch
    }
}
