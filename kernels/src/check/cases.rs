//! A case for each op: it builds inputs, runs the op, and returns every number that should agree.

use std::array::from_fn;
use std::iter::repeat_with;

use bytemuck::Zeroable;

use super::attention::{bidirectional, copy_blocks, decode, prefill, rope_and_cache};
use super::fixture::Fixture;
use crate::Element::{F32, Half, U32};
use crate::{
    Activate, Activation, AddBias, ApplyPenalties, ApplyTokenBitmask, Candidate, Embedding, ExpertMatMul, FUTURE_TOKEN,
    FusedAddLayerNorm, FusedAddRmsNorm, GatheredSamples, LogitEdit, LogitRange, MatMul, MoeSum, Op, Pool, RangeSummary,
    Result, Sample, SampleRequest, SampleResult, Sum, SummarizeLogits, Tensor, TopLogits, TopP,
};

/// The tolerance for results that differ only in the order of an f32 sum.
pub const EXACT: f32 = 1e-4;
/// The tolerance for one or two roundings to bf16, which keeps 8 bits.
pub const ROUNDED: f32 = 1.5e-2;
/// The tolerance for a sum of some hundred products of 16-bit integers.
pub const INT16: f32 = 4e-3;
/// Stands for the rank's first row of the vocabulary.
const FIRST_TOKEN: u32 = 7;

pub type Case = fn(&mut Fixture) -> Result<Vec<f32>>;

pub const CASES: [(&str, Case, f32); 24] = [
    ("embedding", embed, 0.0),
    ("RMSNorm", norm, ROUNDED),
    ("LayerNorm", layer_norm, ROUNDED),
    ("small matrix product", small_matmul, EXACT),
    ("large matrix product", large_matmul, EXACT),
    ("encoder's matrix product", encoder_matmul, INT16),
    ("RoPE", rope_and_cache, EXACT),
    ("prefill attention", prefill, ROUNDED),
    ("decode attention", decode, ROUNDED),
    ("bidirectional attention", bidirectional, ROUNDED),
    ("block copy", copy_blocks, 0.0),
    ("activation", activate, ROUNDED),
    ("bias", add_bias, 0.0),
    ("pooling", pool, EXACT),
    ("routing", route_and_combine, EXACT),
    ("small expert product", small_expert_matmul, EXACT),
    ("large expert product", large_expert_matmul, EXACT),
    ("16-bit result", narrow_results, ROUNDED),
    ("reduce", sum, 0.0),
    ("logit editing", edit_and_mask, EXACT),
    ("top-k", top, 0.0),
    ("sampling", sample, EXACT),
    ("top-p", top_p, EXACT),
    ("logit summary", summarize_logits, EXACT),
];

/// Runs a case at a width that allows vector loads, and at an odd one that does not.
fn both_widths(
    fixture: &mut Fixture,
    most: usize,
    case: fn(&mut Fixture, usize) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    let (even, ragged) = (8 * fixture.size(most / 8), fixture.size(most) | 1);
    Ok([case(fixture, even)?, case(fixture, ragged)?].concat())
}

