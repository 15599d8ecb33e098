//! `exp` and its relatives, sums and maxima, written so that the compiler vectorises them: no calls, and a separate
//! accumulator per lane.

use std::array::from_fn;
use std::f32::consts::LOG2_E;
use std::hint::black_box;

use super::simd::{Isa, LANES};
use crate::packed::ROUNDER;

/// `eˣ` to about 2 ulp. It is zero below -87, stops growing at 88, and keeps NaN.
#[inline(always)]
pub(super) fn exp<I: Isa>(x: f32) -> f32 {
    // ln 2 is split in two. The first part has so few bits that its multiples are exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;

    let bounded = if x > 88.0 { 88.0 } else { x };
    let rounded = I::mul_add(bounded, LOG2_E, ROUNDER);
    let whole = rounded - ROUNDER;
    let r = I::mul_add(whole, -LN_2_LOW, I::mul_add(whole, -LN_2_HIGH, bounded));
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = I::mul_add(series, r, coefficient);
    }
    let power_of_two = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power_of_two }
}

#[inline(always)]
pub(super) fn sigmoid<I: Isa>(x: f32) -> f32 {
    1.0 / (1.0 + exp::<I>(-x))
}

/// Near zero this is Taylor's series, because the subtraction from the sigmoid would leave few digits.
#[inline(always)]
pub(super) fn tanh<I: Isa>(x: f32) -> f32 {
    let mut series = 62.0 / 2835.0;
    for coefficient in [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = I::mul_add(series, x * x, coefficient);
    }
    if x.abs() < 0.25 { x * series } else { 2.0 * sigmoid::<I>(2.0 * x) - 1.0 }
}

/// `sums += factor × terms`, as far as both go.
#[inline(always)]
pub(super) fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}

/// `sums += terms`, as far as both go.
#[inline(always)]
pub(super) fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

#[inline(always)]
pub(super) fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    fold(values, 0.0, term, |sum, term| sum + term)
}

/// The largest value, ignoring NaN.
#[inline(always)]
pub(super) fn max_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    fold(values, f32::NEG_INFINITY, term, |max, term| if term > max { term } else { max })
}

#[inline(always)]
fn fold(values: &[f32], start: f32, term: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], term(chunk[lane]));
        }
    }
    // Otherwise the compiler sizes the loop's vectors by the last steps below, at two lanes.
    let lanes = black_box(lanes);
    // By halves, so that each step is one vector instruction.
    let eight: [f32; 8] = from_fn(|lane| combine(lanes[lane], lanes[lane + 8]));
    let four: [f32; 4] = from_fn(|lane| combine(eight[lane], eight[lane + 4]));
    let all = combine(combine(four[0], four[2]), combine(four[1], four[3]));
    rest.iter().copied().map(term).fold(all, combine)
}

#[cfg(test)]
mod tests {
    use crate::cpu::portable::Portable;

    #[test]
    fn exp_follows_the_standard_library() {
        let exp = super::exp::<Portable>;
        for x in (-8700..8800).map(|step| step as f32 / 100.0) {
            assert!((exp(x) / x.exp() - 1.0).abs() < 5e-7, "{x}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn tanh_follows_the_standard_library_at_every_size() {
        for x in (-2000..600).map(|step| (step as f32 / 100.0).exp()).flat_map(|x| [x, -x]) {
            assert!((super::tanh::<Portable>(x) / x.tanh() - 1.0).abs() < 2e-6, "{x}");
        }
    }
}
