//! What the scheduler keeps of a request: its tokens, and their place in the KV cache.

use std::collections::VecDeque;
use std::ops::Range;

use shardwright_kernels::BLOCK;

use crate::block_manager::{BlockManager, BlockTable};
use crate::block_pool::BlockHash;
use crate::encoder_input::EncoderInput;
use crate::lora_slots::{LoraId, LoraSlots};
use crate::state_manager::{RecurrentState, StateManager};

/// Stands for a token that is still being sampled.
pub const PLACEHOLDER: u32 = u32::MAX;

pub struct Sequence {
    /// The prompt, and then what has been generated.
    pub tokens: Vec<u32>,
    /// How many of them have been through the model.
    pub computed: usize,
    /// The draft tokens that the running step verifies, and that have yet to be accepted. They are not among `tokens`,
    /// so nothing of them is hashed or cached.
    pub drafts: VecDeque<u32>,
    /// One for each KV cache group, once it has started.
    pub tables: Vec<BlockTable>,
    pub state: RecurrentState,
    /// The hash of the salt, any adapter and any encoder input, and then the hash of each full block.
    chain: Vec<BlockHash>,
}

impl Sequence {
    fn new(tokens: Vec<u32>, root: BlockHash) -> Self {
        let (drafts, tables, state) = Default::default();
        let mut sequence = Self { tokens, computed: 0, drafts, tables, state, chain: vec![root] };
        sequence.hash_blocks(sequence.tokens.len() / BLOCK);
        sequence
    }

    pub fn block_hashes(&self) -> &[BlockHash] {
        &self.chain[1..]
    }

    pub fn uncomputed(&self) -> Range<usize> {
        self.computed..self.tokens.len()
    }

    /// Those that are not still being sampled.
    pub fn known_tokens(&self) -> &[u32] {
        self.tokens.strip_suffix(&[PLACEHOLDER]).unwrap_or(&self.tokens)
    }

    /// Whether it is past its prompt, or has only one token of that left.
    pub fn is_decoding(&self) -> bool {
        self.computed > 0 && self.uncomputed().len() <= 1
    }

    /// Notes that the tokens before `end` are computed.
    pub fn commit(&mut self, end: usize, blocks: &mut BlockManager) {
        self.hash_blocks(end / BLOCK);
        blocks.commit(&mut self.tables, self.computed..end, &self.chain[1..]);
        self.computed = end;
    }

    /// A continuation on the same blocks.
    pub fn fork(&self, token: u32, state: RecurrentState, blocks: &mut BlockManager) -> Self {
        let tokens = [&self.tokens[..], &[token]].concat();
        let (tables, chain) = (blocks.share(&self.tables), self.chain.clone());
        Self { tokens, computed: self.computed, drafts: VecDeque::new(), tables, state, chain }
    }

    /// Takes a snapshot of its recurrent state, if it wants one where it stands.
    pub fn snapshot(&mut self, is_beam: bool, states: &mut StateManager) {
        if self.state.wants_snapshot(self.computed, is_beam) {
            states.snapshot(&mut self.state, &self.chain[1..][..self.computed / BLOCK]);
        }
    }

    pub fn free(&mut self, blocks: &mut BlockManager) {
        blocks.free(&mut self.tables);
        self.computed = 0;
    }

    fn hash_blocks(&mut self, count: usize) {
        for index in self.block_hashes().len()..count {
            self.chain.push(self.chain[index].then(&self.tokens[index * BLOCK..][..BLOCK]));
        }
    }
}

/// All that a request's first keys and values depend on.
pub struct Prompt<'a> {
    pub tokens: Vec<u32>,
    /// Empty if the model has no encoder.
    pub encoder_input: Vec<u32>,
    pub salt: &'a str,
    pub lora: Option<LoraId>,
}

