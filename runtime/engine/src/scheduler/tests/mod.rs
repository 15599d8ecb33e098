mod lora;
mod pipeline;
mod recurrent;

use std::collections::{HashMap, HashSet};

use proptest::prelude::*;
use shardwright_kernels::BLOCK;
use shardwright_planner::layout::KvCacheGroup::{self, Full};
use shardwright_planner::layout::KvCacheSpec;
use shardwright_worker::Batch;

use super::{Chunk, Scheduler, SchedulerConfig, SchedulerOutput};
use crate::sequence::{PLACEHOLDER, Prompt, SequenceGroup};

#[derive(Clone, Debug)]
struct Request {
    id: usize,
    prompt: Vec<u32>,
    encoder_input: Vec<u32>,
    lora: Option<u64>,
    width: usize,
    prompt_logprobs: bool,
    priority: i64,
    tokens_left: usize,
    /// The positions in the prompt whose logits it has had.
    scored: Vec<usize>,
}

impl Request {
    fn plain(prompt: Vec<u32>) -> Self {
        Self {
            id: 0,
            prompt,
            encoder_input: Vec::new(),
            lora: None,
            width: 1,
            prompt_logprobs: false,
            priority: 0,
            tokens_left: 99,
            scored: Vec::new(),
        }
    }

    /// Cut to what the API would let through.
    fn fitted(mut self, id: usize, config: &SchedulerConfig, has_encoder: bool) -> Self {
        if has_encoder {
            self.encoder_input = std::mem::replace(&mut self.prompt, vec![0]);
            self.encoder_input.truncate(config.max_batch_tokens);
        }
        let (prompt, width) = (self.prompt.len(), self.width.min(config.max_batch_sequences));
        let room = config.max_length(self.encoder_input.len(), prompt, width).saturating_sub(prompt);
        let (width, tokens_left) = if room == 0 { (1, 1) } else { (width, self.tokens_left.min(room)) };
        Self { id, width, tokens_left, lora: self.lora.filter(|_| config.max_loras > 0), ..self }
    }

    fn join(self, scheduler: &mut Scheduler<Self>) {
        let Self { width, tokens_left, prompt_logprobs, priority, lora, .. } = self;
        let prompt = Prompt { tokens: self.prompt.clone(), encoder_input: self.encoder_input.clone(), salt: "", lora };
        scheduler.add(SequenceGroup::new(prompt, tokens_left, width, prompt_logprobs, priority, self));
    }
}

/// Plays the model's part: a slot of the cache holds its KV cache group, and a digest of the adapter and the tokens that led up to it.
/// A recurrent state is a digest of the tokens that it has seen.
struct Model {
    states: HashMap<u32, u64>,
    slots: HashMap<u32, [(usize, u64); BLOCK]>,
    random: fastrand::Rng,
    /// It gives random drafts to the steps that can have them.
    speculates: bool,
}

fn digests<'a>(lora: Option<u64>, tokens: impl Iterator<Item = &'a u32>) -> impl Iterator<Item = u64> {
    tokens.scan(lora.map_or(0, |id| !id), |digest, token| {
        *digest = digest.wrapping_mul(1_000_003).wrapping_add(u64::from(*token) + 1);
        Some(*digest)
    })
}

/// The blocks of an encoder's input, each of which depends on all its tokens.
fn encoded(lora: Option<u64>, input: &[u32]) -> impl Iterator<Item = [(usize, u64); BLOCK]> {
    let digest = digests(lora, input.iter()).last().unwrap_or(0);
    (0..input.len().div_ceil(BLOCK)).map(move |index| [(usize::MAX - index, digest); BLOCK])
}

impl Model {
    fn new() -> Self {
        Self { states: HashMap::new(), slots: HashMap::new(), random: fastrand::Rng::with_seed(1), speculates: false }
    }

