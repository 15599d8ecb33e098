//! The case for gathering and concatenating.

use crate::Element::F32;
use crate::check::fixture::Fixture;
use crate::{CopyColumns, Op, Result};

pub fn copy_columns(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let (width, activation_dtype) = (fixture.size(600), fixture.device.activation_dtype());
    let rows = fixture.indices(&[2, 0, 2])?;
    let mut with = |rows, first_column, [from, to]: [_; 2]| {
        let (input, output) = (fixture.tensor(3, width, from)?, fixture.tensor(3, 2 * width + 1, to)?);
        fixture.result(Op::CopyColumns(CopyColumns { input, rows, first_column, output }), &[output])
    };
    Ok([with(Some(rows), 0, [activation_dtype, F32])?, with(None, width, [F32, activation_dtype])?].concat())
}
