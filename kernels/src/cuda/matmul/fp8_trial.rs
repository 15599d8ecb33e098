//! Checks an FP8 product against the 16-bit one on this GPU, and times both.

use std::iter::repeat_with;
use std::time::Duration;

use super::fp8::FP8_BLOCK;
use crate::cuda::matmul_choices::{InputScale, shape};
use crate::cuda::state::Cuda;
use crate::{Device, MatMul, Op, Result, Tensor, fp8};

/// The test input repeats after this many tokens, a prime.
const PERIOD: usize = 29;
/// How many rows of the output are compared.
const SAMPLED_ROWS: usize = 32;
/// The largest relative error of any row or column. FP8 holds the input exactly, so the only error is from rounding
/// dequantised weights and outputs to 16 bits, which is under 1%.
const TOLERANCE: f32 = 0.03;

/// The time of one product, in FP8 and without it.
#[derive(Clone, Copy, Debug)]
pub struct Fp8Timing {
    pub fp8: Duration,
    pub sixteen_bits: Duration,
}

impl Cuda {
    /// Checks and times FP8 against the choice that [`tune`](Self::tune) made, and keeps the faster. It overwrites the
    /// input.
    /// None if FP8 cannot be used or gives a wrong result: [`why_not_fp8`](Self::why_not_fp8) says which.
    pub fn tune_fp8(&mut self, products: &[MatMul]) -> Result<Option<Fp8Timing>> {
        let Some((first, scale)) = products.first().and_then(|op| Some((*op, self.fp8_plan(*op).ok()?.scales.input)))
        else {
            return Ok(None);
        };
        self.products.fp8.chosen.remove(&shape(first));
        self.write_exact_input(first.input, scale)?;
        self.run(Op::MatMul(first))?;
        let expected = self.take_sample(first.output)?;
        if let Err(error) = self.multiply_in_fp8(first) {
            self.give_up_fp8(&error);
            return Ok(None);
        }
        let error = largest_error(&self.take_sample(first.output)?, &expected, first.output.columns);
        if error.is_nan() || error > TOLERANCE {
            let (tokens, percent) = (first.input.rows, 100.0 * error);
            self.give_up_fp8(&format!("its result for {tokens} tokens is wrong, by {percent:.0}% of the 16-bit one"));
            return Ok(None);
        }
        let sixteen_bits = self.time(products)?;
        self.products.fp8.chosen.insert(shape(first), true);
        let fp8 = self.time(products)?;
        self.products.fp8.chosen.insert(shape(first), fp8 < sixteen_bits || self.products.fp8.is_forced);
        Ok(Some(Fp8Timing { fp8, sixteen_bits }))
    }

    /// Writes an input that FP8 holds exactly. Its scales differ wherever they can, so that a misplaced scale shows.
    fn write_exact_input(&mut self, input: Tensor, scale: InputScale) -> Result<()> {
        let (mut random, mut values) = (fastrand::Rng::with_seed(1), Vec::new());
        for token in 0..PERIOD {
            for (group, start) in (0..input.columns).step_by(FP8_BLOCK).enumerate() {
                let (largest, factor) = match scale {
                    // A static scale is for rare outliers. With all values that large, an f16 output could overflow.
                    InputScale::Static(scale) => (fp8::LARGEST / 16.0, scale),
                    InputScale::Tensor => (fp8::LARGEST, 0.5f32.powi(9)),
                    InputScale::Token => (fp8::LARGEST, 0.5f32.powi(9 + token as i32 % 3)),
                    InputScale::Group => (fp8::LARGEST, 0.5f32.powi(9 + (token + group) as i32 % 3)),
                };
                let others = repeat_with(|| fp8::widen(fp8::narrow((2.0 * random.f32() - 1.0) * largest)));
                let codes = [largest].into_iter().chain(others).take(FP8_BLOCK.min(input.columns - start));
                values.extend(codes.map(|code| code * factor));
            }
        }
        let bytes = input.element.encode(&values);
        (0..input.rows).step_by(PERIOD).try_for_each(|first| {
            let part = input.part(first..input.rows.min(first + PERIOD));
            self.write(part.offset, &bytes[..part.bytes()])
        })
    }

    /// Reads evenly spaced rows, and overwrites them with NaN, so that the next product cannot pass on this one's
    /// output.
    fn take_sample(&mut self, output: Tensor) -> Result<Vec<f32>> {
        let (mut sample, blank) = (Vec::new(), output.element.encode(&vec![f32::NAN; output.columns]));
        for index in (0..SAMPLED_ROWS).map(|index| index * (output.rows - 1) / (SAMPLED_ROWS - 1)) {
            let row = output.part(index..index + 1);
            sample.extend((self as &mut dyn Device).read_floats(row)?);
            self.write(row.offset, &blank)?;
        }
        Ok(sample)
    }
}

/// The largest, over all rows and all columns, of `‖got - expected‖ / ‖expected‖`.
fn largest_error(got: &[f32], expected: &[f32], width: usize) -> f32 {
    let (mut rows, mut columns) = (vec![[0.0; 2]; got.len() / width], vec![[0.0; 2]; width]);
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        for [errors, squares] in [&mut rows[index / width], &mut columns[index % width]] {
            *errors += f64::from(got - expected).powi(2);
            *squares += f64::from(*expected).powi(2);
        }
    }
    let largest = |sums: &[[f64; 2]]| {
        // A channel that is all but zero may be lost to 16-bit rounding.
        let floor = 1e-2 * sums.iter().map(|[_, squares]| squares).sum::<f64>() / sums.len() as f64 + 1e-30;
        sums.iter().map(|[errors, squares]| (errors / (squares + floor)).sqrt().abs()).max_by(f64::total_cmp)
    };
    [largest(&rows), largest(&columns)].into_iter().flatten().max_by(f64::total_cmp).unwrap_or(0.0) as f32
}

#[cfg(test)]
mod tests {
    use super::{TOLERANCE, largest_error};

    #[test]
    fn one_bad_row_column_or_value_shows_and_rounding_does_not() {
        let expected: Vec<f32> = (0..32 * 4000).map(|index| (index as f32).sin()).collect();
        let error = |factor: &dyn Fn(usize) -> f32| {
            let got: Vec<f32> = expected.iter().enumerate().map(|(index, value)| value * factor(index)).collect();
            largest_error(&got, &expected, 4000)
        };
        assert!(error(&|_| 1.004) < TOLERANCE);
        assert!(error(&|index| if index / 4000 == 31 { 1.05 } else { 1.0 }) > TOLERANCE);
        assert!(error(&|index| if index % 4000 == 7 { 1.05 } else { 1.0 }) > TOLERANCE);
        assert!(error(&|index| if index == 9 { -f32::NAN } else { 1.0 }).is_nan());
    }
}
