//! Locally typical sampling, as transformers' `TypicalLogitsWarper` does it after top-k and top-p.
//!
//! A token is the more typical the closer its surprisal is to the entropy, which is to say its logit to the expected
//! logit. It is kept if the closer tokens together hold less than `typical_p` of the mass. The logits stay on the
//! devices, and nothing is sorted: each round asks for sums over some ranges of them, for all rows at once.

use anyhow::Result;
use shardwright_kernels::{Candidate, LogitRange, RangeSummary};

/// So many temperatures below the largest logit, a whole vocabulary's mass is lost in rounding.
const NEGLIGIBLE: f32 = 32.0;
/// Each round of the search for the nucleus tries so many floors.
const PROBES: usize = 3;

pub struct TypicalRow {
    /// The tokens that top-k and min-p leave.
    pub range: LogitRange,
    pub top_p: f32,
    pub typical_p: f32,
}

/// A token for each row, or none if its range is empty.
pub fn sample(
    rows: &[TypicalRow],
    summarize: impl Fn(Vec<LogitRange>) -> Result<Vec<RangeSummary>>,
) -> Result<Vec<Option<Candidate>>> {
    let mut searches = Vec::from_iter(rows.iter().map(Search::new));
    loop {
        let asked = Vec::from_iter(searches.iter().map(Search::ranges));
        if asked.iter().all(Vec::is_empty) {
            return Ok(searches.into_iter().map(|search| search.candidate).collect());
        }
        let mut summaries = summarize(asked.concat())?.into_iter();
        for (search, ranges) in searches.iter_mut().zip(asked) {
            ranges.into_iter().zip(&mut summaries).for_each(|(range, summary)| search.learn(range, summary));
        }
    }
}

struct Search {
    /// It narrows, and always holds every token that may be chosen.
    range: LogitRange,
    top_p: f32,
    typical_p: f32,
    stage: Stage,
    candidate: Option<Candidate>,
}

#[derive(Clone, Copy)]
enum Stage {
    /// Measures the mass, of which top-p takes a share.
    Total,
    /// The entropy is that of the nucleus, so its edge must be found. The smallest logit in it is from `low` to `high`.
    Nucleus {
        mass: f32,
        low: f32,
        high: f32,
    },
    FirstDraw,
    /// Rejection sampling, as for top-p: the range is the tokens that are closer to `mean` than the candidate is.
    Testing {
        mean: f32,
        mass: f32,
    },
    Settled,
}

impl Search {
    fn new(&TypicalRow { range, top_p, typical_p }: &TypicalRow) -> Self {
        let floor = range.floor.max((range.max - NEGLIGIBLE * range.temperature).next_down());
        let stage = if top_p < 1.0 { Stage::Total } else { Stage::FirstDraw };
        Self { range: LogitRange { floor, draws: 0, ..range }, top_p, typical_p, stage, candidate: None }
    }

    fn ranges(&self) -> Vec<LogitRange> {
        match self.stage {
            Stage::Total => vec![self.range],
            Stage::Nucleus { low, high, .. } => {
                let floors = (1..=PROBES).map(|probe| low + (high - low) * probe as f32 / (PROBES + 1) as f32);
                // A floor that has rounded up to `high` would teach nothing.
                floors.map(|floor| LogitRange { floor: if floor < high { floor } else { low }, ..self.range }).collect()
            }
            Stage::FirstDraw | Stage::Testing { .. } => vec![LogitRange { draws: 1, ..self.range }],
            Stage::Settled => Vec::new(),
        }
    }

    fn learn(&mut self, range: LogitRange, found: RangeSummary) {
        self.stage = match self.stage {
            Stage::Total => Self::nucleus(self.top_p * found.mass, found.above_floor, range.max),
            Stage::Nucleus { mass, low, high } if found.count == 0 || found.mass < mass => {
                Self::nucleus(mass, low, high.min(found.below_floor))
            }
            Stage::Nucleus { mass, high, .. } => {
                self.range.floor = self.range.floor.max(range.floor);
                Self::nucleus(mass, found.above_floor, high)
            }
            // An earlier probe of the same round has found the edge.
            stage if range.draws == 0 => stage,
            _ if found.count == 0 => Stage::Settled,
            Stage::FirstDraw => self.test(found, range.max + found.moment / found.mass, self.typical_p * found.mass),
            Stage::Testing { mean, mass } if found.mass >= mass => self.test(found, mean, mass),
            Stage::Testing { .. } | Stage::Settled => Stage::Settled,
        }
    }

    fn nucleus(mass: f32, low: f32, high: f32) -> Stage {
        if low < high { Stage::Nucleus { mass, low, high } } else { Stage::FirstDraw }
    }