    fn forward(
        &mut self,
        scheduler: &mut Scheduler<Request>,
        SchedulerOutput { encoder_inputs, chunks, blocks_to_copy, states_to_copy }: &SchedulerOutput,
    ) {
        if self.speculates {
            self.draft(scheduler, chunks);
        }
        if scheduler.states.is_some() {
            self.advance_states(scheduler, chunks, states_to_copy);
        }
        let adapters = Vec::from_iter(scheduler.lora_slots.adapters());
        let in_slot = |slot: Option<u32>| adapters[slot? as usize];
        assert!(scheduler.running.iter().all(|group| in_slot(group.lora_slot) == group.request.lora));
        for input in encoder_inputs {
            self.slots.extend(input.blocks.iter().copied().zip(encoded(in_slot(input.lora_slot), &input.tokens)));
        }
        let targets: HashSet<u32> = blocks_to_copy.iter().map(|[_, to]| *to).collect();
        assert!(
            targets.len() == blocks_to_copy.len() && blocks_to_copy.iter().all(|[from, _]| !targets.contains(from))
        );
        for [from, to] in blocks_to_copy {
            self.slots.insert(*to, self.slots[from]);
        }
        // All chunks write before any reads, as in a layer.
        for (chunk, is_reading) in
            [false, true].into_iter().flat_map(|pass| chunks.iter().map(move |chunk| (chunk, pass)))
        {
            let sequence = &scheduler.running[chunk.group].sequences[chunk.sequence];
            let SequenceGroup { encoder_input, request, .. } = &scheduler.running[chunk.group];
            let cross = encoder_input.iter().flat_map(|input| &input.blocks).map(|block| self.slots[block]);
            assert!(cross.eq(encoded(request.lora, &request.encoder_input)), "{chunk:?} attends to a wrong input");
            let digests = Vec::from_iter(
                digests(request.lora, request.encoder_input.iter().chain(&sequence.tokens).chain(&sequence.drafts))
                    .skip(request.encoder_input.len()),
            );
            for (index, (table, group)) in sequence.tables.iter().zip(&scheduler.config.kv_cache_groups).enumerate() {
                let window = if let KvCacheGroup::SlidingWindow { window } = group { window.get() } else { u32::MAX };
                let first_key = (chunk.positions.start + 1).saturating_sub(window as usize);
                assert_eq!(table.first, first_key / BLOCK, "it holds blocks that have left the window");
                let start = if is_reading { first_key } else { chunk.positions.start };
                for (at, digest) in (start..).zip(&digests[start..chunk.positions.end + sequence.drafts.len()]) {
                    let slot = &mut self.slots.entry(table.blocks[at / BLOCK - table.first]).or_default()[at % BLOCK];
                    assert!(!is_reading || *slot == (index, *digest), "{chunk:?} reads a wrong slot");
                    *slot = (index, *digest);
                }
            }
        }
        for chunk in chunks {
            let request = &mut scheduler.running[chunk.group].request;
            let prompt_end = request.prompt.len() - 1;
            request.scored.extend(chunk.logits_positions().filter(|at| *at < prompt_end));
        }
        scheduler.commit(chunks, |request| request.tokens_left == 0);
    }

    fn draft(&mut self, scheduler: &mut Scheduler<Request>, chunks: &[Chunk]) {
        for chunk in chunks {
            let SequenceGroup { sequences, width, request, .. } = &scheduler.running[chunk.group];
            let (tokens, left) = (&sequences[0].tokens, request.tokens_left);
            if *width == 1 && chunk.positions == (tokens.len() - 1..tokens.len()) && !tokens.contains(&PLACEHOLDER) {
                let room = scheduler.reserve_drafts(chunk.group, self.random.usize(..left.clamp(1, 16)), 4);
                let drafts = Vec::from_iter((0..self.random.usize(room / 2..=room)).map(|_| self.random.u32(..2)));
                scheduler.set_drafts(chunk.group, drafts);
            }
        }
    }

