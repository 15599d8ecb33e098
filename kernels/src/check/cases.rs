//! A case for each op: it builds inputs, runs the op, and returns every number that should agree.

use std::array::from_fn;
use std::iter::repeat_with;
use std::num::NonZeroU32;

use bytemuck::Zeroable;
use shardwright_ops::{Activation, Region};

use super::bench::Bench;
use crate::BLOCK;
use crate::Element::{F32, Fp8, Half, U32};
use crate::{
    ActAndMul, ApplyPenalties, ApplyTokenBitmask, Candidate, CopyBlocks, Embedding, ExpertMatMul, FUTURE_TOKEN,
    FusedAddRmsNorm, GatheredSamples, LogitEdit, MatMul, MoeSum, Op, PagedAttention, Queries, Result, RopeAndCache,
    Sample, SampleRequest, SampleResult, Sum, Tensor, TopLogits, TopP,
};

/// Two orders of summation in f32.
pub const EXACT: f32 = 1e-4;
/// A rounding or two to bf16, which keeps 8 bits.
const ROUNDED: f32 = 1.5e-2;
/// Stands for the rank's first row of the vocabulary.
const FIRST_TOKEN: u32 = 7;

pub type Case = fn(&mut Bench) -> Result<Vec<f32>>;

pub const CASES: [(&str, Case, f32); 18] = [
    ("embedding", embed, 0.0),
    ("RMSNorm", norm, ROUNDED),
    ("small matrix product", small_matmul, EXACT),
    ("large matrix product", large_matmul, EXACT),
    ("RoPE", rotate, EXACT),
    ("prefill attention", prefill, ROUNDED),
    ("decode attention", decode, ROUNDED),
    ("block copy", copy_blocks, 0.0),
    ("activation", activate, ROUNDED),
    ("routing", route_and_combine, EXACT),
    ("small expert product", small_expert_matmul, EXACT),
    ("large expert product", large_expert_matmul, EXACT),
    ("16-bit result", narrow_results, ROUNDED),
    ("reduce", sum, 0.0),
    ("logit editing", edit_and_mask, EXACT),
    ("top-k", top, 0.0),
    ("sampling", sample, EXACT),
    ("top-p", nucleus, EXACT),
];

/// Kernels move wide runs where a width allows, and single values where it is ragged.
fn both_widths(bench: &mut Bench, most: usize, case: fn(&mut Bench, usize) -> Result<Vec<f32>>) -> Result<Vec<f32>> {
    let (even, ragged) = (8 * bench.size(most / 8), bench.size(most) | 1);
    Ok([case(bench, even)?, case(bench, ragged)?].concat())
}

fn embed(bench: &mut Bench) -> Result<Vec<f32>> {
    both_widths(bench, 300, |bench, width| {
        let (count, rows) = (1 + bench.size(20), bench.size(70) as u32);
        // Some tokens lie on either side of this rank's rows.
        let mut tokens: Vec<u32> = repeat_with(|| bench.random.u32(..rows + 2 * FIRST_TOKEN)).take(count).collect();
        tokens[0] = FIRST_TOKEN + rows - 1;
        // Three ranks have drawn for two rows, in two parts each, and with ties.
        tokens[1] = FUTURE_TOKEN + 1;
        let mut result = || {
            let (score, token) = (f32::from(bench.random.u8(..3)), FIRST_TOKEN + bench.random.u32(..rows));
            SampleResult { score, token, ..SampleResult::zeroed() }
        };
        let results: [[SampleResult; 4]; 3] = from_fn(|_| from_fn(|_| result()));
        let (drawn, operand) =
            (GatheredSamples { results: bench.records(&results)?, parts: 2 }, bench.device.activation_dtype());
        let (tokens, table) = (bench.indices(&tokens)?, bench.packed(rows as usize, width)?);
        let mut into = |element, scale| {
            let output = bench.tensor(count, width, element)?;
            bench.result(
                Op::EmbeddingOfSampled(Embedding { tokens, table, first_token: FIRST_TOKEN, scale, output }, drawn),
                &[output],
            )
        };
        Ok([into(F32, 1.5)?, into(operand, 2.0)?].concat())
    })
}

