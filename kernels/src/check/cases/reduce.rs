//! The cases for the ops that reduce rows.

use crate::Element::F32;
use crate::check::fixture::Fixture;
use crate::{Op, Pool, Result, Sum};

pub fn pool(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (width, activation_dtype) = (fixture.size(600), fixture.device.activation_dtype());
    let (hidden, ranges) = (fixture.activations(12, width)?, fixture.records(&[[0u32, 1], [2, 9], [9, 12]])?);
    let mut with = |takes_max, element| {
        let output = fixture.tensor(3, width, element)?;
        fixture.result(Op::Pool(Pool { hidden, ranges, takes_max, output }), &[output])
    };
    Ok([with(false, F32)?, with(true, activation_dtype)?].concat())
}

pub fn sum(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (ranks, width) = (fixture.size(8), fixture.size(700));
    let activation_dtype = fixture.device.activation_dtype();
    // The sum of two such values needs no rounding at 16 bits.
    let mut of = |ranks, element| {
        let (parts, output) = (fixture.tensor(ranks, width, element)?, fixture.tensor(1, width, element)?);
        fixture.result(Op::Sum(Sum { parts, output }), &[output])
    };
    Ok([of(ranks, F32)?, of(2, activation_dtype)?].concat())
}