fn embed(fixture: &mut Fixture) -> Result<Vec<f32>> {
    both_widths(fixture, 300, |fixture, width| {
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

fn norm(fixture: &mut Fixture) -> Result<Vec<f32>> {
    both_widths(fixture, 4400, |fixture, width| {
        let count = fixture.size(3) + 1;
        let (residual, plain, offset) =
            (fixture.tensor(count, width, F32)?, fixture.rms(width, 0.0)?, fixture.rms(width, 1.0)?);
        let picked = fixture.indices(&[0, count as u32 - 1])?;
        let mut results = Vec::new();
        for (parts, element, update_norm, starts_residual, rows, norm) in [
            (1, F32, None, true, None, plain),
            (3, fixture.device.activation_dtype(), None, false, None, offset),
            (2, F32, Some(offset), false, Some(picked), plain),
        ] {
            let update = fixture.tensor(parts * count, width, element)?;
            let output = fixture.activations(rows.map_or(count, Tensor::count), width)?;
            let op = FusedAddRmsNorm {
                residual,
                update,
                update_scale: 1.5,
                update_norm,
                starts_residual,
                rows,
                norm,
                output_scale: 0.75,
                output,
            };
            results.extend(fixture.result(Op::FusedAddRmsNorm(op), &[residual, output])?);
        }
        Ok(results)
    })
}

fn layer_norm(fixture: &mut Fixture) -> Result<Vec<f32>> {
    both_widths(fixture, 4400, |fixture, width| {
        let count = fixture.size(2) + 1;
        let (residual, picked) = (fixture.tensor(count, width, F32)?, fixture.indices(&[count as u32 - 1])?);
        let (weight, biases) = (fixture.vector(width)?, [Some(fixture.vector(width)?), Some(fixture.vector(width)?)]);
        let mut results = Vec::new();
        for (parts, element, [update_bias, bias], starts_residual, normalizes_residual, rows) in [
            (1, F32, [None; 2], true, false, None),
            (3, fixture.device.activation_dtype(), biases, false, true, None),
            (0, F32, biases, false, false, Some(picked)),
        ] {
            let op = FusedAddLayerNorm {
                residual,
                update: (parts > 0).then(|| fixture.tensor(parts * count, width, element)).transpose()?,
                update_scale: 1.5,
                update_bias,
                weight: (!starts_residual).then_some(weight),
                bias,
                epsilon: 0.01,
                starts_residual,
                normalizes_residual,
                rows,
                output: fixture.activations(rows.map_or(count, Tensor::count), width)?,
            };
            results.extend(fixture.result(Op::FusedAddLayerNorm(op), &[residual, op.output])?);
        }
        Ok(results)
    })
}

fn matmul(fixture: &mut Fixture, count: usize, depth: usize) -> Result<Vec<f32>> {
    let width = fixture.size(150);
    let (input, weights) = (fixture.activations(count, depth)?, fixture.packed(width, depth)?);
    let output = fixture.tensor(count, width, F32)?;
    fixture.result(Op::MatMul(MatMul::new(input, weights, output)), &[output])
}

fn small_matmul(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (few, more, deep, shallow) =
        (fixture.size(8), 8 + fixture.size(8), 1024 + 8 * fixture.size(40), 8 * fixture.size(40));
    Ok([matmul(fixture, few, deep)?, matmul(fixture, more, shallow)?].concat())
}

fn large_matmul(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (count, depth) = (16 + fixture.size(20), fixture.size(200));
    matmul(fixture, count, depth)
}

/// The first row is parallel to the first weights, which gives the largest sum that the integers can have.
fn encoder_matmul(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (count, depth, width) = (32 + fixture.size(8), fixture.size(200), 16 + fixture.size(70));
    let (input, weights) =
        (fixture.activations(count, depth)?, fixture.tensor(width, depth, Half(fixture.device.dtype()))?);
    let first = fixture.device.read_floats(weights.part(0..1))?;
    fixture.device.write(input.offset, &input.element.encode(&first))?;
    fixture.device.run(Op::Pack(weights))?;
    let output = fixture.tensor(count, width, F32)?;
    fixture.result(Op::MatMul(MatMul { allows_int16: true, ..MatMul::new(input, weights, output) }), &[output])
}

fn activate(fixture: &mut Fixture) -> Result<Vec<f32>> {
    both_widths(fixture, 1500, |fixture, width| {
        use Activation::{Gelu, GeluTanh, Relu, Silu, Tanh};
        let (count, mut results) = (fixture.size(3), Vec::new());
        let (gated, plain) = (fixture.scaled(count, 2 * width, F32, 8.0)?, fixture.scaled(count, width, F32, 4.0)?);
        let (bias, output) = (Some(fixture.vector(width)?), fixture.activations(count, width)?);
        for (activation, input, bias) in [
            (Silu, gated, None),
            (GeluTanh, gated, None),
            (Gelu, plain, bias),
            (Relu, plain, None),
            (Tanh, plain, bias),
        ] {
            let op = Activate { input, bias, activation, output_scale: 0.5, output };
            results.extend(fixture.result(Op::Activate(op), &[output])?);
        }
        Ok(results)
    })
}

fn add_bias(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let width = fixture.size(600);
    let (values, bias) = (fixture.tensor(3, width, F32)?, fixture.vector(width)?);
    fixture.result(Op::AddBias(AddBias { values, bias }), &[values])
}

fn pool(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (width, activation_dtype) = (fixture.size(600), fixture.device.activation_dtype());
    let (hidden, ranges) = (fixture.activations(12, width)?, fixture.records(&[[0u32, 1], [2, 9], [9, 12]])?);
    let mut with = |takes_max, element| {
        let output = fixture.tensor(3, width, element)?;
        fixture.result(Op::Pool(Pool { hidden, ranges, takes_max, output }), &[output])
    };
    Ok([with(false, F32)?, with(true, activation_dtype)?].concat())
}

/// Every row is different, so the sums also show which row each choice was given.
fn route_and_combine(fixture: &mut Fixture) -> Result<Vec<f32>> {
    both_widths(fixture, 40, |fixture, width| {
        let renormalises = width % 2 == 0;
        let (tokens, experts, chosen) = if renormalises {
            (70 + fixture.size(60), 3 + fixture.size(6), 2)
        } else {
            (fixture.size(6), 32 + fixture.size(100), 8)
        };
        let routing = fixture.routed(tokens, experts, chosen, renormalises)?;
        let (rows, output) = (fixture.tensor(routing.choices(), width, F32)?, fixture.tensor(tokens, width, F32)?);
        fixture.result(Op::MoeSum(MoeSum { rows, routing, output }), &[routing.topk_weights, output])
    })
}

/// Two choices to a token. One product gathers its input by token, and the next has it by choice.
fn expert_matmuls(fixture: &mut Fixture, tokens: usize, experts: usize, shapes: [[usize; 2]; 2]) -> Result<Vec<f32>> {
    let routing = fixture.routed(tokens, experts, 2, true)?;
    let mut results = Vec::new();
    for ([width, depth], gathers) in shapes.into_iter().zip([true, false]) {
        let weights = fixture.tensor(experts * width, depth, Half(fixture.device.dtype()))?;
        (0..experts).try_for_each(|expert| fixture.device.run(Op::Pack(weights.expert(expert, experts))))?;
        let input = fixture.activations(if gathers { tokens } else { routing.choices() }, depth)?;
        let gather_into = gathers.then(|| fixture.place(tokens, depth, F32)).transpose()?;
        let output = fixture.tensor(routing.choices(), width, F32)?;
        let op = ExpertMatMul { input, gather_into, weights, routing, output };
        results.extend(fixture.result(Op::ExpertMatMul(op), &[output])?);
    }
    Ok(results)
}

/// In the first product some experts get no token. In the second, most get more than eight.
fn small_expert_matmul(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let deep = [[fixture.size(40), 1024 + 8 * fixture.size(40)], [fixture.size(70), 8 * fixture.size(40)]];
    let shallow = [(); 2].map(|()| [fixture.size(40), 8 * fixture.size(20)]);
    Ok([expert_matmuls(fixture, 2, 5, deep)?, expert_matmuls(fixture, 24, 4, shallow)?].concat())
}

/// Some expert has over 64 tokens.
fn large_expert_matmul(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let shapes = [[fixture.size(100), 128 + 8 * fixture.size(12)], [128 + fixture.size(20), 8 * fixture.size(8)]];
    let tokens = 96 + fixture.size(10);
    expert_matmuls(fixture, tokens, 3, shapes)
}

/// The 16-bit outputs that a large step writes for its all-reduces.
fn narrow_results(fixture: &mut Fixture) -> Result<Vec<f32>> {
    both_widths(fixture, 70, |fixture, width| {
        let (tokens, depth) = (16 + fixture.size(20), 8 * fixture.size(20));
        let (input, weights) = (fixture.activations(tokens, depth)?, fixture.packed(width, depth)?);
        let (output, routing) = (fixture.activations(tokens, width)?, fixture.routed(tokens, 3, 2, true)?);
        let rows = fixture.tensor(routing.choices(), width, F32)?;
        let product = fixture.result(Op::MatMul(MatMul::new(input, weights, output)), &[output])?;
        Ok([product, fixture.result(Op::MoeSum(MoeSum { rows, routing, output }), &[output])?].concat())
    })
}

fn sum(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (ranks, width) = (fixture.size(8), fixture.size(700));
    let activation_dtype = fixture.device.activation_dtype();
    // The sum of two such values needs no rounding at 16 bits.
    let mut of = |ranks, element| {
        let (parts, output) = (fixture.tensor(ranks, width, element)?, fixture.tensor(1, width, element)?);
        fixture.result(Op::Sum(Sum { parts, output }), &[output])
    };
    Ok([of(ranks, F32)?, of(2, activation_dtype)?].concat())
}

fn edit_and_mask(fixture: &mut Fixture) -> Result<Vec<f32>> {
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
fn top(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let width = fixture.size(2500);
    let (logits, output) = (fixture.scaled(2, width, F32, 6.0)?, fixture.place(2, 2 * width.min(12), U32)?);
    fixture.device.run(Op::TopLogits(TopLogits { logits, first_token: FIRST_TOKEN, output }))?;
    Ok(fixture.read_records(output)?.iter().flat_map(|best: &Candidate| [best.logit, best.token as f32]).collect())
}

fn sample(fixture: &mut Fixture) -> Result<Vec<f32>> {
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
fn top_p(fixture: &mut Fixture) -> Result<Vec<f32>> {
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
fn summarize_logits(fixture: &mut Fixture) -> Result<Vec<f32>> {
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
