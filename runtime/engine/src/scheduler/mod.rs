//! The scheduler: continuous batching with chunked prefill. It decides which tokens go into each step.
//!
//! Sequence groups are admitted by priority, and then first come, first served. They are preempted in the opposite
//! order, so the most urgent always finishes. A group gets no tokens until all that were admitted before it have all of
//! theirs, so decodes come before prefills. A group that waits for its grammar is passed over.
//!
//! With an encoder, a group's whole input is encoded in the step that admits it, before the decoder runs.

mod config;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;

use shardwright_kernels::BLOCK;

pub use self::config::SchedulerConfig;
use crate::block_manager::BlockManager;
use crate::encoder_input::EncoderInput;
use crate::sequence::{PLACEHOLDER, Sequence, SequenceGroup};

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
}

/// What is left of a step.
#[derive(Clone, Copy)]
struct Budget {
    tokens: usize,
    logits: usize,
    /// Limits prefill, once the step has a decode that a long prefill would delay.
    prefill_tokens: usize,
    has_decodes: bool,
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
        Self {
            config,
            blocks,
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
            group.free(&mut self.blocks);
        }
        self.running.len() + self.waiting.len() < before
    }

    /// None if it has been removed.
    pub fn running_group(&mut self, id: u64) -> Option<&mut SequenceGroup<T>> {
        let index = self.running.binary_search_by_key(&id, |group| group.id).ok()?;
        Some(&mut self.running[index])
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
        let whole_step = Budget { tokens, logits, prefill_tokens, has_decodes: false };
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
                    self.preempt(victim, &mut output.blocks_to_copy);
                    // It has had its part of the step, so the step is filled anew. The others keep the slots they got.
                    if victim < index {
                        output.chunks.clear();
                        (index, budget) = (0, whole_step);
                    }
                }
            }
        }
        output
    }

    /// Notes that a step has begun, once all its tokens are known. A lone sequence that it completes gets a
    /// [`PLACEHOLDER`] for its next token.
    pub fn commit(&mut self, chunks: &[Chunk]) {
        for chunk in chunks {
            let group = &mut self.running[chunk.group];
            group.next_logits = group.next_logits.max(chunk.positions.end);
            let sequence = &mut group.sequences[chunk.sequence];
            sequence.commit(chunk.positions.end, &mut self.blocks);
            if group.width == 1 && sequence.uncomputed().is_empty() {
                sequence.tokens.push(PLACEHOLDER);
            }
        }
    }

    /// Replaces a group's beams, each by a parent and the token that continues it.
    pub fn fork(&mut self, group: usize, continuations: &[(usize, u32)]) {
        let beams = &mut self.running[group].sequences;
        let children = continuations.iter().map(|&(parent, token)| beams[parent].fork(token, &mut self.blocks));
        let children = children.collect();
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
            let is_decode = sequence.uncomputed().len() == 1 && sequence.computed > 0 && budget.tokens > 0;
            if sequence.uncomputed().is_empty() || self.running[index].is_ending(sequence) {
                continue;
            }
            if (budget.is_spent() && !(is_decode && budget.logits > 0))
                || (sequence.tables.is_empty() && !self.start_from_prefix_cache(index, own, output))
            {
                return Scheduled::Partly;
            }
            let group = &mut self.running[index];
            let Range { start, end: length } = group.sequences[own].uncomputed();
            let first_logits = group.first_logits(&group.sequences[own]).max(start);
            let end = if is_decode {
                length
            } else {
                length.min(start + budget.for_prefill()).min(first_logits + budget.logits)
            };
            if !self.blocks.allocate_slots(&mut group.sequences[own].tables, start..end, &mut output.blocks_to_copy) {
                return Scheduled::OutOfBlocks;
            }
            let logits = end.saturating_sub(first_logits);
            output.chunks.push(Chunk { group: index, sequence: own, positions: start..end, logits });
            (budget.tokens, budget.logits) = (budget.tokens - (end - start), budget.logits - logits);
            budget.prefill_tokens = budget.prefill_tokens.saturating_sub(if is_decode { 0 } else { end - start });
            budget.has_decodes |= is_decode;
            if end < length {
                return Scheduled::Partly;
            }
        }
        Scheduled::Wholly
    }

    /// Starts a sequence on its longest cache hit. If this step computes the next block of it, the sequence waits.
    fn start_from_prefix_cache(&mut self, index: usize, own: usize, output: &SchedulerOutput) -> bool {
        let group = &self.running[index];
        let reusable = group.reusable(&group.sequences[own]);
        let hit = self.blocks.longest_cache_hit(reusable);
        let computes_next_block = |chunk: &Chunk| {
            // The hit may end far before the chunk, if sliding groups have lost the blocks in between.
            let (next, other) =
                (hit.max(chunk.positions.start / BLOCK), &self.running[chunk.group].sequences[chunk.sequence]);
            reusable.get(next).is_some_and(|hash| other.block_hashes().get(next) == Some(hash))
        };
        if output.chunks.iter().any(computes_next_block) {
            return false;
        }
        let tables = self.blocks.share(&self.blocks.cached_tables(&reusable[..hit]));
        if group.pinned.is_empty() {
            self.running[index].pinned = self.blocks.pin_shared_window(reusable, hit);
        }
        let sequence = &mut self.running[index].sequences[own];
        (sequence.tables, sequence.computed) = (tables, hit * BLOCK);
        true
    }

    /// A group starts only when all its tokens have room, so that prefill is rarely thrown away.
    fn admit(&mut self, budget: &Budget, output: &mut SchedulerOutput) -> bool {
        let Some(group) = self.waiting.front() else { return false };
        let to_encode = group.encoder_input.as_ref().filter(|input| !input.is_cached(&self.blocks.pool));
        let to_encode = to_encode.map(|input| input.tokens.len());
        // A blocked group takes no row of the step, and must not keep others out of it.
        let running: usize = self.running.iter().filter(|group| !group.is_blocked).map(|group| group.width).sum();
        if running + group.width > self.config.max_batch_sequences
            || self.blocks_to_start(group) > self.blocks.pool.free()
            || to_encode.is_some_and(|tokens| !self.encoder_has_room(tokens, budget, &output.encoder_inputs))
        {
            return false;
        }
        self.admissions += 1;
        let admitted = self.waiting.pop_front().map(|mut group| {
            group.id = self.admissions;
            group.encoder_input.iter_mut().for_each(|input| input.allocate(&mut self.blocks.pool));
            output.encoder_inputs.extend(to_encode.and_then(|_| group.encoder_input.clone()));
            group
        });
        self.running.extend(admitted);
        true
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
        let tables = self.blocks.cached_tables(&reusable[..self.blocks.longest_cache_hit(reusable)]);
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
        group.free(&mut self.blocks);
        blocks_to_copy.retain(|[_, to]| self.blocks.pool.holders(*to) > 0);
        self.enqueue(group);
        self.preemptions += 1;
    }

    fn enqueue(&mut self, group: SequenceGroup<T>) {
        let place = self.waiting.partition_point(|other| other.place_in_line() < group.place_in_line());
        self.waiting.insert(place, group);
    }
}
