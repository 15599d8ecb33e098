//! The cases for the ops that take each value by itself.

use crate::Element::F32;
use crate::check::fixture::Fixture;
use crate::{Activate, Activation, AddBias, ClampedSwiglu, Op, Result, SoftCap};

pub fn activate(fixture: &mut Fixture) -> Result<Vec<f32>> {
    fixture.both_widths(1500, |fixture, width| {
        use Activation::{Gelu, GeluTanh, Relu, ReluSquared, Silu, Tanh};
        let (count, mut results) = (fixture.size(3), Vec::new());
        let (gated, plain) = (fixture.scaled(count, 2 * width, F32, 8.0)?, fixture.scaled(count, width, F32, 4.0)?);
        let (bias, output) = (Some(fixture.vector(width)?), fixture.activations(count, width)?);
        let up = Some((fixture.scaled(count, width + 8, F32, 4.0)?, 2 * fixture.size(3)));
        let clamped = Some(ClampedSwiglu { alpha: 1.702, limit: 5.0 });
        for (activation, input, bias, clamped, up) in [
            (Silu, gated, None, None, None),
            (Silu, gated, None, clamped, None),
            (GeluTanh, plain, None, None, up),
            (Gelu, plain, bias, None, None),
            (Relu, plain, None, None, None),
            (ReluSquared, plain, None, None, None),
            (Tanh, plain, bias, None, None),
        ] {
            let op = Activate { input, bias, activation, clamped, up, routing: None, output_scale: 0.5, output };
            results.extend(fixture.result(Op::Activate(op), &[output])?);
        }
        Ok(results)
    })
}

pub fn add_bias(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let width = fixture.size(600);
    let (values, bias) = (fixture.tensor(3, width, F32)?, fixture.vector(width)?);
    fixture.result(Op::AddBias(AddBias { values, bias }), &[values])
}

/// The cap is so far above some of the values that they must come back almost as they were.
pub fn soft_cap(fixture: &mut Fixture) -> Result<Vec<f32>> {
    fixture.both_widths(1500, |fixture, width| {
        let mut capped = |cap| {
            let values = fixture.scaled(1, width, F32, 64.0)?;
            fixture.result(Op::SoftCap(SoftCap { values, cap }), &[values])
        };
        Ok([capped(30.0)?, capped(1e5)?].concat())
    })
}
