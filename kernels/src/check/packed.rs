//! The cases with quantised weights. Nothing in them needs rounding, so that every device must agree closely.

use std::iter::repeat_with;

use shardwright_ops::{Code, Packing, Region};

use super::bench::Bench;
use super::cases::{Case, EXACT};
use crate::Element::{F32, Half};
use crate::PANEL;
use crate::{Embedding, ExpertMatMul, MatMul, Op, Packer, Result, ScaleAndZero, Tensor};

/// A rounding or two to bf16, which keeps 8 bits.
const NARROWED: f32 = 1.5e-2;

pub const CASES: [(&str, Case, f32); 5] = [
    ("quantised embedding", embed, 0.0),
    ("int4 matrix product", |bench| products(bench, Code::Int4), EXACT),
    ("int8 matrix product", |bench| products(bench, Code::Int8), EXACT),
    ("FP8 matrix product", |bench| products(bench, Code::Fp8), EXACT),
    ("matrix product into 16 bits", narrow_outputs, NARROWED),
];

/// At least `depth` wide. The scales are powers of two, and keep the weights within about ±1.
fn weights(bench: &mut Bench, code: Code, rows: usize, depth: usize) -> Result<Tensor> {
    let packing = Packing { code, group: Packing::GROUPS[bench.size(Packing::GROUPS.len()) - 1] };
    let (columns, mut packer) = (depth.next_multiple_of(packing.group as usize), Packer::new(packing));
    let (top, random) = (u8::MAX >> (8 - code.bits()), &mut bench.random);
    for _ in 0..rows {
        let codes = repeat_with(|| random.u8(..=top)).filter(|each| code != Code::Fp8 || !crate::fp8::is_nan(*each));
        let codes: Vec<u8> = codes.take(columns).collect();
        let grid = || {
            let zero = if code == Code::Fp8 { 0 } else { random.u8(..=top) };
            ScaleAndZero::new(0.5f32.powi(code.bits() as i32 + random.i32(0..3)), zero)
        };
        packer.push(&codes, &repeat_with(grid).take(columns / packing.group as usize).collect::<Vec<_>>());
    }
    let place = bench.place(1, packer.bytes().len() / F32.bytes(), F32)?;
    bench.device.write(place.offset, packer.bytes())?;
    let region = Region { offset: place.offset, bytes: place.bytes() as u64 };
    Tensor::packed(region, rows, columns, bench.device.dtype(), packing)
}

/// In every group the largest value is 127 steps, so the CPU loses nothing when it rounds them to 8 bits.
fn input(bench: &mut Bench, rows: usize, weights: Tensor) -> Result<Tensor> {
    let tensor = bench.place(rows, weights.columns, bench.device.activation_dtype())?;
    let mut values = Vec::new();
    for _ in 0..tensor.count() / Packing::LEAST_GROUP as usize {
        let mut steps: Vec<i8> = repeat_with(|| bench.random.i8(-127..)).take(Packing::LEAST_GROUP as usize).collect();
        steps[bench.size(Packing::LEAST_GROUP as usize) - 1] = 127;
        values.extend(steps.into_iter().map(|steps| f32::from(steps) / 128.0));
    }
    bench.device.write(tensor.offset, &tensor.element.encode(&values)).map(|()| tensor)
}

fn embed(bench: &mut Bench) -> Result<Vec<f32>> {
    let (rows, depth) = (bench.size(70), bench.size(300));
    let (table, tokens) =
        (weights(bench, Code::Int8, rows, depth)?, bench.indices(&Vec::from_iter(0..=rows as u32 + 1))?);
    let output = bench.tensor(tokens.count(), table.columns, F32)?;
    bench.result(Op::Embedding(Embedding { tokens, table, first_token: 1, scale: 1.5, output }), &[output])
}

/// A size of batch for each kernel, and one so large that a GPU widens the weights, in several parts.
fn products(bench: &mut Bench, code: Code) -> Result<Vec<f32>> {
    let shapes = [
        (bench.size(8), bench.size(70), 1024 + bench.size(200), None),
        (8 + bench.size(30), bench.size(70), bench.size(200), None),
        (64 + bench.size(10), 128 + bench.size(10), bench.size(130), None),
        (256 + bench.size(10), 40 + bench.size(40), 256 + bench.size(30), Some(PANEL + bench.size(30))),
    ];
    let mut results = Vec::new();
    for (tokens, width, depth, room) in shapes {
        let weights = weights(bench, code, width, depth)?;
        let dequantized =
            room.map(|rows| bench.tensor(rows, weights.columns, Half(bench.device.dtype()))).transpose()?;
        let (input, output) = (input(bench, tokens, weights)?, bench.tensor(tokens, width, F32)?);
        results.extend(bench.result(Op::MatMul(MatMul { input, weights, dequantized, output }), &[output])?);
    }
    for tokens in [bench.size(10), 20 + bench.size(10)] {
        let (routing, width, depth) = (bench.routed(tokens, 3, 2, true)?, PANEL * bench.size(3), bench.size(130));
        let weights = weights(bench, code, routing.experts * width, depth)?;
        let (input, output) = (input(bench, routing.choices(), weights)?, bench.tensor(routing.choices(), width, F32)?);
        let op = ExpertMatMul { input, gather_into: None, weights, routing, output };
        results.extend(bench.result(Op::ExpertMatMul(op), &[output])?);
    }
    Ok(results)
}

/// Each way to multiply, with 16-bit weights too. Outputs are stored in fours, unless their width is ragged.
fn narrow_outputs(bench: &mut Bench) -> Result<Vec<f32>> {
    let mut results = Vec::new();
    let ways = [(3, None, None), (20, None, None), (9, Some(Code::Int4), None), (65, Some(Code::Int8), None)];
    for (tokens, code, room) in ways.into_iter().chain([(257, Some(Code::Fp8), Some(PANEL))]) {
        for width in [PANEL + 4 * bench.size(4), PANEL + (bench.size(15) | 1)] {
            let weights = match code {
                Some(code) => weights(bench, code, width, 32)?,
                None => bench.packed(width, 64)?,
            };
            let dequantized = room.map(|rows| bench.tensor(rows, weights.columns, weights.element)).transpose()?;
            let (input, output) = (input(bench, tokens, weights)?, bench.activation_dtype(tokens, width)?);
            let op = MatMul { dequantized, ..MatMul::new(input, weights, output) };
            results.extend(bench.result(Op::MatMul(op), &[output])?);
        }
    }
    Ok(results)
}
