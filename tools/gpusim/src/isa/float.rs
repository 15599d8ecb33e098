//! Floating-point arithmetic. An `.approx` instruction gives the host's result, which is within its error bound.

use half::{bf16, f16};

use super::error::unsupported;
use super::lanewise::Pure;
use super::rounding::Rounding;
use super::{Decoded, Decoder};
use crate::exec::Action;

const CANONICAL_NAN: f32 = f32::from_bits(0x7fff_ffff);

#[inline(always)]
pub fn flush(value: f32, ftz: bool) -> f32 {
    let smallest = if ftz { f32::MIN_POSITIVE } else { 0.0 };
    if value.abs() < smallest { 0.0f32.copysign(value) } else { value }
}

/// The modifiers `.ftz` and `.sat`.
#[derive(Clone, Copy)]
pub struct Modifiers {
    pub ftz: bool,
    pub saturate: bool,
}

impl Modifiers {
    #[inline(always)]
    pub fn result(self, value: f32) -> f32 {
        let value = flush(value, self.ftz);
        let saturated = if value > 0.0 { value.min(1.0) } else { 0.0 };
        let canonical = if value.is_nan() { CANONICAL_NAN } else { value };
        if self.saturate { saturated } else { canonical }
    }

    fn unary(self, d: &mut Decoder, f: impl Fn(f32) -> f32 + Pure) -> Decoded<Action> {
        d.unary(
            #[inline(always)]
            move |a| self.result(f(flush(a, self.ftz))),
        )
    }

    fn binary(self, d: &mut Decoder, f: impl Fn(f32, f32) -> f32 + Pure) -> Decoded<Action> {
        d.binary(
            #[inline(always)]
            move |a, b| self.result(f(flush(a, self.ftz), flush(b, self.ftz))),
        )
    }

    fn ternary(self, d: &mut Decoder, f: impl Fn(f32, f32, f32) -> f32 + Pure) -> Decoded<Action> {
        d.ternary(
            #[inline(always)]
            move |a, b, c| self.result(f(flush(a, self.ftz), flush(b, self.ftz), flush(c, self.ftz))),
        )
    }
}

pub fn single(name: &str, d: &mut Decoder) -> Decoded<Action> {
    let modifiers = Modifiers { ftz: d.flag("ftz"), saturate: false };
    match name {
        "add" | "sub" | "mul" | "mad" | "fma" => rounded(name, Modifiers { saturate: d.flag("sat"), ..modifiers }, d),
        "min" | "max" => extreme(name == "max", modifiers, d),
        "abs" => modifiers.unary(d, f32::abs),
        "neg" => modifiers.unary(d, |a| -a),
        "copysign" => d.binary(|sign: f32, magnitude: f32| magnitude.copysign(sign)),
        _ => match (name, d.one_of(&["rn", "approx", "full"])) {
            // The manual defines this one as a product with a reciprocal, which is 0 for a divisor above 2^126.
            ("div", Some("approx")) => modifiers
                .binary(d, |a, b| if b.abs() > 1.0 / f32::MIN_POSITIVE { a * 0.0f32.copysign(b) } else { a / b }),
            ("div", Some(_)) => modifiers.binary(d, |a, b| a / b),
            ("rcp", Some("rn" | "approx")) => modifiers.unary(d, f32::recip),
            ("sqrt", Some("rn" | "approx")) => modifiers.unary(d, f32::sqrt),
            ("rsqrt", Some("approx")) => modifiers.unary(d, |a| f64::from(a).sqrt().recip() as f32),
            ("ex2", Some("approx")) => modifiers.unary(d, f32::exp2),
            ("lg2", Some("approx")) => modifiers.unary(d, f32::log2),
            ("sin", Some("approx")) => modifiers.unary(d, f32::sin),
            ("cos", Some("approx")) => modifiers.unary(d, f32::cos),
            ("tanh", Some("approx")) => modifiers.unary(d, f32::tanh),
            _ => unsupported(),
        },
    }
}

fn rounded(name: &str, modifiers: Modifiers, d: &mut Decoder) -> Decoded<Action> {
    match (name, d.choice(&Rounding::TO_FLOAT).unwrap_or(Rounding::Nearest)) {
        ("add", Rounding::Nearest) => modifiers.binary(d, |a, b| a + b),
        ("sub", Rounding::Nearest) => modifiers.binary(d, |a, b| a - b),
        ("mul", Rounding::Nearest) => modifiers.binary(d, |a, b| a * b),
        (_, Rounding::Nearest) => modifiers.ternary(d, f32::mul_add),
        ("add", rounding) => modifiers.binary(d, move |a, b| rounding.fused(a, 1.0, b)),
        ("sub", rounding) => modifiers.binary(d, move |a, b| rounding.fused(a, 1.0, -b)),
        ("mul", rounding) => modifiers.binary(d, move |a, b| rounding.narrow(f64::from(a) * f64::from(b))),
        (_, rounding) => modifiers.ternary(d, move |a, b, c| rounding.fused(a, b, c)),
    }
}

/// A NaN loses to any number, unless the instruction has `.NaN`. -0 is less than +0.
fn extreme(largest: bool, modifiers: Modifiers, d: &mut Decoder) -> Decoded<Action> {
    let nan_wins = d.flag("NaN");
    let pick = move |a: f32, b: f32| match (a.is_nan(), b.is_nan()) {
        (false, false) if a.total_cmp(&b).is_gt() == largest => a,
        (true, _) if nan_wins => a,
        (_, true) if !nan_wins => a,
        _ => b,
    };
    if d.remaining().len() == 4 {
        modifiers.ternary(d, move |a, b, c| pick(pick(a, b), c))
    } else {
        modifiers.binary(d, pick)
    }
}

pub fn double(name: &str, d: &mut Decoder) -> Decoded<Action> {
    d.flag("rn");
    match name {
        "add" => d.binary(|a: f64, b: f64| a + b),
        "sub" => d.binary(|a: f64, b: f64| a - b),
        "mul" => d.binary(|a: f64, b: f64| a * b),
        "div" => d.binary(|a: f64, b: f64| a / b),
        "fma" => d.ternary(f64::mul_add),
        "abs" => d.unary(f64::abs),
        "neg" => d.unary(|a: f64| -a),
        _ => unsupported(),
    }
}

pub fn fused_f16_pairs(d: &mut Decoder) -> Decoded<Action> {
    fused_pairs(d, |bits| f16::from_bits(bits).to_f32_const(), |value| f16::from_f32_const(value).to_bits())
}

pub fn fused_bf16_pairs(d: &mut Decoder) -> Decoded<Action> {
    fused_pairs(d, |bits| f32::from_bits(u32::from(bits) << 16), |value| bf16::from_f32_const(value).to_bits())
}

/// The sum is rounded to f32 on the way, which a GPU does not do. That can only matter next to a tie.
fn fused_pairs(
    d: &mut Decoder,
    widen: impl Fn(u16) -> f32 + Pure,
    narrow: impl Fn(f32) -> u16 + Pure,
) -> Decoded<Action> {
    d.expect(&["rn"])?;
    d.ternary(
        #[inline(always)]
        move |a: u32, b: u32, c: u32| {
            let half = |shift: u32| {
                let part = |pair: u32| widen((pair >> shift) as u16);
                u32::from(narrow(part(a).mul_add(part(b), part(c)))) << shift
            };
            half(0) | half(16)
        },
    )
}
