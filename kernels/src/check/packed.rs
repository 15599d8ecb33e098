//! The cases with quantised weights. Nothing in them needs rounding, so that every device must agree closely.

use std::iter::repeat_with;

use shardwright_ops::{Encoding, Encodings, Packing, Region};

use super::cases::{Case, EXACT, INT16, ROUNDED};
use super::fixture::Fixture;
use crate::Element::{F32, Half};
use crate::PANEL;
use crate::{Embedding, ExpertMatMul, MatMul, Op, Packer, Result, ScaleAndZero, Tensor};

/// The least block of any encoding. The CPU rounds the input with a scale for each.
const LEAST_BLOCK: usize = 16;
/// From so many rows on, a GPU has kernels of their own for weights with blocks.
const WIDE_ROWS: usize = 8192;

/// Each with the encoding that it needs.
const CASES: &[(Encoding, (&str, Case, f32))] = &[
    (Encoding::Int4, ("int4 matrix product", |fixture| products(fixture, Encoding::Int4), EXACT)),
    (Encoding::Int8, ("quantised embedding", embed, 0.0)),
    (Encoding::Int8, ("int8 matrix product", |fixture| products(fixture, Encoding::Int8), EXACT)),
    (Encoding::Int8, ("encoder's int8 product", encoder_product, INT16)),
    (Encoding::Fp8, ("FP8 matrix product", |fixture| products(fixture, Encoding::Fp8), EXACT)),
    (Encoding::SymmetricInt4, ("symmetric int4 product", |fixture| products(fixture, Encoding::SymmetricInt4), EXACT)),
    (Encoding::Nvfp4, ("NVFP4 matrix product", |fixture| products(fixture, Encoding::Nvfp4), EXACT)),
    (Encoding::Mxfp4, ("MXFP4 matrix product", |fixture| products(fixture, Encoding::Mxfp4), EXACT)),
];
const NARROW_OUTPUTS: &(&str, Case, f32) = &("matrix product into 16 bits", narrow_outputs, ROUNDED);

pub fn cases(encodings: Encodings) -> impl Iterator<Item = &'static (&'static str, Case, f32)> {
    let own = CASES.iter().filter(move |(encoding, _)| encodings.contains(*encoding)).map(|(_, case)| case);
    own.chain((!encodings.is_empty()).then_some(NARROW_OUTPUTS))
}

