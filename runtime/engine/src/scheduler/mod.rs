//! The scheduler: continuous batching with chunked prefill. It decides which tokens go into each step.
//!
//! Sequence groups are admitted by priority, and then first come, first served. They are preempted in the opposite
//! order, so the most urgent always finishes. A group gets no tokens until all that were admitted before it have all of
//! theirs, so decodes come before prefills. A group that waits for its grammar is passed over.
//!
//! With recurrent layers, a chunk also ends where a snapshot of the state is wanted. One such place is a prompt's last
//! block border, and the few tokens after it do not hold back later groups.
//!
//! With an encoder, a group's whole input is encoded in the step that admits it, before the decoder runs.
//!
//! A group with an adapter holds that adapter's slot while it runs, and `lora.rs` says who waits for one.
//!
//! A step that only decodes may then be given draft tokens, by `drafts.rs`.
//!
//! In a pipeline, the decodes are divided evenly between the steps that run at once. A group with logits in flight is
//! passed over, and is not preempted.

mod config;
mod drafts;
mod lora;
mod prefix_cache;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;

use shardwright_kernels::BLOCK;

pub use self::config::SchedulerConfig;
use crate::block_manager::BlockManager;
use crate::encoder_input::EncoderInput;
use crate::lora_slots::LoraSlots;
use crate::sequence::{PLACEHOLDER, Sequence, SequenceGroup};
use crate::state_manager::StateManager;

/// The tokens of one sequence that a step computes.
#[derive(Debug)]
pub struct Chunk {
    /// Its place among the running groups, and among that group's sequences.
    pub group: usize,
    pub sequence: usize,
    pub positions: Range<usize>,
    /// The last so many positions get logits.
    pub logits: usize,
}

impl Chunk {
    pub fn logits_positions(&self) -> Range<usize> {
        self.positions.end - self.logits..self.positions.end
    }
}

#[derive(Default)]
pub struct SchedulerOutput {
    /// Those that the encoder takes first.
    pub encoder_inputs: Vec<EncoderInput>,
    pub chunks: Vec<Chunk>,
    /// From, to: before the forward pass.
    pub blocks_to_copy: Vec<[u32; 2]>,
    /// The same for slots of recurrent state, one after another.
    pub states_to_copy: Vec<[u32; 2]>,
}

/// What is left of a step.
#[derive(Clone, Copy)]
struct Budget {
    tokens: usize,
    logits: usize,
    /// Limits prefill, once the step has a decode that a long prefill would delay.
    prefill_tokens: usize,
    has_decodes: bool,
    decodes: usize,
}

impl Budget {
    fn for_prefill(&self) -> usize {
        if self.has_decodes { self.tokens.min(self.prefill_tokens) } else { self.tokens }
    }

    fn is_spent(&self) -> bool {
        self.for_prefill() == 0 || self.logits == 0
    }
}

enum Scheduled {
    Wholly,
    Partly,
    OutOfBlocks,
}

/// `T` is whatever the caller keeps of a request.
pub struct Scheduler<T> {
    config: SchedulerConfig,
    blocks: BlockManager,
    /// If the model has recurrent layers.
    states: Option<StateManager>,
    pub lora_slots: LoraSlots,
    /// The most urgent first.
    pub waiting: VecDeque<SequenceGroup<T>>,
    /// In the order of their admission.
    pub running: Vec<SequenceGroup<T>>,
    arrivals: u64,
    admissions: u64,
    pub preemptions: u64,
}

impl<T> Scheduler<T> {
    pub fn new(config: SchedulerConfig) -> Self {
        let blocks = BlockManager::new(config.blocks, &config.kv_cache_groups);
        let states = (config.state_slots > 0).then(|| StateManager::new(config.state_slots));
        Self {
            lora_slots: LoraSlots::new(config.max_loras),
            config,
            blocks,
            states,
            waiting: VecDeque::new(),
            running: Vec::new(),
            arrivals: 0,
            admissions: 0,
            preemptions: 0,
        }
    }