    fn advance_states(&mut self, scheduler: &Scheduler<Request>, chunks: &[Chunk], copies: &[[u32; 2]]) {
        for [from, to] in copies {
            self.states.insert(*to, self.states[from]);
        }
        for chunk in chunks {
            let sequence = &scheduler.running[chunk.group].sequences[chunk.sequence];
            let tokens = || sequence.tokens.iter().chain(&sequence.drafts);
            let after = |end: usize| digests(scheduler.running[chunk.group].request.lora, tokens().take(end)).last();
            assert_eq!(sequence.state.draft_slots.len(), sequence.drafts.len());
            let of_drafts = sequence.state.draft_slots.iter().zip(chunk.positions.end + 1..);
            self.states.extend(of_drafts.map(|(slot, end)| (*slot, after(end).unwrap())));
            let old = self.states.insert(sequence.state.slot.unwrap(), after(chunk.positions.end).unwrap());
            let start = chunk.positions.start;
            assert!(start == 0 || old == after(start), "{chunk:?} starts from a wrong state");
        }
    }

    fn sample(&mut self, scheduler: &mut Scheduler<Request>) {
        (0..scheduler.running.len()).for_each(|index| self.sample_group(scheduler, index));
    }

    fn sample_group(&mut self, scheduler: &mut Scheduler<Request>, index: usize) {
        if !scheduler.running[index].sequences[0].drafts.is_empty() {
            return self.verify(scheduler, index);
        }
        let group = &mut scheduler.running[index];
        if let Some(gap @ &mut PLACEHOLDER) = group.sequences[0].tokens.last_mut() {
            *gap = self.random.u32(..2);
            group.request.tokens_left -= 1;
        } else if group.awaits_fork() {
            group.request.tokens_left -= 1;
            // Half of the searches keep their beams apart, which takes the most blocks.
            let (beams, is_apart) = (group.sequences.len(), group.request.id.is_multiple_of(2));
            let continuation =
                |token| (if is_apart { token as usize % beams } else { self.random.usize(..beams) }, token);
            let continuations: Vec<_> = (0..group.width as u32).map(continuation).collect();
            scheduler.fork(index, &continuations);
        }
    }

    /// Most draft tokens are right.
    fn verify(&mut self, scheduler: &mut Scheduler<Request>, index: usize) {
        loop {
            let SequenceGroup { sequences, request, .. } = &mut scheduler.running[index];
            let draft = sequences[0].drafts.front().copied();
            let token = draft.unwrap_or(0) ^ u32::from(self.random.u32(..5) == 0);
            *sequences[0].tokens.last_mut().unwrap() = token;
            request.tokens_left -= 1;
            if draft != Some(token) {
                return scheduler.reject_drafts(index);
            }
            scheduler.accept_draft(index);
        }
    }

    /// The lengths of the chunks.
    fn step(&mut self, scheduler: &mut Scheduler<Request>, prefill_tokens: usize) -> Vec<usize> {
        let output = scheduler.schedule(prefill_tokens);
        self.forward(scheduler, &output);
        self.sample(scheduler);
        output.chunks.iter().map(|chunk| chunk.positions.len()).collect()
    }
}

fn sliding(window: u32) -> KvCacheGroup {
    KvCacheGroup::SlidingWindow { window: window.try_into().unwrap() }
}

fn with_groups(groups: &[KvCacheGroup]) -> (Scheduler<Request>, Model) {
    let config = SchedulerConfig {
        max_batch_tokens: 256,
        max_batch_sequences: 8,
        max_context: 4096,
        blocks: 100,
        kv_cache_groups: groups.to_vec(),
        state_slots: 0,
        max_loras: 0,
        stages: 1,
    };
    (Scheduler::new(config), Model::new())
}

#[test]
fn a_prompt_takes_the_whole_step_alone_and_only_its_budget_beside_a_decode() {
    let (mut scheduler, mut model) = with_groups(&[Full]);
    Request::plain(vec![1; 300]).join(&mut scheduler);
    assert_eq!([(); 2].map(|()| model.step(&mut scheduler, 20)), [[256], [44]]);
    Request::plain(vec![2; 50]).join(&mut scheduler);
    assert_eq!([(); 4].map(|()| model.step(&mut scheduler, 20)), [[1, 20], [1, 20], [1, 10], [1, 1]]);
}

