//! The cases with quantised weights. Nothing in them needs rounding, so that every device must agree closely.

use std::iter::repeat_with;

use shardwright_ops::{Code, Packing, Region};

use super::cases::{Case, EXACT, INT16, ROUNDED};
use super::fixture::Fixture;
use crate::Element::{F32, Half};
use crate::PANEL;
use crate::{Embedding, ExpertMatMul, MatMul, Op, Packer, Result, ScaleAndZero, Tensor};

pub const CASES: [(&str, Case, f32); 6] = [
    ("quantised embedding", embed, 0.0),
    ("int4 matrix product", |fixture| products(fixture, Code::Int4), EXACT),
    ("int8 matrix product", |fixture| products(fixture, Code::Int8), EXACT),
    ("encoder's int8 product", encoder_product, INT16),
    ("FP8 matrix product", |fixture| products(fixture, Code::Fp8), EXACT),
    ("matrix product into 16 bits", narrow_outputs, ROUNDED),
];

/// At least `depth` wide. The scales are powers of two, and keep the weights within about ±1.
fn weights(fixture: &mut Fixture, code: Code, rows: usize, depth: usize) -> Result<Tensor> {
    let packing = Packing { code, group: Packing::GROUPS[fixture.size(Packing::GROUPS.len()) - 1] };
    let (columns, mut packer) = (depth.next_multiple_of(packing.group as usize), Packer::new(packing));
    let (top, random) = (u8::MAX >> (8 - code.bits()), &mut fixture.random);
    for _ in 0..rows {
        let codes = repeat_with(|| random.u8(..=top)).filter(|each| code != Code::Fp8 || !crate::fp8::is_nan(*each));
        let codes: Vec<u8> = codes.take(columns).collect();
        let scale_zero = || {
            let zero = if code == Code::Fp8 { 0 } else { random.u8(..=top) };
            ScaleAndZero::new(0.5f32.powi(code.bits() as i32 + random.i32(0..3)), zero)
        };
        packer.push(&codes, &repeat_with(scale_zero).take(columns / packing.group as usize).collect::<Vec<_>>());
    }
    let place = fixture.place(1, packer.bytes().len() / F32.bytes(), F32)?;
    fixture.device.write(place.offset, packer.bytes())?;
    let region = Region { offset: place.offset, bytes: place.bytes() as u64 };
    Tensor::packed(region, rows, columns, fixture.device.dtype(), packing)
}

/// In every group the largest value is 127 steps, so the CPU loses nothing when it rounds them to 8 bits.
fn input(fixture: &mut Fixture, rows: usize, weights: Tensor) -> Result<Tensor> {
    let tensor = fixture.place(rows, weights.columns, fixture.device.activation_dtype())?;
    let mut values = Vec::new();
    for _ in 0..tensor.count() / Packing::LEAST_GROUP as usize {
        let mut steps: Vec<i8> =
            repeat_with(|| fixture.random.i8(-127..)).take(Packing::LEAST_GROUP as usize).collect();
        steps[fixture.size(Packing::LEAST_GROUP as usize) - 1] = 127;
        values.extend(steps.into_iter().map(|steps| f32::from(steps) / 128.0));
    }
    fixture.device.write(tensor.offset, &tensor.element.encode(&values)).map(|()| tensor)
}

fn embed(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (rows, depth) = (fixture.size(70), fixture.size(300));
    let (table, tokens) =
        (weights(fixture, Code::Int8, rows, depth)?, fixture.indices(&Vec::from_iter(0..=rows as u32 + 1))?);
    let output = fixture.tensor(tokens.count(), table.columns, F32)?;
    fixture.result(
        Op::Embedding(Embedding { tokens, table, first_token: 1, scale: 1.5, accumulates: false, output }),
        &[output],
    )
}

/// A batch size for each kernel, and one so large that a GPU dequantises the weights for cuBLAS, in several parts.
fn products(fixture: &mut Fixture, code: Code) -> Result<Vec<f32>> {
    let shapes = [
        (fixture.size(8), fixture.size(70), 1024 + fixture.size(200), None),
        (8 + fixture.size(30), fixture.size(70), fixture.size(200), None),
        (64 + fixture.size(10), 128 + fixture.size(10), fixture.size(130), None),
        (256 + fixture.size(10), 40 + fixture.size(40), 256 + fixture.size(30), Some(PANEL + fixture.size(30))),
    ];
    let mut results = Vec::new();
    for (tokens, width, depth, room) in shapes {
        let weights = weights(fixture, code, width, depth)?;
        let dequantized =
            room.map(|rows| fixture.tensor(rows, weights.columns, Half(fixture.device.dtype()))).transpose()?;
        let (input, output) = (input(fixture, tokens, weights)?, fixture.tensor(tokens, width, F32)?);
        results.extend(
            fixture.result(Op::MatMul(MatMul { dequantized, ..MatMul::new(input, weights, output) }), &[output])?,
        );
    }
    for tokens in [fixture.size(10), 20 + fixture.size(10)] {
        let (routing, width, depth) = (fixture.routed(tokens, 3, 2, true)?, PANEL * fixture.size(3), fixture.size(130));
        let weights = weights(fixture, code, routing.experts * width, depth)?;
        let (input, output) =
            (input(fixture, routing.choices(), weights)?, fixture.tensor(routing.choices(), width, F32)?);
        let op = ExpertMatMul { input, gather_into: None, weights, routing, output };
        results.extend(fixture.result(Op::ExpertMatMul(op), &[output])?);
    }
    Ok(results)
}

fn encoder_product(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (tokens, width, depth) = (fixture.size(12), fixture.size(70), fixture.size(200));
    let weights = weights(fixture, Code::Int8, width, depth)?;
    let (input, output) = (fixture.activations(tokens, weights.columns)?, fixture.tensor(tokens, width, F32)?);
    fixture.result(Op::MatMul(MatMul { allows_int16: true, ..MatMul::new(input, weights, output) }), &[output])
}

/// Each way to multiply, into a 16-bit output, at a width that allows vector stores and at one that does not.
fn narrow_outputs(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let mut results = Vec::new();
    let ways = [(3, None, None), (20, None, None), (9, Some(Code::Int4), None), (65, Some(Code::Int8), None)];
    for (tokens, code, room) in ways.into_iter().chain([(257, Some(Code::Fp8), Some(PANEL))]) {
        for width in [PANEL + 4 * fixture.size(4), PANEL + (fixture.size(15) | 1)] {
            let weights = match code {
                Some(code) => weights(fixture, code, width, 32)?,
                None => fixture.packed(width, 64)?,
            };
            let dequantized = room.map(|rows| fixture.tensor(rows, weights.columns, weights.element)).transpose()?;
            let (input, output) = (input(fixture, tokens, weights)?, fixture.activations(tokens, width)?);
            let op = MatMul { dequantized, ..MatMul::new(input, weights, output) };
            results.extend(fixture.result(Op::MatMul(op), &[output])?);
        }
    }
    Ok(results)
}