fn norm(bench: &mut Bench) -> Result<Vec<f32>> {
    both_widths(bench, 4400, |bench, width| {
        let count = bench.size(3) + 1;
        let (residual, plain, offset) =
            (bench.tensor(count, width, F32)?, bench.rms(width, 0.0)?, bench.rms(width, 1.0)?);
        let picked = bench.indices(&[0, count as u32 - 1])?;
        let mut results = Vec::new();
        for (parts, element, update_norm, starts_residual, rows, norm) in [
            (1, F32, None, true, None, plain),
            (3, bench.device.activation_dtype(), None, false, None, offset),
            (2, F32, Some(offset), false, Some(picked), plain),
        ] {
            let update = bench.tensor(parts * count, width, element)?;
            let output = bench.activation_dtype(rows.map_or(count, Tensor::count), width)?;
            let op = FusedAddRmsNorm {
                residual,
                update,
                update_scale: 1.5,
                update_norm,
                starts_residual,
                rows,
                norm,
                output,
            };
            results.extend(bench.result(Op::FusedAddRmsNorm(op), &[residual, output])?);
        }
        Ok(results)
    })
}

fn matmul(bench: &mut Bench, count: usize, depth: usize) -> Result<Vec<f32>> {
    let width = bench.size(150);
    let (input, weights) = (bench.activation_dtype(count, depth)?, bench.packed(width, depth)?);
    let output = bench.tensor(count, width, F32)?;
    bench.result(Op::MatMul(MatMul::new(input, weights, output)), &[output])
}

fn small_matmul(bench: &mut Bench) -> Result<Vec<f32>> {
    let (few, more, deep, shallow) = (bench.size(8), 8 + bench.size(8), 1024 + 8 * bench.size(40), 8 * bench.size(40));
    Ok([matmul(bench, few, deep)?, matmul(bench, more, shallow)?].concat())
}

fn large_matmul(bench: &mut Bench) -> Result<Vec<f32>> {
    let (count, depth) = (16 + bench.size(20), bench.size(200));
    matmul(bench, count, depth)
}

fn rotate(bench: &mut Bench) -> Result<Vec<f32>> {
    // Far positions, where a careless range reduction would show.
    let far = bench.random.u32(..131_072);
    let plain = bench.rotation(&[0..2, far..far + 3], 3)?;
    let (pairs, queries) = (plain.frequencies.columns, plain.cache.heads(plain.qkv) * plain.cache.head_dim);
    let (even, ragged) = (pairs.min(4 * bench.size(pairs.div_ceil(8))), bench.size(pairs));
    let mut results = Vec::new();
    for op in [plain, bench.with_every_option(plain, even)?, bench.with_every_option(plain, ragged)?] {
        let qkv = bench.tensor(op.qkv.rows, op.qkv.columns, F32)?;
        let rows = bench.result(Op::RopeAndCache(RopeAndCache { qkv, ..op }), &[qkv])?;
        results.extend(rows.chunks(qkv.columns).flat_map(|row| &row[..queries]));
    }
    Ok(results)
}

/// The cache's order is each device's own, so it is filled by `RopeAndCache`, which is thus checked too.
fn filled_cache(bench: &mut Bench, lengths: [usize; 3], every_option: bool) -> Result<RopeAndCache> {
    let blocks = lengths.iter().map(|length| length.div_ceil(BLOCK)).sum();
    let mut rotation = bench.rotation(&lengths.map(|length| 0..length as u32), blocks)?;
    if every_option {
        rotation = bench.with_every_option(rotation, rotation.frequencies.columns.div_ceil(2))?;
    }
    // With three bits of mantissa, a last-place difference in f32 must not decide how a key rounds. So nothing turns,
    // and only the magnitude is left, of which the products are exact.
    if rotation.cache.blocks.element == Fp8 {
        let frequencies = bench.scaled(1, rotation.frequencies.columns, F32, 0.0)?;
        rotation = RopeAndCache { frequencies, qk_norm: None, ..rotation };
    }
    bench.device.run(Op::RopeAndCache(rotation))?;
    Ok(rotation)
}