    /// Makes the drawn token the candidate. The noise never changes, so the outcome is that of one draw from the
    /// typical tokens alone.
    fn test(&mut self, RangeSummary { count, logit, token, .. }: RangeSummary, mean: f32, mass: f32) -> Stage {
        let mirrored = mean + (mean - logit);
        self.range.floor = self.range.floor.max(logit.min(mirrored));
        self.range.ceiling = self.range.ceiling.min(logit.max(mirrored));
        self.candidate = Some(Candidate { logit, token });
        if count == 1 { Stage::Settled } else { Stage::Testing { mean, mass } }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};
    use std::collections::BTreeSet;

    use shardwright_kernels::Element::{F32, U32};
    use shardwright_kernels::cpu::Cpu;
    use shardwright_kernels::{Bytes, Device, Dtype, Op, Region, SummarizeLogits, Tensor, single_rank};

    use super::*;

    /// The tokens of so many draws, by the real op, and the rounds that they took.
    fn drawn(logits: &[f32], draws: u64, temperature: f32, top_p: f32, typical_p: f32) -> (Vec<u32>, usize) {
        let mut cpu = Cpu::new(Dtype::Bf16, 1, single_rank()).unwrap();
        cpu.allocate(Bytes::mib(3)).unwrap();
        cpu.write(0, &F32.encode(logits)).unwrap();
        let (cpu, rounds) = (RefCell::new(cpu), Cell::new(0));
        let tensor = |mib: u64, rows, columns, element| {
            Tensor::new(Region { offset: mib << 20, bytes: 1 << 20 }, rows, columns, element)
        };
        let summarize = |asked: Vec<LogitRange>| {
            let (ranges, summaries) = (tensor(1, asked.len(), 8, U32)?, tensor(2, asked.len(), 8, U32)?);
            let (mut cpu, mut found) = (cpu.borrow_mut(), bytemuck::zeroed_vec(asked.len()));
            let logits = tensor(0, 1, logits.len(), F32)?;
            cpu.write(ranges.offset, bytemuck::cast_slice(&asked))?;
            cpu.run(Op::SummarizeLogits(SummarizeLogits { logits, first_token: 0, ranges, summaries }))?;
            cpu.read(summaries.offset, bytemuck::cast_slice_mut(&mut found))?;
            rounds.set(rounds.get() + 1);
            Ok(found)
        };
        let (max, mut random) = (logits.iter().copied().fold(f32::MIN, f32::max), fastrand::Rng::with_seed(1));
        let (floor, ceiling) = (f32::NEG_INFINITY, f32::INFINITY);
        let range = |_| LogitRange { key: random.u64(..), row: 0, floor, ceiling, max, temperature, draws: 0 };
        let rows = Vec::from_iter((0..draws).map(range).map(|range| TypicalRow { range, top_p, typical_p }));
        (sample(&rows, summarize).unwrap().into_iter().map(|token| token.unwrap().token).collect(), rounds.get())
    }

    /// The expected tokens are what transformers 5.27's temperature, top-p and typical warpers leave, in that order.
    #[test]
    fn draws_follow_the_distribution_that_transformers_leaves() {
        let logits: [f32; 12] = [1.3, 3.0, 0.2, 2.1, -0.6, 1.9, 0.9, 2.1, -1.4, 0.5, 1.6, -0.1];
        let cases: [(f32, f32, f32, &[u32]); 9] = [
            (1.0, 1.0, 0.95, &[0, 1, 3, 5, 6, 7, 9, 10]),
            (0.8, 0.95, 0.95, &[0, 1, 3, 5, 7, 10]),
            (1.0, 1.0, 0.5, &[0, 3, 5, 7, 10]),
            (1.0, 1.0, 0.01, &[3, 7]),
            (2.0, 1.0, 0.3, &[0, 3, 5, 7, 10]),
            (0.5, 1.0, 0.6, &[1]),
            (1.0, 0.8, 0.5, &[1, 3, 5, 7]),
            (2.0, 0.7, 0.4, &[3, 5, 7]),
            (1.0, 0.01, 0.5, &[1]),
        ];
        for (temperature, top_p, typical_p, kept) in cases {
            let (tokens, _) = drawn(&logits, 4000, temperature, top_p, typical_p);
            assert!(BTreeSet::from_iter(&tokens).into_iter().eq(kept), "{temperature} {top_p} {typical_p}");
            let weight = |token: &u32| (logits[*token as usize] / temperature).exp();
            for token in kept {
                let share = tokens.iter().filter(|other| *other == token).count() as f32 / 4000.0;
                assert!((share - weight(token) / kept.iter().map(weight).sum::<f32>()).abs() < 0.03);
            }
        }
    }

    #[test]
    fn a_large_vocabulary_takes_few_rounds_however_flat_it_is() {
        let mut random = fastrand::Rng::with_seed(2);
        for spread in [0.0, 1.0, 10.0, 40.0] {
            let logits = Vec::from_iter((0..128_000).map(|_| spread * (random.f32() + random.f32())));
            assert!(drawn(&logits, 1, 0.8, 1.0, 0.95).1 <= 3);
            assert!(drawn(&logits, 1, 0.8, 0.95, 0.95).1 <= 14);
        }
    }
}