#[test]
fn a_blocked_sequence_keeps_nobody_waiting_and_then_goes_on() {
    let (mut scheduler, mut model) = with_groups(&[Full]);
    (0..8).for_each(|token| Request::plain(vec![token; 3]).join(&mut scheduler));
    assert_eq!(model.step(&mut scheduler, 256), [3; 8]);
    scheduler.running[0].is_blocked = true;
    Request::plain(vec![9; 5]).join(&mut scheduler);
    assert_eq!(model.step(&mut scheduler, 256), [1, 1, 1, 1, 1, 1, 1, 5]);
    scheduler.running[0].is_blocked = false;
    assert_eq!(scheduler.schedule(256).chunks[0].positions, 3..4);
}

#[test]
fn the_least_urgent_is_admitted_last_and_preempted_first_even_if_it_is_the_oldest() {
    let (mut scheduler, mut model) = with_groups(&[Full]);
    let request = |id, priority| Request { id, priority, tokens_left: 999, ..Request::plain(vec![id as u32; 16]) };
    let running =
        |scheduler: &Scheduler<Request>| Vec::from_iter(scheduler.running.iter().map(|group| group.request.id));
    request(0, 5).join(&mut scheduler);
    model.step(&mut scheduler, 256);
    [request(1, 0), request(2, -1), request(3, 0)].into_iter().for_each(|request| request.join(&mut scheduler));
    for (preemptions, expected) in [(0, &[0, 2, 1, 3][..]), (1, &[2, 1, 3]), (2, &[2, 1])] {
        model.step(&mut scheduler, 256);
        while scheduler.preemptions < preemptions {
            assert_eq!(model.step(&mut scheduler, 256).len(), scheduler.running.len());
        }
        assert_eq!(running(&scheduler), expected);
    }
}

#[test]
fn equal_prompts_that_come_together_are_computed_once_and_stored_once() {
    let (mut scheduler, mut model) = with_groups(&[Full]);
    (0..3).for_each(|_| Request::plain(vec![1; 67]).join(&mut scheduler));
    assert_eq!([(); 2].map(|()| model.step(&mut scheduler, 256)), [vec![67], vec![1, 3, 3]]);
    assert_eq!(scheduler.blocks.pool.used(), 4 + 3);
}

#[test]
fn beams_share_their_prompt_and_decode_a_token_each() {
    let (mut scheduler, mut model) = with_groups(&[Full]);
    Request { width: 4, ..Request::plain(vec![1; 67]) }.join(&mut scheduler);
    assert_eq!([(); 3].map(|()| model.step(&mut scheduler, 1)), [vec![67], vec![1; 4], vec![1; 4]]);
    assert!(scheduler.blocks.pool.used() <= 4 + 4);
}

#[test]
fn a_prompt_of_many_windows_passes_through_a_small_cache_and_its_twin_starts_at_its_end() {
    let (mut scheduler, mut model) = with_groups(&[sliding(32), sliding(32)]);
    (0..2).for_each(|_| Request::plain(vec![1; 4000]).join(&mut scheduler));
    let steps = Vec::from_iter((0..17).map(|_| model.step(&mut scheduler, 256)));
    assert_eq!(steps[14..], [vec![256], vec![160], vec![1, 16]]);
    assert!(scheduler.blocks.pool.used() <= 2 * 3);
}

#[test]
fn a_sequence_does_not_wait_for_blocks_that_an_older_one_has_freed() {
    let (mut scheduler, mut model) = with_groups(&[sliding(32)]);
    Request::plain(vec![1; 4000]).join(&mut scheduler);
    (0..16).for_each(|_| drop(model.step(&mut scheduler, 256)));
    Request::plain(vec![1; 100]).join(&mut scheduler);
    assert_eq!(model.step(&mut scheduler, 256), [1, 100]);
}

