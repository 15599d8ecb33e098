//! Each kind of prefix-cache hit of a model with recurrent layers, and what its snapshots cost.

use super::{Full, Model, Request, Scheduler, SchedulerConfig, with_groups};
use crate::state_manager::StateManager;

struct Hybrid {
    scheduler: Scheduler<Request>,
    model: Model,
}

impl Hybrid {
    fn new(max_batch_sequences: usize, state_slots: u32) -> Self {
        let (plain, model) = with_groups(&[Full]);
        let config = SchedulerConfig { max_batch_sequences, state_slots, ..plain.config };
        Self { scheduler: Scheduler::new(config), model }
    }

    fn add(&mut self, prompt: &[u32], tokens_left: usize) {
        Request { tokens_left, ..Request::plain(prompt.to_vec()) }.join(&mut self.scheduler);
    }

    fn step(&mut self) -> Vec<usize> {
        self.scheduler.remove(|request| request.tokens_left == 0);
        self.model.step(&mut self.scheduler, 256)
    }

    /// Runs a request until it ends. Returns its hit, and all its tokens.
    fn run(&mut self, prompt: &[u32], tokens: usize) -> (usize, Vec<u32>) {
        self.add(prompt, tokens);
        let first = *self.step().last().unwrap();
        let hit = self.scheduler.running.last().unwrap().sequences[0].computed - first;
        while self.scheduler.running.last().unwrap().request.tokens_left > 0 {
            self.step();
        }
        (hit, self.scheduler.running.last().unwrap().sequences[0].tokens.clone())
    }
}

/// Runs of equal tokens: each token, and how many.
fn runs(runs: &[(u32, usize)]) -> Vec<u32> {
    runs.iter().flat_map(|&(token, count)| vec![token; count]).collect()
}

#[test]
fn a_prompt_that_comes_again_starts_at_the_last_border_before_its_final_token() {
    for (length, hit) in [(16, 0), (17, 16), (64, 48), (70, 64), (600, 592)] {
        // With one spare slot, the snapshots of decoding must leave the prompt's alone.
        let mut hybrid = Hybrid::new(1, 2);
        assert_eq!([(); 3].map(|()| hybrid.run(&vec![5; length], 40).0), [0, hit, hit]);
    }
}

#[test]
fn the_next_turn_hits_whether_or_not_it_keeps_the_answer() {
    // A slot for the sequence, the prompt's snapshot, the latest of decoding, and one that must not be evicted.
    let mut hybrid = Hybrid::new(1, 4);
    hybrid.run(&[9; 20], 1);
    let (_, with_answer) = hybrid.run(&[5; 70], 100);
    assert_eq!(hybrid.run(&[9; 20], 1).0, 16);
    assert_eq!(hybrid.run(&[&with_answer[..], &[6; 3]].concat(), 1).0, 160);
    assert_eq!(hybrid.run(&runs(&[(5, 70), (6, 30)]), 1).0, 64);
}

#[test]
fn a_step_past_the_end_token_leaves_the_last_snapshot_in_place() {
    let mut hybrid = Hybrid::new(1, 4);
    hybrid.add(&[5; 20], 99);
    while hybrid.scheduler.running.first().is_none_or(|group| group.sequences[0].computed < 47) {
        hybrid.step();
    }
    // The 48th token turns out to be the end, when its step has been queued.
    let Hybrid { scheduler, model } = &mut hybrid;
    let queued = scheduler.schedule(256);
    scheduler.running[0].request.tokens_left = 0;
    model.forward(scheduler, &queued);
    let without_end_token = [&scheduler.running[0].sequences[0].tokens[..47], &[6; 5]].concat();
    assert_eq!(hybrid.run(&without_end_token, 1).0, 32);
}

#[test]
fn equal_prompts_that_come_together_are_computed_once_even_if_they_fill_the_batch() {
    let mut hybrid = Hybrid::new(4, 5);
    (0..4).for_each(|_| hybrid.add(&[5; 67], 9));
    assert_eq!([(); 3].map(|()| hybrid.step()), [vec![64], vec![3; 4], vec![1; 4]]);
}

#[test]
fn different_prompts_share_their_steps_and_take_only_one_more() {
    let mut hybrid = Hybrid::new(4, 8);
    [(5, 67), (6, 10), (7, 40)].into_iter().for_each(|run| hybrid.add(&runs(&[run]), 9));
    assert_eq!([(); 3].map(|()| hybrid.step()), [[64, 10, 32], [3, 1, 8], [1, 1, 1]]);
}

