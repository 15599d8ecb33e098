//! With a step in flight for each pipeline stage.

use std::collections::VecDeque;

use super::*;

/// Launches and lands steps as the engine does.
struct Pipeline {
    scheduler: Scheduler<Request>,
    model: Model,
    /// For each chunk of each step: its group's id, its rows of logits, and whether it gets a token.
    in_flight: VecDeque<Vec<(u64, usize, bool)>>,
}

impl Pipeline {
    fn new(config: SchedulerConfig) -> Self {
        Self { scheduler: Scheduler::new(config), model: Model::new(), in_flight: VecDeque::new() }
    }

    /// Launches what there is room for, and returns the lengths of each step's chunks.
    fn fill(&mut self, prefill_tokens: usize) -> Vec<Vec<usize>> {
        let (Self { scheduler, model, in_flight }, mut steps) = (self, Vec::new());
        while in_flight.len() < scheduler.config.stages {
            let output = scheduler.schedule(prefill_tokens);
            assert!(scheduler.waiting.iter().all(|group| group.rows_in_flight == 0));
            if output.chunks.is_empty() && output.encoder_inputs.is_empty() {
                assert!(output.blocks_to_copy.is_empty());
                break;
            }
            assert_within(scheduler, &output);
            let tokens = |chunk: &Chunk| &scheduler.running[chunk.group].sequences[chunk.sequence].tokens;
            assert!(output.chunks.iter().all(|chunk| !tokens(chunk).contains(&PLACEHOLDER)));
            let is_last = Vec::from_iter(output.chunks.iter().map(|chunk| chunk.positions.end == tokens(chunk).len()));
            model.forward(scheduler, &output);
            let launch = |(chunk, is_last): (&Chunk, bool)| {
                scheduler.running[chunk.group].rows_in_flight += chunk.logits;
                (scheduler.running[chunk.group].id, chunk.logits, is_last)
            };
            in_flight.push_back(output.chunks.iter().zip(is_last).map(launch).collect());
            steps.push(output.chunks.iter().map(|chunk| chunk.positions.len()).collect());
        }
        steps
    }

    fn land(&mut self) {
        for (id, rows, is_last) in self.in_flight.pop_front().unwrap_or_default() {
            let Some(index) = self.scheduler.running.iter().position(|group| group.id == id) else { continue };
            self.scheduler.running[index].rows_in_flight -= rows;
            if is_last {
                self.model.sample_group(&mut self.scheduler, index);
            }
        }
    }
}

fn with_stages(stages: usize) -> Pipeline {
    Pipeline::new(SchedulerConfig { stages, ..with_groups(&[Full]).0.config })
}

#[test]
fn the_chunks_of_a_prompt_follow_each_other_and_its_next_token_is_waited_for() {
    let mut pipeline = with_stages(4);
    Request::plain(vec![1; 600]).join(&mut pipeline.scheduler);
    assert_eq!(pipeline.fill(256), [[256], [256], [88]]);
    (0..2).for_each(|_| pipeline.land());
    assert!(pipeline.fill(256).is_empty());
    pipeline.land();
    assert_eq!(pipeline.fill(256), [[1]]);
}

#[test]
fn decodes_are_divided_evenly_between_the_stages() {
    let mut pipeline = with_stages(3);
    (0..8).for_each(|token| Request::plain(vec![token; 3]).join(&mut pipeline.scheduler));
    assert_eq!(pipeline.fill(256), [[3; 8]]);
    let mut next_sizes = || {
        pipeline.land();
        Vec::from_iter(pipeline.fill(256).iter().map(Vec::len))
    };
    assert_eq!([(); 4].map(|()| next_sizes()), [&[3, 3, 2][..], &[3], &[3], &[2]]);
}

proptest! {
    #![proptest_config(shardwright_tests::fuzz::seeded())]

    #[test]
    fn every_request_finishes_and_reads_only_what_its_own_tokens_made(
        requests in prop::collection::vec(requests(), 1..8), config in configs(), stages in 2..5usize,
        prefill_tokens in 1..50usize, cancelled in 0..15usize, kind in 0..3, spare_slots in 1..6u32,
    ) {
        let (has_encoder, is_hybrid) = (kind == 1, kind == 2);
        let state_slots = if is_hybrid { config.max_batch_sequences as u32 + spare_slots } else { 0 };
        let config = SchedulerConfig { stages, state_slots, ..config };
        let (mut pipeline, mut arrivals) = (Pipeline::new(config.clone()), requests.into_iter().enumerate());
        for step in 0.. {
            match arrivals.next() {
                Some((id, request)) => request.fitted(id, &config, has_encoder).join(&mut pipeline.scheduler),
                None if pipeline.scheduler.is_idle() => break,
                None => {}
            }
            pipeline.fill(prefill_tokens);
            prop_assert!(step < 20_000 && !pipeline.in_flight.is_empty(), "starved");
            pipeline.land();
            assert_slots_add_up(&pipeline.scheduler);
            pipeline.scheduler.remove(|request| request.tokens_left == 0 || (step == 10 && request.id == cancelled));
        }
        prop_assert_eq!(pipeline.scheduler.blocks.pool.used(), 0);
    }
}