#[test]
fn a_running_sequence_keeps_its_shared_prefix_cached_while_others_come_and_go() {
    for groups in [&[Full, sliding(32)][..], &[sliding(32)]] {
        let (mut scheduler, mut model) = with_groups(groups);
        let after_system_prompt = |token| Request::plain([vec![1; 160], vec![token; 60]].concat());
        // Each of the unrelated prompts frees more blocks than the cache has.
        let unrelated = (10..14).map(|token| Request { tokens_left: 1, ..Request::plain(vec![token; 900]) });
        let first = Request { tokens_left: 1, ..after_system_prompt(2) };
        for request in [first, after_system_prompt(3)].into_iter().chain(unrelated) {
            request.join(&mut scheduler);
            for _ in 0..6 {
                model.step(&mut scheduler, 256);
                scheduler.remove(|request| request.tokens_left == 0);
            }
        }
        after_system_prompt(4).join(&mut scheduler);
        assert_eq!(model.step(&mut scheduler, 256), [1, 60], "{groups:?}");
    }
}

fn to_translate(encoder_input: Vec<u32>) -> Request {
    Request { encoder_input, width: 2, ..Request::plain(vec![0]) }
}

#[test]
fn an_input_is_encoded_once_for_all_beams_and_all_requests_that_have_it() {
    let (mut scheduler, mut model) = with_groups(&[Full]);
    [vec![1; 40], vec![1; 40], vec![1; 41]].into_iter().for_each(|input| to_translate(input).join(&mut scheduler));
    let first = scheduler.schedule(256);
    assert_eq!(Vec::from_iter(first.encoder_inputs.iter().map(|input| input.tokens.len())), [40, 41]);
    model.forward(&mut scheduler, &first);
    model.sample(&mut scheduler);
    assert!(scheduler.schedule(256).encoder_inputs.is_empty());
    assert_eq!(scheduler.blocks.pool.used(), 2 * 3 + 3 * 2);
}

#[test]
fn inputs_join_running_decodes_whole_and_one_at_a_time_if_they_exceed_the_budget() {
    let (mut scheduler, mut model) = with_groups(&[Full]);
    to_translate(vec![1; 5]).join(&mut scheduler);
    model.step(&mut scheduler, 20);
    (2..4).for_each(|token| to_translate(vec![token; 200]).join(&mut scheduler));
    assert_eq!([(); 3].map(|()| model.step(&mut scheduler, 20).len()), [3, 5, 6]);
}

fn spec(groups: &[KvCacheGroup]) -> KvCacheSpec {
    KvCacheSpec { groups: groups.to_vec(), ..KvCacheSpec::default() }
}

fn assert_within(scheduler: &Scheduler<Request>, SchedulerOutput { encoder_inputs, chunks, .. }: &SchedulerOutput) {
    let (config, mut batch) = (&scheduler.config, Batch::default());
    assert!(encoder_inputs.iter().map(|input| input.tokens.len()).sum::<usize>() <= config.max_batch_tokens);
    assert!(encoder_inputs.len() <= config.max_batch_sequences);
    for chunk in chunks {
        let tables = scheduler.running[chunk.group].sequences[chunk.sequence].tables.iter();
        batch.push(&[0], 0, tables.map(|table| (table.first, &table.blocks[..])), std::iter::empty());
    }
    let [blocks, sequences, tokens] =
        [CONTEXT / BLOCK, config.max_batch_sequences, config.max_batch_tokens].map(|count| count as u64);
    assert!(batch.block_tables.len() as u64 <= spec(&config.kv_cache_groups).table_entries(blocks, sequences, tokens));
    assert!(chunks.iter().all(|chunk| chunk.positions.len() >= chunk.logits.max(1)));
    assert!(chunks.iter().map(|chunk| chunk.positions.len()).sum::<usize>() <= config.max_batch_tokens);
    assert!(chunks.iter().map(|chunk| chunk.logits).sum::<usize>() <= config.max_batch_sequences);
    assert!(chunks.len() <= config.max_batch_sequences);
}

/// Each slot is empty, or has one snapshot, or belongs to one running sequence.
fn assert_slots_add_up(scheduler: &Scheduler<Request>) {
    let sequences = scheduler.running.iter().flat_map(|group| &group.sequences);
    let spare = scheduler.states.iter().flat_map(|states| states.spare());
    let mut slots = Vec::from_iter(
        sequences.flat_map(|it| it.state.slot.iter().chain(&it.state.draft_slots).copied()).chain(spare),
    );
    slots.sort_unstable();
    assert_eq!(slots, Vec::from_iter(0..scheduler.config.state_slots));
}

