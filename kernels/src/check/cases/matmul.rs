//! The cases for products with 16-bit weights.

use crate::Element::{F32, Half};
use crate::check::fixture::Fixture;
use crate::{MatMul, MoeSum, Op, Result};

fn matmul(fixture: &mut Fixture, count: usize, depth: usize) -> Result<Vec<f32>> {
    let width = fixture.size(150);
    let (input, weights) = (fixture.activations(count, depth)?, fixture.packed(width, depth)?);
    let output = fixture.tensor(count, width, F32)?;
    fixture.result(Op::MatMul(MatMul::new(input, weights, output)), &[output])
}

pub fn small_matmul(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (few, more, deep, shallow) =
        (fixture.size(8), 8 + fixture.size(8), 1024 + 8 * fixture.size(40), 8 * fixture.size(40));
    Ok([matmul(fixture, few, deep)?, matmul(fixture, more, shallow)?].concat())
}

pub fn large_matmul(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (count, depth) = (16 + fixture.size(20), fixture.size(200));
    matmul(fixture, count, depth)
}

/// The first row is parallel to the first weights, which gives the largest sum that the integers can have.
pub fn encoder_matmul(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (count, depth, width) = (32 + fixture.size(8), fixture.size(200), 16 + fixture.size(70));
    let (input, weights) =
        (fixture.activations(count, depth)?, fixture.tensor(width, depth, Half(fixture.device.dtype()))?);
    let first = fixture.device.read_floats(weights.part(0..1))?;
    fixture.device.write(input.offset, &input.element.encode(&first))?;
    fixture.device.run(Op::Pack(weights))?;
    let output = fixture.tensor(count, width, F32)?;
    fixture.result(Op::MatMul(MatMul { allows_int16: true, ..MatMul::new(input, weights, output) }), &[output])
}

/// The 16-bit outputs that a large step writes for its all-reduces.
pub fn narrow_results(fixture: &mut Fixture) -> Result<Vec<f32>> {
    fixture.both_widths(70, |fixture, width| {
        let (tokens, depth) = (16 + fixture.size(20), 8 * fixture.size(20));
        let (input, weights) = (fixture.activations(tokens, depth)?, fixture.packed(width, depth)?);
        let (output, routing) = (fixture.activations(tokens, width)?, fixture.routed(tokens, 3, 2, true)?);
        let rows = fixture.tensor(routing.choices(), width, F32)?;
        let product = fixture.result(Op::MatMul(MatMul::new(input, weights, output)), &[output])?;
        Ok([
            product,
            fixture.result(Op::MoeSum(MoeSum { rows, routing, shared: None, shared_gate: None, output }), &[output])?,
        ]
        .concat())
    })
}