/// One sequence, or the beams of one search. It is admitted and preempted as a whole.
pub struct SequenceGroup<T> {
    pub sequences: Vec<Sequence>,
    pub encoder_input: Option<EncoderInput>,
    pub lora: Option<LoraId>,
    /// Its adapter's, while it runs.
    pub lora_slot: Option<u32>,
    /// The most sequences that it will have.
    pub width: usize,
    /// The first position whose logits the request wants and has not had.
    pub next_logits: usize,
    /// The length at which it ends, if nothing ends it sooner.
    max_length: usize,
    priority: i64,
    /// Counts the groups that came before it.
    pub arrival: u64,
    /// Counts admissions. Unlike its place among the running groups, this does not change while it runs.
    pub id: u64,
    /// What it has [pinned](BlockManager::pin_shared_window) while it runs.
    pub pinned: Vec<BlockHash>,
    /// While this is set, it keeps its blocks and its place in line, but gets no tokens.
    pub is_blocked: bool,
    /// In a pipeline: the rows of logits that it has in steps that have not ended.
    pub rows_in_flight: usize,
    pub request: T,
}

impl<T> SequenceGroup<T> {
    pub fn new(
        Prompt { tokens: prompt, encoder_input, salt, lora }: Prompt,
        max_tokens: usize,
        width: usize,
        prompt_logprobs: bool,
        priority: i64,
        request: T,
    ) -> Self {
        let next_logits = if prompt_logprobs { 0 } else { prompt.len() - 1 };
        let max_length = prompt.len() + max_tokens;
        let salt = BlockHash::root(salt);
        // All else that follows a root is one word long or a whole block, so no tokens can pass for an adapter.
        let salt = lora.map_or(salt, |id| salt.then(&[id as u32, (id >> 32) as u32]));
        let encoder_input = (!encoder_input.is_empty()).then(|| EncoderInput::new(encoder_input, salt));
        Self {
            sequences: vec![Sequence::new(prompt, encoder_input.as_ref().map_or(salt, |input| input.hash))],
            encoder_input,
            lora,
            lora_slot: None,
            width,
            next_logits,
            max_length,
            priority,
            arrival: 0,
            id: 0,
            pinned: Vec::new(),
            is_blocked: false,
            rows_in_flight: 0,
            request,
        }
    }

    /// Lower is more urgent.
    pub fn place_in_line(&self) -> (i64, u64) {
        (self.priority, self.arrival)
    }

    /// Whether every beam has had its logits, so that the next beams can be chosen.
    pub fn awaits_fork(&self) -> bool {
        self.rows_in_flight == 0 && self.sequences.iter().all(|sequence| sequence.uncomputed().is_empty())
    }

    /// Whether its next token is still in the pipeline.
    pub fn awaits_token(&self, sequence: &Sequence) -> bool {
        self.rows_in_flight > 0 && (sequence.uncomputed().is_empty() || sequence.tokens.last() == Some(&PLACEHOLDER))
    }

    /// Whether the token that is being sampled is sure to be its last.
    pub fn is_ending(&self, sequence: &Sequence) -> bool {
        sequence.tokens.last() == Some(&PLACEHOLDER) && sequence.tokens.len() >= self.max_length
    }

    /// The first position that needs logits.
    pub fn first_logits(&self, sequence: &Sequence) -> usize {
        self.next_logits.min(sequence.tokens.len() - 1)
    }

    /// The blocks that may come from the prefix cache: those that need no logits.
    pub fn reusable<'a>(&self, sequence: &'a Sequence) -> &'a [BlockHash] {
        &sequence.block_hashes()[..self.first_logits(sequence) / BLOCK]
    }

    pub fn free(&mut self, blocks: &mut BlockManager, states: Option<&mut StateManager>, loras: &mut LoraSlots) {
        self.lora_slot.take().into_iter().for_each(|slot| loras.release(slot));
        self.sequences.iter_mut().for_each(|sequence| sequence.free(blocks));
        if let Some(states) = states {
            self.sequences.iter_mut().for_each(|sequence| states.free(&mut sequence.state));
        }
        self.encoder_input.iter_mut().for_each(|input| input.free(&mut blocks.pool));
        blocks.unpin(&mut self.pinned);
    }
}