fn urgency(group: &SequenceGroup<Request>) -> (i64, usize) {
    (group.request.priority, group.request.id)
}

const CONTEXT: usize = 256;

/// Prompts are runs of two tokens, so that many have a prefix in common.
fn requests() -> impl Strategy<Value = Request> {
    let (width, zeros) = (prop_oneof![Just(1), 1..5usize], prop_oneof![0..50usize, 0..200usize]);
    (zeros, 1..20usize, width, prop::bool::weighted(0.2), 1..60usize, -1..2i64, prop::option::weighted(0.8, 0..4u64))
        .prop_map(|(zeros, ones, width, prompt_logprobs, tokens_left, priority, lora)| Request {
            lora,
            priority,
            width,
            prompt_logprobs,
            tokens_left,
            ..Request::plain([vec![0; zeros], vec![1; ones]].concat())
        })
}

prop_compose! {
    /// With little more cache than the planner demands for one sequence.
    fn configs()(
        tokens in 1..50usize, sequences in 1..10usize, spare in 0..12u32, window in 1..70u32, shape in 0..4usize,
        max_loras in prop_oneof![Just(0), 0..3usize],
    ) -> SchedulerConfig {
        let (near, far) = (sliding(window), sliding(2 * window));
        let groups = [&[Full][..], &[near], &[Full, near, near], &[Full, near, far]][shape].to_vec();
        let context_blocks = (CONTEXT / BLOCK) as u64;
        let least = spec(&groups).blocks_for(context_blocks, context_blocks, tokens as u64);
        SchedulerConfig {
            max_batch_tokens: tokens,
            max_batch_sequences: sequences.min(tokens),
            max_context: CONTEXT,
            blocks: least as u32 + spare,
            kv_cache_groups: groups,
            state_slots: 0,
            max_loras,
            stages: 1,
        }
    }
}

proptest! {
    #![proptest_config(shardwright_tests::fuzz::seeded())]

    #[test]
    fn every_request_finishes_within_the_limits_and_reads_only_what_its_own_tokens_made(
        requests in prop::collection::vec(requests(), 1..8), config in configs(),
        prefill_tokens in 1..50usize, cancelled in 0..15usize, has_grammars: bool, has_priorities: bool,
        has_encoder: bool, speculates: bool, spare_slots in prop_oneof![Just(1), 1..12u32],
    ) {
        // Each case runs with recurrent layers and without.
        let hybrid = SchedulerConfig { state_slots: config.max_batch_sequences as u32 + spare_slots, ..config.clone() };
        for (config, has_encoder) in [(config, has_encoder), (hybrid, false)] {
            let requests = requests.clone();
            let load = Load { requests, prefill_tokens, cancelled, has_grammars, has_priorities, has_encoder, speculates };
            run_to_the_end(&config, load)?;
        }
    }
}

struct Load {
    requests: Vec<Request>,
    prefill_tokens: usize,
    /// The request that is cancelled after ten steps, if there are so many.
    cancelled: usize,
    has_grammars: bool,
    has_priorities: bool,
    has_encoder: bool,
    speculates: bool,
}

