//! The cases for the ops that work on a rank's part of the vocabulary: the embedding, and those on logits.

use std::array::from_fn;
use std::iter::repeat_with;

use bytemuck::Zeroable;

use crate::Element::{F32, U32};
use crate::check::fixture::Fixture;
use crate::{
    ApplyPenalties, ApplyTokenBitmask, Candidate, Embedding, FUTURE_TOKEN, GatheredSamples, LogitEdit, LogitRange, Op,
    RangeSummary, Result, Sample, SampleRequest, SampleResult, SummarizeLogits, TopLogits, TopP,
};

/// Stands for the rank's first row of the vocabulary.
const FIRST_TOKEN: u32 = 7;

pub fn embed(fixture: &mut Fixture) -> Result<Vec<f32>> {
    fixture.both_widths(300, |fixture, width| {
        let (count, rows) = (1 + fixture.size(20), fixture.size(70) as u32);
        // Some tokens lie on either side of this rank's rows.
        let mut tokens: Vec<u32> = repeat_with(|| fixture.random.u32(..rows + 2 * FIRST_TOKEN)).take(count).collect();
        tokens[0] = FIRST_TOKEN + rows - 1;
        // Three ranks have drawn for two rows, in two parts each, and with ties.
        tokens[1] = FUTURE_TOKEN + 1;
        let mut result = || {
            let (score, token) = (f32::from(fixture.random.u8(..3)), FIRST_TOKEN + fixture.random.u32(..rows));
            SampleResult { score, token, ..SampleResult::zeroed() }
        };
        let results: [[SampleResult; 4]; 3] = from_fn(|_| from_fn(|_| result()));
        let (drawn, activation_dtype) =
            (GatheredSamples { results: fixture.records(&results)?, parts: 2 }, fixture.device.activation_dtype());
        let (tokens, table) = (fixture.indices(&tokens)?, fixture.packed(rows as usize, width)?);
        let mut into = |element, scale, accumulates| {
            let output = fixture.tensor(count, width, element)?;
            fixture.result(
                Op::EmbeddingOfSampled(
                    Embedding { tokens, table, first_token: FIRST_TOKEN, scale, accumulates, output },
                    drawn,
                ),
                &[output],
            )
        };
        Ok([into(F32, 1.5, true)?, into(activation_dtype, 2.0, false)?].concat())
    })
}

pub fn edit_and_mask(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let width = fixture.size(600);
    let logits = fixture.scaled(3, width, F32, 6.0)?;
    let edit = |token: u32| LogitEdit { row: token % 3, token, penalty: 1.5, bias: token as f32 / 64.0 - 2.0 };
    let edits = fixture.records(&(0..width as u32 + 2 * FIRST_TOKEN).map(edit).collect::<Vec<_>>())?;
    fixture.device.run(Op::ApplyPenalties(ApplyPenalties { logits, first_token: FIRST_TOKEN, edits }))?;

    let allowed = fixture.place(3, width.div_ceil(32), U32)?;
    let words: Vec<u32> = repeat_with(|| fixture.random.u32(..)).take(allowed.count()).collect();
    fixture.device.write(allowed.offset, bytemuck::cast_slice(&words))?;
    fixture.result(Op::ApplyTokenBitmask(ApplyTokenBitmask { logits, allowed }), &[logits])
}

/// The logits take few values, so there are many ties.
pub fn top(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let width = fixture.size(2500);
    let (logits, output) = (fixture.scaled(2, width, F32, 6.0)?, fixture.place(2, 2 * width.min(12), U32)?);
    fixture.device.run(Op::TopLogits(TopLogits { logits, first_token: FIRST_TOKEN, output }))?;
    Ok(fixture.read_records(output)?.iter().flat_map(|best: &Candidate| [best.logit, best.token as f32]).collect())
}

pub fn sample(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let width = fixture.size(4000);
    let wanted =
        [(0.0, f32::NEG_INFINITY), (1.0, f32::NEG_INFINITY), (0.6, 2.0), (2.0, 100.0)].map(|(temperature, floor)| {
            let mut request = SampleRequest::new(fixture.random.u64(..), temperature, floor);
            request.target = fixture.random.u32(..width as u32 + 2 * FIRST_TOKEN);
            request
        });
    let (logits, requests) = (fixture.scaled(wanted.len(), width, F32, 6.0)?, fixture.records(&wanted)?);
    let results = fixture.records(&vec![SampleResult::zeroed(); wanted.len() * Sample::parts(width)])?;
    fixture.device.run(Op::Sample(Sample { logits, first_token: FIRST_TOKEN, requests, results }))?;
    let numbers = |r: &SampleResult| [r.min, r.max, r.total, r.mass, r.score, r.logit, r.target_logit, r.token as f32];
    Ok(fixture.read_records(results)?.iter().flat_map(numbers).collect())
}

/// One device acts as two ranks, each with half of every row.
pub fn top_p(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let wanted = [(0.0, 0.5), (1.0, 1.0), (1.0, 0.0), (0.7, 0.2), (1.0, 0.5), (2.0, 0.6), (3.0, 0.9)].map(
        |(temperature, top_p)| SampleRequest {
            top_p,
            ..SampleRequest::new(fixture.random.u64(..), temperature, f32::NEG_INFINITY)
        },
    );
    let (rows, width, requests) = (wanted.len(), 2 + fixture.size(100), fixture.records(&wanted)?);
    let halves = [fixture.scaled(rows, width, F32, 3.0)?, fixture.scaled(rows, width, F32, 3.0)?];
    let draws = GatheredSamples { results: fixture.records(&[[SampleResult::zeroed(); 16]; 2])?, parts: 2 };
    for _ in 0..4 {
        for (rank, logits) in halves.into_iter().enumerate() {
            let (first_token, results) = ((rank * width) as u32, draws.of_rank(rank, rows)?);
            fixture.device.run(Op::Sample(Sample { logits, first_token, requests, results }))?;
        }
        fixture.device.run(Op::TopP(TopP { requests, draws }))?;
    }
    let (results, requests) = (fixture.read_records(draws.results)?, fixture.read_records(requests)?);
    let found = results.iter().flat_map(|r: &SampleResult| [r.score, r.logit, r.token as f32]);
    Ok(found.chain(requests.iter().flat_map(|r: &SampleRequest| [r.floor, r.top_p, r.stage as f32])).collect())
}

/// Some logits equal a bound, and the last range is empty.
pub fn summarize_logits(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let width = fixture.size(2500);
    let bounds =
        [(1, f32::NEG_INFINITY, f32::INFINITY, 1), (0, -3.0, 3.0, 1), (1, 1.5, f32::INFINITY, 0), (0, 7.0, 8.0, 1)];
    let wanted = bounds.map(|(row, floor, ceiling, draws)| LogitRange {
        key: fixture.random.u64(..),
        row,
        floor,
        ceiling,
        max: 6.0,
        temperature: 0.8,
        draws,
    });
    let (logits, ranges) = (fixture.scaled(2, width, F32, 6.0)?, fixture.records(&wanted)?);
    let summaries = fixture.records(&wanted.map(|_| RangeSummary::zeroed()))?;
    fixture.device.run(Op::SummarizeLogits(SummarizeLogits { logits, first_token: FIRST_TOKEN, ranges, summaries }))?;
    let numbers = |s: &RangeSummary| {
        [s.count as f32, s.mass, s.moment, s.above_floor, s.below_floor, s.score, s.logit, s.token as f32]
    };
    Ok(fixture.read_records(summaries)?.iter().flat_map(numbers).collect())
}