#[test]
fn the_third_request_with_a_system_prompt_hits_it() {
    let prompts = [6, 7, 8].map(|token| runs(&[(5, 50), (token, 40)]));
    let mut one_by_one = Hybrid::new(4, 8);
    assert_eq!(prompts.each_ref().map(|prompt| one_by_one.run(prompt, 20).0), [0, 0, 48]);

    // The second does not wait for the first, which leaves no snapshot that it could use.
    let mut together = Hybrid::new(4, 8);
    prompts.iter().for_each(|prompt| together.add(prompt, 9));
    assert_eq!([(); 3].map(|()| together.step()), [vec![80, 48], vec![10, 32, 32], vec![1, 10, 10]]);
}

#[test]
fn a_system_prompt_that_is_in_use_outlasts_the_snapshots_of_other_requests() {
    let mut hybrid = Hybrid::new(3, 4);
    [6, 7].into_iter().for_each(|token| hybrid.add(&runs(&[(5, 50), (token, 40)]), 400));
    (0..3).for_each(|_| drop(hybrid.step()));
    (10..14).for_each(|token| drop(hybrid.run(&[token; 40], 40)));
    assert_eq!(hybrid.run(&runs(&[(5, 50), (8, 40)]), 1).0, 48);
}

#[test]
fn the_snapshot_that_is_longest_unused_is_evicted_first() {
    let mut hybrid = Hybrid::new(1, 3);
    let hits = [5, 6, 5, 7, 5, 6].map(|token| hybrid.run(&[token; 20], 1).0);
    assert_eq!(hits, [0, 0, 16, 0, 16, 0]);
}

#[test]
fn a_preempted_sequence_resumes_from_its_last_border() {
    // One is preempted while it decodes, and one within its prompt.
    for (prompt, steps, resumed) in [(20, 40, 48..59), (900, 2, 480..720)] {
        let mut hybrid = Hybrid::new(1, 3);
        hybrid.scheduler.config.max_batch_tokens = 250;
        hybrid.add(&vec![5; prompt], 99);
        (0..steps).for_each(|_| drop(hybrid.step()));
        hybrid.scheduler.preempt(0, &mut Vec::new());
        let output = hybrid.scheduler.schedule(256);
        assert_eq!(output.chunks[0].positions, resumed);
        hybrid.model.forward(&mut hybrid.scheduler, &output);
    }
}

#[test]
fn a_search_as_wide_as_the_batch_copies_only_the_states_of_second_children() {
    let mut hybrid = Hybrid::new(4, 5);
    Request { width: 4, ..Request::plain(vec![5; 20]) }.join(&mut hybrid.scheduler);
    assert_eq!([(); 3].map(|()| hybrid.step()), [vec![16], vec![4], vec![1; 4]]);
    for (parents, copies) in [([3, 2, 1, 0], 0), ([2, 2, 0, 2], 2)] {
        let Hybrid { scheduler, model } = &mut hybrid;
        let output = scheduler.schedule(256);
        model.forward(scheduler, &output);
        scheduler.fork(0, &Vec::from_iter(parents.into_iter().zip(0..)));
        assert_eq!(scheduler.states.as_ref().unwrap().copies.len(), copies);
    }
    assert_eq!(hybrid.step(), [1; 4]);
}

#[test]
fn blocked_sequences_keep_their_slots_and_others_wait_for_one() {
    let mut hybrid = Hybrid::new(2, 3);
    for token in 5..9 {
        hybrid.add(&[token; 3], 9);
        assert_eq!(hybrid.step().len(), usize::from(token < 8));
        hybrid.scheduler.running.iter_mut().for_each(|group| group.is_blocked = true);
    }
}

#[test]
fn the_longest_search_has_room_to_resume_without_its_snapshots() {
    let config = SchedulerConfig { max_batch_tokens: 128, blocks: 35, ..Hybrid::new(3, 4).scheduler.config };
    let longest = config.max_length(0, 320, 3);
    let (mut scheduler, mut model) = (Scheduler::new(config), Model::new());
    Request { width: 3, ..Request::plain(vec![5; 320]) }.join(&mut scheduler);
    let mut compute = |scheduler: &mut Scheduler<Request>| {
        let preemptions = scheduler.preemptions;
        while !scheduler.running.first().is_some_and(|group| group.awaits_fork()) {
            let output = scheduler.schedule(256);
            assert_eq!(scheduler.preemptions, preemptions);
            model.forward(scheduler, &output);
        }
    };
    // The first two beams share one block more than the third, which therefore computes the prompt again.
    for length in 320..longest {
        compute(&mut scheduler);
        let parents = match length {
            320 => [0, 0, 0],
            321..=336 => [0, 0, 2],
            _ => [0, 1, 2],
        };
        scheduler.fork(0, &Vec::from_iter(parents.into_iter().zip(0..)));
    }
    scheduler.preempt(0, &mut Vec::new());
    scheduler.states = Some(StateManager::new(4));
    compute(&mut scheduler);
}