fn run_to_the_end(config: &SchedulerConfig, load: Load) -> Result<(), TestCaseError> {
    let Load { requests, prefill_tokens, cancelled, has_grammars, has_priorities, has_encoder, speculates } = load;
    prop_assert_eq!(config.max_length(0, CONTEXT - 1, 1), CONTEXT);
    let (mut scheduler, mut model) = (Scheduler::new(config.clone()), Model { speculates, ..Model::new() });
    let mut arrivals = requests.into_iter().enumerate();
    let (mut queued, mut looks_ahead): (Option<SchedulerOutput>, _) =
        (None, fastrand::Rng::with_seed(cancelled as u64));
    for step in 0.. {
        if let Some((id, request)) = arrivals.next() {
            let priority = if has_priorities { request.priority } else { 0 };
            Request { priority, ..request.fitted(id, config, has_encoder) }.join(&mut scheduler);
        } else if scheduler.is_idle() {
            break;
        }
        prop_assert!(step < 20_000, "starved");

        for group in scheduler.running.iter_mut().chain(&mut scheduler.waiting) {
            group.is_blocked = has_grammars && group.width == 1 && looks_ahead.bool();
        }
        if queued.is_none() {
            let before = Vec::from_iter(scheduler.running.iter().map(urgency));
            let output = scheduler.schedule(prefill_tokens);
            let (preempted, passed_over): (Vec<_>, Vec<_>) =
                scheduler.waiting.iter().map(urgency).partition(|group| before.contains(group));
            for group in scheduler.running.iter().map(urgency) {
                prop_assert!(preempted.iter().all(|other| group < *other));
                // One that waits for a slot is passed over.
                prop_assert!(
                    before.contains(&group) || config.max_loras > 0 || passed_over.iter().all(|other| group < *other)
                );
            }
            let first = output.chunks.first().map(|chunk| chunk.group);
            prop_assert!(first == Some(0) || scheduler.running[0].is_blocked);
            prop_assert!(output.chunks.iter().all(|chunk| !scheduler.running[chunk.group].is_blocked));
            assert_within(&scheduler, &output);
            model.forward(&mut scheduler, &output);
        }
        prop_assert!(scheduler.running.is_sorted_by(|a, b| a.id < b.id));
        prop_assert!(scheduler.waiting.iter().is_sorted_by_key(urgency));
        let groups = scheduler.running.iter().chain(&scheduler.waiting);
        prop_assert!(has_priorities || config.max_loras > 0 || groups.is_sorted_by_key(urgency));
        let tables = scheduler.running.iter().flat_map(|group| &group.sequences).flat_map(|sequence| &sequence.tables);
        let cross = scheduler.running.iter().flat_map(|group| &group.encoder_input).flat_map(|input| &input.blocks);
        let held: HashSet<u32> = tables.flat_map(|table| &table.blocks).chain(cross).copied().collect();
        prop_assert!(held.len() == scheduler.blocks.pool.used() && held.iter().all(|block| *block < config.blocks));
        assert_slots_add_up(&scheduler);

        let has_drafts = scheduler.running.iter().any(|group| !group.sequences[0].drafts.is_empty());
        queued = (looks_ahead.bool() && !has_drafts && scheduler.can_schedule_ahead()).then(|| {
            let preemptions = scheduler.preemptions;
            let next = scheduler.schedule(prefill_tokens);
            assert!(next.blocks_to_copy.is_empty() && scheduler.preemptions == preemptions);
            for chunk in &next.chunks {
                let SequenceGroup { sequences, request, .. } = &scheduler.running[chunk.group];
                let tokens = &sequences[chunk.sequence].tokens[chunk.positions.clone()];
                // A placeholder is the only token of its chunk, and never a request's last.
                assert!(!tokens.contains(&PLACEHOLDER) || (tokens.len() == 1 && request.tokens_left > 1));
            }
            next
        });
        model.sample(&mut scheduler);
        queued = queued.filter(|next| !(next.chunks.is_empty() && next.encoder_inputs.is_empty()));
        if let Some(next) = &queued {
            assert_within(&scheduler, next);
            model.forward(&mut scheduler, next);
        }
        for SequenceGroup { request, .. } in scheduler.running.iter().filter(|group| group.request.tokens_left == 0) {
            let expected = 0..if request.prompt_logprobs { request.prompt.len() - 1 } else { 0 };
            prop_assert!(expected.eq(request.scored.iter().copied()));
        }
        scheduler.remove(|request| request.tokens_left == 0 || (step == 10 && request.id == cancelled));
    }
    prop_assert_eq!(scheduler.blocks.pool.used(), 0);
    assert_slots_add_up(&scheduler);
    prop_assert!(scheduler.states.iter().all(|states| states.pins() == 0));
    Ok(())
}