/// Attends with and without a window, and with room for splits and for none.
fn attend(bench: &mut Bench, RopeAndCache { qkv, cache, .. }: RopeAndCache, decoding: usize) -> Result<Vec<f32>> {
    let width = cache.heads(qkv) * cache.head_dim;
    // Scores this far apart make attention peaked, so that a wrong key changes the output.
    let scale = 4.0 / (cache.head_dim as f32).sqrt();
    let (narrow, wide) = (NonZeroU32::new(bench.size(20) as u32), NonZeroU32::new(100 + bench.size(30) as u32));
    let (positions, table_starts) = (bench.read_records(cache.positions)?, bench.read_records(cache.table_starts)?);
    let queries = Queries { heads: bench.heads, positions: &positions, table_starts: &table_starts, decoding };
    let region = |tensor: Tensor| Region { offset: tensor.offset, bytes: tensor.bytes() as u64 };
    let (room, spare) = (region(bench.place(1, 2048, U32)?), region(bench.tensor(12, width, F32)?));
    let mut results = Vec::new();
    let settings = [(None, Region::default()), (narrow, spare), (None, spare), (wide, spare)];
    for &(window, spare) in &settings[..if decoding == 0 { 2 } else { 4 }] {
        let (split, output) =
            (queries.split(bench.device, &[window], room, spare)?.pop(), bench.activation_dtype(qkv.rows, width)?);
        let op = PagedAttention { qkv, cache, scale, window, split, output_scale: 0.75, output };
        results.extend(bench.result(Op::PagedAttention(op), &[output])?);
    }
    Ok(results)
}

fn prefill(bench: &mut Bench) -> Result<Vec<f32>> {
    let lengths = [33 + bench.size(40), 1, bench.size(12)];
    let step = filled_cache(bench, lengths, false)?;
    attend(bench, step, 0)
}

/// Two sequences decode, and a third goes on with its long prompt in the same step.
fn decode(bench: &mut Bench) -> Result<Vec<f32>> {
    let lengths = [130 + bench.size(40), bench.size(17), 400 + bench.size(40)];
    let mut step = filled_cache(bench, lengths, true)?;
    let [first, second, third] = lengths.map(|length| length as u32);
    let starts = [0, first.div_ceil(BLOCK as u32), first.div_ceil(BLOCK as u32) + second.div_ceil(BLOCK as u32)];
    step.cache.positions = bench.indices(&[first - 1, second - 1, third - 3, third - 2, third - 1])?;
    step.cache.table_starts = bench.indices(&[0, 1, 2, 2, 2].map(|sequence| starts[sequence]))?;
    step.qkv = bench.tensor(5, step.qkv.columns, F32)?;
    attend(bench, step, 2)
}

fn copy_blocks(bench: &mut Bench) -> Result<Vec<f32>> {
    let size = 64 * bench.size(50);
    let (blocks, pairs) = (
        bench.tensor(5, size, bench.device.precision().kv_cache_element())?,
        bench.records(&[[3u32, 0], [3, 4], [1, 2]])?,
    );
    bench.result(Op::CopyBlocks(CopyBlocks { blocks, pairs }), &[blocks])
}

fn activate(bench: &mut Bench) -> Result<Vec<f32>> {
    both_widths(bench, 1500, |bench, width| {
        let count = bench.size(5);
        let (gate_up, output) = (bench.scaled(count, 2 * width, F32, 8.0)?, bench.activation_dtype(count, width)?);
        let mut with = |activation| {
            bench.result(Op::ActAndMul(ActAndMul { gate_up, activation, output_scale: 0.5, output }), &[output])
        };
        Ok([with(Activation::Silu)?, with(Activation::GeluTanh)?].concat())
    })
}

