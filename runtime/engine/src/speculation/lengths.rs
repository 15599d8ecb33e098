//! Chooses how many tokens to draft for each sequence: as many as give the step the most tokens for its time.

use super::costs::StepCosts;

/// The estimates are rough, so speculation must promise to be this many times as fast.
const LEAST_GAIN: f64 = 1.03;

/// A sequence that could speculate.
#[derive(Debug, Default)]
pub struct Candidate {
    /// For each token that could be drafted, the chance that it is accepted. It does not rise.
    pub survival: Vec<f32>,
    /// The tokens that a draft model must take in before it can draft.
    pub lag: usize,
    /// The steps over which that could pay off.
    pub horizon: usize,
}

pub struct Costs {
    pub model: StepCosts,
    /// None if drafting is free.
    pub draft: Option<StepCosts>,
}

impl Costs {
    /// False if a step of so many sequences would gain nothing even if every draft token were right.
    pub fn could_gain(&self, sequences: usize, spare_rows: usize) -> bool {
        let speed = |rows: usize| rows as f64 / self.model.seconds(rows);
        (1..=spare_rows).any(|drafts| speed(sequences + drafts) > LEAST_GAIN * speed(sequences))
    }

    /// Of one pass of the draft.
    fn drafting(&self, rows: usize) -> f64 {
        self.draft.as_ref().filter(|_| rows > 0).map_or(0.0, |draft| draft.seconds(rows))
    }
}

/// A length for each of `candidates`, in a step of so many `sequences`. Without `costs`, all rows are used.
pub fn choose(candidates: &[Candidate], sequences: usize, spare_rows: usize, costs: Option<&Costs>) -> Vec<usize> {
    // The likeliest first. The sort is stable, so a sequence's tokens stay in their order.
    let of_one = |(index, own): (usize, &Candidate)| Vec::from_iter(own.survival.iter().map(|chance| (*chance, index)));
    let mut tokens = Vec::from_iter(candidates.iter().enumerate().flat_map(of_one));
    tokens.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    tokens.truncate(spare_rows);

    let count = costs.map_or(tokens.len(), |costs| best_count(candidates, &tokens, sequences, costs));
    let mut lengths = vec![0; candidates.len()];
    tokens[..count].iter().for_each(|(_, index)| lengths[*index] += 1);
    lengths
}

/// How many at the start of `tokens` to take.
fn best_count(candidates: &[Candidate], tokens: &[(f32, usize)], sequences: usize, costs: &Costs) -> usize {
    let (mut lengths, mut rows_of_pass) = (vec![0; candidates.len()], vec![0; tokens.len()]);
    let (mut expected, mut drafting) = (sequences as f64, 0.0);
    let mut best = (LEAST_GAIN * expected / costs.model.seconds(sequences), 0);
    for (count, &(chance, index)) in (1..).zip(tokens) {
        let (Candidate { lag, horizon, .. }, pass) = (&candidates[index], lengths[index]);
        if pass == 0 {
            drafting += costs.drafting(*lag) / (*horizon).max(1) as f64;
        }
        drafting += costs.drafting(rows_of_pass[pass] + 1) - costs.drafting(rows_of_pass[pass]);
        (lengths[index], rows_of_pass[pass], expected) =
            (pass + 1, rows_of_pass[pass] + 1, expected + f64::from(chance));
        let speed = expected / (costs.model.seconds(sequences + count) + drafting);
        if speed > best.0 {
            best = (speed, count);
        }
    }
    best.1
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::super::costs::tests::costs;
    use super::*;

    /// A model of 1.7 billion parameters on two cores, in milliseconds, and a draft of a twelfth of its size.
    fn on_a_cpu(has_draft: bool) -> Costs {
        let model = costs(&[(1, 150.0), (3, 160.0), (5, 180.0), (8, 260.0), (16, 500.0)], false);
        Costs { model, draft: has_draft.then(|| costs(&[(1, 13.0), (4, 15.0), (16, 42.0)], false)) }
    }

    fn with_rate(rate: f32) -> Candidate {
        Candidate { survival: (1..=15).map(|count| rate.powi(count)).collect(), lag: 0, horizon: 100 }
    }

    fn alone(candidate: Candidate, costs: &Costs) -> usize {
        choose(&[candidate], 1, 63, Some(costs))[0]
    }

    #[test]
    fn the_length_rises_with_the_acceptance_and_falls_with_the_cost_of_drafting() {
        assert_eq!([0.02, 0.3, 0.5, 0.999].map(|rate| alone(with_rate(rate), &on_a_cpu(false))), [0, 2, 3, 15]);
        assert_eq!([0.1, 0.3, 0.6].map(|rate| alone(with_rate(rate), &on_a_cpu(true))), [0, 1, 2]);
    }

    #[test]
    fn a_full_batch_drafts_nothing_and_a_small_one_only_for_its_likely_sequences() {
        let all = Vec::from_iter((0..16).map(|_| with_rate(0.9)));
        assert_eq!(choose(&all, 16, 48, Some(&on_a_cpu(false))), [0; 16]);
        assert!(!on_a_cpu(false).could_gain(16, 48) && on_a_cpu(false).could_gain(2, 62));
        assert_eq!(choose(&[with_rate(0.05), with_rate(0.8)], 2, 62, Some(&on_a_cpu(false))), [0, 3]);
    }

    #[test]
    fn a_draft_model_catches_up_only_if_enough_tokens_are_left() {
        let behind = |horizon| alone(Candidate { lag: 2000, horizon, ..with_rate(0.6) }, &on_a_cpu(true));
        assert_eq!([behind(20), behind(2000)], [0, 2]);
    }

    #[test]
    fn rows_that_a_graph_would_pad_are_filled() {
        let model = costs(&[(1, 5.0), (2, 5.1), (4, 5.2), (8, 5.8), (16, 9.0)], true);
        assert_eq!(alone(with_rate(0.7), &Costs { model, draft: None }), 7);
    }

    proptest! {
        #![proptest_config(shardwright_tests::fuzz::seeded())]

        #[test]
        fn the_lengths_fit_their_candidates_and_the_step(
            rates in vec((0.0..=1f32, 0..16usize), 0..8), spare_rows in 0..40usize, is_adaptive: bool,
        ) {
            let cut = |&(rate, most): &(f32, usize)| Candidate { survival: with_rate(rate).survival[..most].into(), ..with_rate(rate) };
            let candidates = Vec::from_iter(rates.iter().map(cut));
            let lengths = choose(&candidates, rates.len() + 1, spare_rows, is_adaptive.then(|| on_a_cpu(true)).as_ref());
            prop_assert!(lengths.iter().zip(&rates).all(|(length, (_, most))| length <= most));
            let (chosen, possible) = (lengths.iter().sum::<usize>(), spare_rows.min(rates.iter().map(|(_, most)| most).sum()));
            prop_assert!(chosen == possible || (is_adaptive && chosen < possible));
        }
    }
}
