//! More adapters than slots.

use super::*;

fn with_slots(max_loras: usize) -> (Scheduler<Request>, Model) {
    let (Scheduler { config, .. }, model) = with_groups(&[Full]);
    (Scheduler::new(SchedulerConfig { max_loras, ..config }), model)
}

fn request(id: usize, lora: Option<u64>, tokens_left: usize) -> Request {
    Request { id, lora, tokens_left, ..Request::plain(vec![1; 20]) }
}

fn running_after_a_step(scheduler: &mut Scheduler<Request>, model: &mut Model) -> Vec<usize> {
    scheduler.remove(|request| request.tokens_left == 0);
    model.step(scheduler, 256);
    scheduler.running.iter().map(|group| group.request.id).collect()
}

#[test]
fn an_adapter_that_waits_closes_one_slot_and_holds_up_nobody_else() {
    let (mut scheduler, mut model) = with_slots(2);
    let arrivals = [(Some(1), 2), (Some(2), 9), (Some(3), 1), (Some(1), 9), (Some(2), 9), (None, 9)];
    for (id, (lora, tokens)) in arrivals.into_iter().enumerate() {
        request(id, lora, tokens).join(&mut scheduler);
    }
    // The second with the same prompt and adapter waits a step for the first one's block.
    let steps = [(); 4].map(|()| running_after_a_step(&mut scheduler, &mut model));
    assert_eq!(steps, [&[0, 1, 4][..], &[0, 1, 4, 5], &[1, 4, 5, 2], &[1, 4, 5, 3]]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..shardwright_tests::fuzz::seeded() })]

    #[test]
    fn no_stream_of_other_requests_starves_one(
        slots in 1..4usize, busy in 1..6u64, arrival in 0..20usize, seed: u64,
    ) {
        const LONGEST: usize = 6;
        let ((mut scheduler, mut model), mut random) = (with_slots(slots), fastrand::Rng::with_seed(seed));
        let mut deadline = usize::MAX;
        for step in 0.. {
            if step == arrival {
                // At worst, all who came before it run one after another.
                deadline = step + (LONGEST + 1) * (scheduler.waiting.len() + 2);
                request(1, Some(busy), 1).join(&mut scheduler);
            }
            request(0, Some(random.u64(..busy)), random.usize(2..=LONGEST)).join(&mut scheduler);
            if running_after_a_step(&mut scheduler, &mut model).contains(&1) {
                break;
            }
            prop_assert!(step < deadline);
        }
    }
}