    pub fn add(&mut self, mut group: SequenceGroup<T>) {
        group.arrival = self.arrivals;
        self.arrivals += 1;
        self.enqueue(group);
    }

    /// Returns whether there was any to remove.
    pub fn remove(&mut self, is_finished: impl Fn(&T) -> bool) -> bool {
        let before = self.running.len() + self.waiting.len();
        self.waiting.retain(|group| !is_finished(&group.request));
        for mut group in self.running.extract_if(.., |group| is_finished(&group.request)) {
            group.free(&mut self.blocks, self.states.as_mut(), &mut self.lora_slots);
        }
        self.running.len() + self.waiting.len() < before
    }

    /// None if it has been removed.
    pub fn running_group(&mut self, id: u64) -> Option<&mut SequenceGroup<T>> {
        self.place_of(id).map(|index| &mut self.running[index])
    }

    /// A group's place among the running ones.
    pub fn place_of(&self, id: u64) -> Option<usize> {
        self.running.binary_search_by_key(&id, |group| group.id).ok()
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn kv_cache_usage(&self) -> f64 {
        self.blocks.pool.used() as f64 / f64::from(self.config.blocks)
    }

    /// Whether the next step can be scheduled before the tokens of this one are known. It then preempts nobody.
    pub fn can_schedule_ahead(&self) -> bool {
        let missing =
            |sequence: &Sequence| match sequence.tokens.len().min(sequence.computed + self.config.max_batch_tokens) {
                _ if sequence.tables.is_empty() => {
                    self.config.kv_cache_groups.len() * sequence.tokens.len().div_ceil(BLOCK)
                }
                end => BlockManager::missing(&sequence.tables, end),
            };
        let wanted: usize = self.running.iter().flat_map(|group| &group.sequences).map(missing).sum();
        wanted <= self.blocks.pool.free() && self.running.iter().all(|group| group.width == 1)
    }

    /// Fills a step. Beside decodes, prompts get at most `prefill_tokens` of it.
    pub fn schedule(&mut self, prefill_tokens: usize) -> SchedulerOutput {
        let SchedulerConfig { max_batch_tokens: tokens, max_batch_sequences: logits, .. } = self.config;
        let decoding = self.running.iter().flat_map(|group| &group.sequences).filter(|sequence| sequence.is_decoding());
        let decodes =
            if self.config.stages > 1 { decoding.count().div_ceil(self.config.stages).max(1) } else { logits };
        let whole_step = Budget { tokens, logits, prefill_tokens, has_decodes: false, decodes };
        let mut budget = whole_step;
        let (mut output, mut index, preemptions) = (SchedulerOutput::default(), 0, self.preemptions);
        while index < self.running.len()
            || (!budget.is_spent() && self.preemptions == preemptions && self.admit(&budget, &mut output))
        {
            match self.schedule_group(index, &mut budget, &mut output) {
                Scheduled::Wholly => index += 1,
                Scheduled::Partly => break,
                Scheduled::OutOfBlocks => {
                    let victim =
                        (0..self.running.len()).max_by_key(|at| self.running[*at].place_in_line()).unwrap_or(index);
                    // It already has beams in this step. Running them may free blocks, so it is not preempted.
                    if victim == index && output.chunks.last().is_some_and(|last| last.group == index) {
                        break;
                    }
                    if self.running[victim].rows_in_flight > 0 {
                        break;
                    }
                    self.preempt(victim, &mut output.blocks_to_copy);
                    // It has had its part of the step, so the step is filled anew. The others keep the slots they got.
                    if victim < index {
                        output.chunks.clear();
                        (index, budget) = (0, whole_step);
                    }
                }
            }
        }
        if let Some(states) = self.states.as_mut().filter(|_| !output.chunks.is_empty()) {
            output.states_to_copy = std::mem::take(&mut states.copies);
        }
        output
    }

    /// Notes that a step has begun, once all its tokens are known. A lone sequence that it completes gets a
    /// [`PLACEHOLDER`] for its next token.
    pub fn commit(&mut self, chunks: &[Chunk], is_finished: impl Fn(&T) -> bool) {
        for chunk in chunks {
            let group = &mut self.running[chunk.group];
            group.next_logits = group.next_logits.max(chunk.positions.end);
            let sequence = &mut group.sequences[chunk.sequence];
            sequence.commit(chunk.positions.end, &mut self.blocks);
            // A step past the end takes in the end token, which the next turn may not have.
            if let Some(states) = self.states.as_mut().filter(|_| !is_finished(&group.request)) {
                sequence.snapshot(group.width > 1, states);
            }
            if group.width == 1 && sequence.uncomputed().is_empty() {
                sequence.tokens.push(PLACEHOLDER);
            }
        }
    }

    /// Replaces a group's beams, each by a parent and the token that continues it.
    pub fn fork(&mut self, group: usize, continuations: &[(usize, u32)]) {
        let beams = &mut self.running[group].sequences;
        let old = beams.iter_mut().map(|beam| std::mem::take(&mut beam.state)).collect();
        let parents = Vec::from_iter(continuations.iter().map(|(parent, _)| *parent));
        let mut states = self.states.as_mut().map_or_else(Vec::new, |states| states.fork(old, &parents)).into_iter();
        let child = |&(parent, token): &(usize, u32)| {
            beams[parent].fork(token, states.next().unwrap_or_default(), &mut self.blocks)
        };
        let children = continuations.iter().map(child).collect();
        std::mem::replace(beams, children).iter_mut().for_each(|parent| parent.free(&mut self.blocks));
    }

    /// Gives a chunk to each of a group's sequences that has none yet.
    fn schedule_group(&mut self, index: usize, budget: &mut Budget, output: &mut SchedulerOutput) -> Scheduled {
        if self.running[index].is_blocked {
            return Scheduled::Wholly;
        }
        let first = output.chunks.last().filter(|last| last.group == index).map_or(0, |last| last.sequence + 1);
        for own in first..self.running[index].sequences.len() {
            let sequence = &self.running[index].sequences[own];
            let is_decode = sequence.is_decoding() && budget.tokens > 0;
            if self.running[index].awaits_token(sequence) {
                // Its next step will queue behind this one.
                budget.has_decodes = true;
                continue;
            }
            if sequence.uncomputed().is_empty() || self.running[index].is_ending(sequence) {
                continue;
            }
            if (budget.is_spent() && !(is_decode && budget.logits > 0))
                || (sequence.tables.is_empty() && !self.start_from_prefix_cache(index, own, &output.chunks))
            {
                return Scheduled::Partly;
            }
            if is_decode && budget.decodes == 0 {
                continue;
            }
            let group = &mut self.running[index];
            let Range { start, end: length } = group.sequences[own].uncomputed();
            let first_logits = group.first_logits(&group.sequences[own]).max(start);
            let end = if is_decode {
                length
            } else {
                let most = length.min(start + budget.for_prefill()).min(first_logits + budget.logits);
                group.sequences[own].state.chunk_end(start..most, length)
            };
            if !self.blocks.allocate_slots(&mut group.sequences[own].tables, start..end, &mut output.blocks_to_copy) {
                return Scheduled::OutOfBlocks;
            }
            let logits = end.saturating_sub(first_logits);
            output.chunks.push(Chunk { group: index, sequence: own, positions: start..end, logits });
            // A chunk without logits still counts among the step's sequences.
            (budget.tokens, budget.logits) = (budget.tokens - (end - start), budget.logits - logits.max(1));
            budget.prefill_tokens = budget.prefill_tokens.saturating_sub(if is_decode { 0 } else { end - start });
            budget.has_decodes |= is_decode;
            budget.decodes -= usize::from(is_decode);
            if end < length && !group.sequences[own].state.is_last_stop(end) {
                return Scheduled::Partly;
            }
        }
        Scheduled::Wholly
    }

    /// A group starts only when all its tokens have room, so that prefill is rarely thrown away.
    fn admit(&mut self, budget: &Budget, output: &mut SchedulerOutput) -> bool {
        let Some(next) = self.next_to_admit() else { return false };
        let group = &self.waiting[next];
        let to_encode = group.encoder_input.as_ref().filter(|input| !input.is_cached(&self.blocks.pool));
        let to_encode = to_encode.map(|input| input.tokens.len());
        // A blocked group takes no row of the step, and must not keep others out of it.
        let running: usize = self.running.iter().filter(|group| !group.is_blocked).map(|group| group.width).sum();
        if running + group.width > self.config.max_batch_sequences
            || !self.has_state_slots_for(group)
            || self.blocks_to_start(group) > self.blocks.pool.free()
            || to_encode.is_some_and(|tokens| !self.encoder_has_room(tokens, budget, &output.encoder_inputs))
        {
            return false;
        }
        self.admissions += 1;
        let admitted = self.waiting.remove(next).map(|mut group| {
            group.id = self.admissions;
            group.lora_slot = group.lora.and_then(|adapter| self.lora_slots.acquire(adapter));
            if let Some(input) = &mut group.encoder_input {
                input.lora_slot = group.lora_slot;
                input.allocate(&mut self.blocks.pool);
            }
            output.encoder_inputs.extend(to_encode.and_then(|_| group.encoder_input.clone()));
            group
        });
        self.running.extend(admitted);
        true
    }

    /// Blocked groups keep their slots. Snapshots do not count, as any can be evicted.
    fn has_state_slots_for(&self, group: &SequenceGroup<T>) -> bool {
        let widths = self.running.iter().chain([group]).map(|group| group.width);
        self.states.is_none() || widths.sum::<usize>() <= self.config.state_slots as usize
    }

    /// An input cannot be cut into chunks, so a step takes its first even if that delays decodes.
    fn encoder_has_room(&self, tokens: usize, budget: &Budget, taken: &[EncoderInput]) -> bool {
        let SchedulerConfig { max_batch_tokens, max_batch_sequences, .. } = self.config;
        let most = if budget.has_decodes { max_batch_tokens.min(budget.prefill_tokens) } else { max_batch_tokens };
        let all = tokens + taken.iter().map(|input| input.tokens.len()).sum::<usize>();
        taken.is_empty() || (all <= most && taken.len() < max_batch_sequences)
    }

    /// The free blocks that a waiting group takes, at most, until its tokens so far are computed.
    fn blocks_to_start(&self, group: &SequenceGroup<T>) -> usize {
        let (first, others) = (&group.sequences[0], &group.sequences[1..]);
        let (length, reusable) = (first.tokens.len().div_ceil(BLOCK), group.reusable(first));
        let shared = |other| group.reusable(other).iter().zip(reusable).take_while(|(a, b)| a == b).count();
        let distinct = length + others.iter().map(|other| length - shared(other)).sum::<usize>();
        let tables = self.blocks.cached_tables(&reusable[..self.longest_cache_hit(reusable)]);
        let needs = tables.iter().zip(&self.config.kv_cache_groups).map(|(table, kv_group)| {
            let held = table.blocks.iter().filter(|block| self.blocks.pool.holders(**block) > 0).count();
            self.config.peak_blocks(*kv_group, distinct - table.first - held, length, group.sequences.len())
        });
        needs.sum::<usize>() + group.encoder_input.as_ref().map_or(0, |input| input.missing(&self.blocks.pool))
    }

    /// Preemption by recomputation: the group keeps its tokens and its place in line. When it resumes, it computes
    /// what the prefix cache has lost meanwhile. If that is part of a sliding window, it starts over.
    fn preempt(&mut self, index: usize, blocks_to_copy: &mut Vec<[u32; 2]>) {
        let mut group = self.running.remove(index);
        group.free(&mut self.blocks, self.states.as_mut(), &mut self.lora_slots);
        blocks_to_copy.retain(|[_, to]| self.blocks.pool.holders(*to) > 0);
        self.enqueue(group);
        self.preemptions += 1;
    }

    fn enqueue(&mut self, group: SequenceGroup<T>) {
        let place = self.waiting.partition_point(|other| other.place_in_line() < group.place_in_line());
        self.waiting.insert(place, group);
    }
}