/// Every row is different, so the sums also show which row each choice was given.
fn route_and_combine(bench: &mut Bench) -> Result<Vec<f32>> {
    both_widths(bench, 40, |bench, width| {
        let renormalises = width % 2 == 0;
        let (tokens, experts, chosen) = if renormalises {
            (70 + bench.size(60), 3 + bench.size(6), 2)
        } else {
            (bench.size(6), 32 + bench.size(100), 8)
        };
        let routing = bench.routed(tokens, experts, chosen, renormalises)?;
        let (rows, output) = (bench.tensor(routing.choices(), width, F32)?, bench.tensor(tokens, width, F32)?);
        bench.result(Op::MoeSum(MoeSum { rows, routing, output }), &[routing.topk_weights, output])
    })
}

/// Two choices to a token. One product gathers its input by token, and the next has it by choice.
fn expert_matmuls(bench: &mut Bench, tokens: usize, experts: usize, shapes: [[usize; 2]; 2]) -> Result<Vec<f32>> {
    let routing = bench.routed(tokens, experts, 2, true)?;
    let mut results = Vec::new();
    for ([width, depth], gathers) in shapes.into_iter().zip([true, false]) {
        let weights = bench.tensor(experts * width, depth, Half(bench.device.dtype()))?;
        (0..experts).try_for_each(|expert| bench.device.run(Op::Pack(weights.expert(expert, experts))))?;
        let input = bench.activation_dtype(if gathers { tokens } else { routing.choices() }, depth)?;
        let gather_into = gathers.then(|| bench.place(tokens, depth, F32)).transpose()?;
        let output = bench.tensor(routing.choices(), width, F32)?;
        let op = ExpertMatMul { input, gather_into, weights, routing, output };
        results.extend(bench.result(Op::ExpertMatMul(op), &[output])?);
    }
    Ok(results)
}

/// First some experts go without a token, and then most have over eight.
fn small_expert_matmul(bench: &mut Bench) -> Result<Vec<f32>> {
    let deep = [[bench.size(40), 1024 + 8 * bench.size(40)], [bench.size(70), 8 * bench.size(40)]];
    let shallow = [(); 2].map(|()| [bench.size(40), 8 * bench.size(20)]);
    Ok([expert_matmuls(bench, 2, 5, deep)?, expert_matmuls(bench, 24, 4, shallow)?].concat())
}

/// Some expert has over 64 tokens.
fn large_expert_matmul(bench: &mut Bench) -> Result<Vec<f32>> {
    let shapes = [[bench.size(100), 128 + 8 * bench.size(12)], [128 + bench.size(20), 8 * bench.size(8)]];
    let tokens = 96 + bench.size(10);
    expert_matmuls(bench, tokens, 3, shapes)
}

/// What a large step writes for the ranks to sum.
fn narrow_results(bench: &mut Bench) -> Result<Vec<f32>> {
    both_widths(bench, 70, |bench, width| {
        let (tokens, depth) = (16 + bench.size(20), 8 * bench.size(20));
        let (input, weights) = (bench.activation_dtype(tokens, depth)?, bench.packed(width, depth)?);
        let (output, routing) = (bench.activation_dtype(tokens, width)?, bench.routed(tokens, 3, 2, true)?);
        let rows = bench.tensor(routing.choices(), width, F32)?;
        let product = bench.result(Op::MatMul(MatMul::new(input, weights, output)), &[output])?;
        Ok([product, bench.result(Op::MoeSum(MoeSum { rows, routing, output }), &[output])?].concat())
    })
}

fn sum(bench: &mut Bench) -> Result<Vec<f32>> {
    let (ranks, width) = (bench.size(8), bench.size(700));
    let operand = bench.device.activation_dtype();
    // The sum of two such values needs no rounding at 16 bits.
    let mut of = |ranks, element| {
        let (parts, output) = (bench.tensor(ranks, width, element)?, bench.tensor(1, width, element)?);
        bench.result(Op::Sum(Sum { parts, output }), &[output])
    };
    Ok([of(ranks, F32)?, of(2, operand)?].concat())
}

