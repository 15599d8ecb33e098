//! One step: from what the scheduler has chosen to a batch for the ranks.

use std::collections::HashMap;

use anyhow::Result;
use shardwright_kernels::FUTURE_TOKEN;
use shardwright_worker::{Batch, Replica, RunningBatch};

use crate::loaded_loras::{Load, LoadedLoras};
use crate::request_state::RequestState;
use crate::scheduler::{Chunk, Scheduler, SchedulerOutput};
use crate::sequence::PLACEHOLDER;
use crate::speculation::HeadInput;

/// `B` is a [`Batch`] once the step is scheduled, and a [`RunningBatch`] once the ranks have been given it.
pub struct Step<B> {
    pub batch: B,
    /// The adapters that must be in their slots before it is launched.
    pub loads: Vec<Load>,
    pub chunks: Vec<Chunk>,
    pub encoder_tokens: usize,
    /// One for each row of its logits.
    pub owners: Vec<RowOwner>,
    /// The step before, if a draft head has yet to take it in.
    pub earlier_head_input: Option<HeadInput>,
    /// This step, if there is a draft head.
    pub head_input: Option<HeadInput>,
}

pub type RunningStep<'a> = Step<RunningBatch<'a>>;

#[derive(Clone, Copy)]
pub struct RowOwner {
    pub group_id: u64,
    pub sequence: usize,
    pub position: usize,
    /// The token at that position is a draft.
    pub is_draft: bool,
}

impl Step<Batch> {
    /// `unread` owns the rows of a step whose tokens have not been read yet.
    pub fn new(
        scheduler: &Scheduler<RequestState>,
        SchedulerOutput { encoder_inputs, chunks, blocks_to_copy, states_to_copy }: SchedulerOutput,
        unread: &[RowOwner],
        loras: &mut LoadedLoras,
    ) -> Self {
        let unread_rows: HashMap<u64, u32> = unread.iter().map(|owner| owner.group_id).zip(0..).collect();
        let (mut batch, mut owners) = (Batch::default(), Vec::new());
        (batch.blocks_to_copy, batch.states_to_copy) = (blocks_to_copy, states_to_copy);
        encoder_inputs.iter().for_each(|input| batch.encode(&input.tokens, &input.blocks, input.lora_slot));
        for chunk in &chunks {
            let group = &scheduler.running[chunk.group];
            let sequence = &group.sequences[chunk.sequence];
            let mut tokens = sequence.tokens[chunk.positions.clone()].to_vec();
            if let (Some(row), [token @ PLACEHOLDER]) = (unread_rows.get(&group.id), &mut tokens[..]) {
                *token = FUTURE_TOKEN + row;
            }
            tokens.extend(&sequence.drafts);
            let with_logits = chunk.logits_positions().start..chunk.positions.end + sequence.drafts.len();
            batch.push(
                &tokens,
                chunk.positions.start,
                sequence.tables.iter().map(|table| (table.first, &table.blocks[..])),
                with_logits.clone().map(|position| group.request.processors.first_sample(&sequence.tokens, position)),
            );
            batch.use_lora(group.lora_slot);
            if let Some(slot) = sequence.state.slot {
                batch.keep_state_in(slot);
            }
            if let Some(input) = &group.encoder_input {
                batch.attend_to(&input.blocks, input.tokens.len());
            }
            if !sequence.drafts.is_empty() {
                batch.decode_each_token(sequence.state.draft_slots.iter().copied());
            }
            owners.extend(with_logits.map(|position| RowOwner {
                group_id: group.id,
                sequence: chunk.sequence,
                position,
                is_draft: position >= chunk.positions.end,
            }));
        }
        let encoder_tokens = encoder_inputs.iter().map(|input| input.tokens.len()).sum();
        // A group that was preempted just after its admission may still have its input in this step.
        let Scheduler { lora_slots, running, waiting, .. } = scheduler;
        let adapter = |id| running.iter().chain(waiting).find(|group| group.lora == Some(id))?.request.lora();
        let loads = loras.missing(lora_slots, adapter);
        Self { batch, loads, chunks, encoder_tokens, owners, earlier_head_input: None, head_input: None }
    }

    /// For a model with a draft head.
    pub fn with_head_input(self, scheduler: &Scheduler<RequestState>, earlier_head_input: Option<HeadInput>) -> Self {
        let last_token = |end: &mut usize, chunk: &Chunk| {
            let sequence = &scheduler.running[chunk.group].sequences[chunk.sequence];
            *end += chunk.positions.len() + sequence.drafts.len();
            Some((*end, sequence.known_tokens().get(chunk.positions.end).copied()))
        };
        let groups = self.owners.iter().map(|owner| owner.group_id).collect();
        let head_input = Some(HeadInput::new(&self.batch, self.chunks.iter().scan(0, last_token), groups));
        Self { earlier_head_input, head_input, ..self }
    }

    pub fn launch<'a>(self, replica: &'a Replica, loras: &mut LoadedLoras) -> Result<RunningStep<'a>> {
        let Self { batch, loads, chunks, encoder_tokens, owners, earlier_head_input, head_input } = self;
        earlier_head_input.map(|input| replica.draft(input.without_logits())).transpose()?;
        loras.load(replica, loads)?;
        let batch = RunningBatch::launch(replica, batch)?;
        Ok(Step { batch, loads: Vec::new(), chunks, encoder_tokens, owners, earlier_head_input: None, head_input })
    }
}

/// Whether the step has the shape of a decode: each chunk is one token that gets logits, and nothing is encoded.
pub fn only_decodes(chunks: &[Chunk], encoder_tokens: usize) -> bool {
    encoder_tokens == 0
        && chunks.iter().all(|chunk| chunk.positions.len() == 1 && chunk.positions.start > 0 && chunk.logits == 1)
}