/// At least `depth` wide. The scales have so few digits that each weight fits 16 bits, and is within about ±1.
fn weights(fixture: &mut Fixture, encoding: Encoding, rows: usize, depth: usize) -> Result<Tensor> {
    let group = Packing::GROUPS[fixture.size(Packing::GROUPS.len()) - 1];
    let packing = Packing { encoding, group: if encoding.blocks().is_some() { Packing::LEAST_GROUP } else { group } };
    let (columns, mut packer) = (depth.next_multiple_of(packing.group as usize), Packer::new(packing));
    let (top, random) = (u8::MAX >> (8 - encoding.bits()), &mut fixture.random);
    for row in 0..rows {
        if let Some(blocks) = encoding.blocks() {
            let codes = Vec::from_iter(repeat_with(|| random.u8(..)).take(columns / 2));
            let scale = |_| match encoding {
                Encoding::Nvfp4 => vec![random.u8(..0x7f)],
                Encoding::Mxfp4 => vec![random.u8(121..125)],
                _ => (random.u16(121 << 3..124 << 3) << 4).to_le_bytes().to_vec(),
            };
            let scales = Vec::from_iter((0..columns / blocks.columns).flat_map(scale));
            packer.push_blocks(&codes, &scales, 0.5f32.powi(11 + (row / PANEL % 3) as i32));
            continue;
        }
        let codes =
            repeat_with(|| random.u8(..=top)).filter(|each| encoding != Encoding::Fp8 || !crate::fp8::is_nan(*each));
        let codes: Vec<u8> = codes.take(columns).collect();
        let scale_zero = || {
            let zero = if encoding == Encoding::Fp8 { 0 } else { random.u8(..=top) };
            ScaleAndZero::new(0.5f32.powi(encoding.bits() as i32 + random.i32(0..3)), zero)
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
    for _ in 0..tensor.count() / LEAST_BLOCK {
        let mut steps: Vec<i8> = repeat_with(|| fixture.random.i8(-127..)).take(LEAST_BLOCK).collect();
        steps[fixture.size(LEAST_BLOCK) - 1] = 127;
        values.extend(steps.into_iter().map(|steps| f32::from(steps) / 128.0));
    }
    fixture.device.write(tensor.offset, &tensor.element.encode(&values)).map(|()| tensor)
}

fn embed(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (rows, depth) = (fixture.size(70), fixture.size(300));
    let (table, tokens) =
        (weights(fixture, Encoding::Int8, rows, depth)?, fixture.indices(&Vec::from_iter(0..=rows as u32 + 1))?);
    let output = fixture.tensor(tokens.count(), table.columns, F32)?;
    fixture.result(
        Op::Embedding(Embedding { tokens, table, first_token: 1, scale: 1.5, accumulates: false, output }),
        &[output],
    )
}

/// A batch size for each kernel, and one so large that a GPU dequantises the weights for cuBLAS, in several parts.
fn products(fixture: &mut Fixture, encoding: Encoding) -> Result<Vec<f32>> {
    let shapes = [
        (fixture.size(8), fixture.size(70), 1024 + fixture.size(200), None),
        (8 + fixture.size(30), fixture.size(70), fixture.size(200), None),
        (64 + fixture.size(10), 128 + fixture.size(10), fixture.size(130), None),
        (256 + fixture.size(10), 40 + fixture.size(40), 256 + fixture.size(30), Some(PANEL + fixture.size(30))),
    ];
    let mut results = Vec::new();
    let wide = encoding.blocks().map(|_| (fixture.size(8), WIDE_ROWS + fixture.size(70), fixture.size(64), None));
    for (tokens, width, depth, room) in shapes.into_iter().chain(wide) {
        let weights = weights(fixture, encoding, width, depth)?;
        let dequantized =
            room.map(|rows| fixture.tensor(rows, weights.columns, Half(fixture.device.dtype()))).transpose()?;
        let (input, output) = (input(fixture, tokens, weights)?, fixture.tensor(tokens, width, F32)?);
        results.extend(
            fixture.result(Op::MatMul(MatMul { dequantized, ..MatMul::new(input, weights, output) }), &[output])?,
        );
    }
    let narrow = [fixture.size(10), 20 + fixture.size(10)].map(|tokens| (tokens, 0, fixture.size(130)));
    let wide = encoding.blocks().map(|_| (1 + fixture.size(7), WIDE_ROWS.div_ceil(3 * PANEL), fixture.size(64)));
    for (tokens, panels, depth) in narrow.into_iter().chain(wide) {
        let (routing, width) = (fixture.routed(tokens, 3, 2, true)?, PANEL * (panels + fixture.size(3)));
        let weights = weights(fixture, encoding, routing.experts * width, depth)?;
        let (input, output) =
            (input(fixture, routing.choices(), weights)?, fixture.tensor(routing.choices(), width, F32)?);
        let op = ExpertMatMul { input, gathers: false, weights, bias: None, routing, output };
        results.extend(fixture.result(Op::ExpertMatMul(op), &[output])?);
    }
    Ok(results)
}

fn encoder_product(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (tokens, width, depth) = (fixture.size(12), fixture.size(70), fixture.size(200));
    let weights = weights(fixture, Encoding::Int8, width, depth)?;
    let (input, output) = (fixture.activations(tokens, weights.columns)?, fixture.tensor(tokens, width, F32)?);
    fixture.result(Op::MatMul(MatMul { allows_int16: true, ..MatMul::new(input, weights, output) }), &[output])
}

/// Each way to multiply, into a 16-bit output, at a width that allows vector stores and at one that does not.
fn narrow_outputs(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let mut results = Vec::new();
    let ways = [(9, None), (65, None), (257, Some(PANEL))];
    // The encodings share the code that writes the output, so they take turns.
    let encodings = Vec::from_iter(fixture.device.precision().packed_weights.iter());
    let packed = ways
        .into_iter()
        .zip(encodings.iter().cycle())
        .map(|((tokens, room), encoding)| (tokens, Some(*encoding), room));
    for (tokens, encoding, room) in [(3, None, None), (20, None, None)].into_iter().chain(packed) {
        for width in [PANEL + 4 * fixture.size(4), PANEL + (fixture.size(15) | 1)] {
            let weights = match encoding {
                Some(encoding) => weights(fixture, encoding, width, 32)?,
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