fn edit_and_mask(bench: &mut Bench) -> Result<Vec<f32>> {
    let width = bench.size(600);
    let logits = bench.scaled(3, width, F32, 6.0)?;
    let edit = |token: u32| LogitEdit { row: token % 3, token, penalty: 1.5, bias: token as f32 / 64.0 - 2.0 };
    let edits = bench.records(&(0..width as u32 + 2 * FIRST_TOKEN).map(edit).collect::<Vec<_>>())?;
    bench.device.run(Op::ApplyPenalties(ApplyPenalties { logits, first_token: FIRST_TOKEN, edits }))?;

    let allowed = bench.place(3, width.div_ceil(32), U32)?;
    let words: Vec<u32> = repeat_with(|| bench.random.u32(..)).take(allowed.count()).collect();
    bench.device.write(allowed.offset, bytemuck::cast_slice(&words))?;
    bench.result(Op::ApplyTokenBitmask(ApplyTokenBitmask { logits, allowed }), &[logits])
}

/// The logits take few values, so there are many ties.
fn top(bench: &mut Bench) -> Result<Vec<f32>> {
    let width = bench.size(2500);
    let (logits, output) = (bench.scaled(2, width, F32, 6.0)?, bench.place(2, 2 * width.min(12), U32)?);
    bench.device.run(Op::TopLogits(TopLogits { logits, first_token: FIRST_TOKEN, output }))?;
    Ok(bench.read_records(output)?.iter().flat_map(|best: &Candidate| [best.logit, best.token as f32]).collect())
}

fn sample(bench: &mut Bench) -> Result<Vec<f32>> {
    let width = bench.size(4000);
    let wanted =
        [(0.0, f32::NEG_INFINITY), (1.0, f32::NEG_INFINITY), (0.6, 2.0), (2.0, 100.0)].map(|(temperature, floor)| {
            let mut request = SampleRequest::new(bench.random.u64(..), temperature, floor);
            request.target = bench.random.u32(..width as u32 + 2 * FIRST_TOKEN);
            request
        });
    let (logits, requests) = (bench.scaled(wanted.len(), width, F32, 6.0)?, bench.records(&wanted)?);
    let results = bench.records(&vec![SampleResult::zeroed(); wanted.len() * Sample::parts(width)])?;
    bench.device.run(Op::Sample(Sample { logits, first_token: FIRST_TOKEN, requests, results }))?;
    let numbers = |r: &SampleResult| [r.min, r.max, r.total, r.mass, r.score, r.logit, r.target_logit, r.token as f32];
    Ok(bench.read_records(results)?.iter().flat_map(numbers).collect())
}

/// One device plays two ranks, each with half of every row.
fn nucleus(bench: &mut Bench) -> Result<Vec<f32>> {
    let wanted = [(0.0, 0.5), (1.0, 1.0), (1.0, 0.0), (0.7, 0.2), (1.0, 0.5), (2.0, 0.6), (3.0, 0.9)].map(
        |(temperature, top_p)| SampleRequest {
            top_p,
            ..SampleRequest::new(bench.random.u64(..), temperature, f32::NEG_INFINITY)
        },
    );
    let (rows, width, requests) = (wanted.len(), 2 + bench.size(100), bench.records(&wanted)?);
    let halves = [bench.scaled(rows, width, F32, 3.0)?, bench.scaled(rows, width, F32, 3.0)?];
    let draws = GatheredSamples { results: bench.records(&[[SampleResult::zeroed(); 16]; 2])?, parts: 2 };
    for _ in 0..4 {
        for (rank, logits) in halves.into_iter().enumerate() {
            let (first_token, results) = ((rank * width) as u32, draws.of_rank(rank, rows)?);
            bench.device.run(Op::Sample(Sample { logits, first_token, requests, results }))?;
        }
        bench.device.run(Op::TopP(TopP { requests, draws }))?;
    }
    let (results, requests) = (bench.read_records(draws.results)?, bench.read_records(requests)?);
    let found = results.iter().flat_map(|r: &SampleResult| [r.score, r.logit, r.token as f32]);
    Ok(found.chain(requests.iter().flat_map(|r: &SampleRequest| [r.floor, r.top_p, r.stage as f32])).collect())
}
