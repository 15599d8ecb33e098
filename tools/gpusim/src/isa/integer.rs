//! Integer arithmetic. Where the low bits of a result depend only on low bits, one 64-bit form serves every width.

use super::error::unsupported;
use super::lanewise::{Pure, with_integer};
use super::{Decoded, Decoder};
use crate::exec::Action;
use crate::ptx::Type;

pub fn arithmetic(name: &str, ty: Type, d: &mut Decoder) -> Decoded<Action> {
    if !ty.is_integer() || ty.width() < 16 {
        return unsupported();
    }
    let extend = ty.extender();
    match name {
        "add" => d.binary(u64::wrapping_add),
        "sub" => d.binary(u64::wrapping_sub),
        "neg" if ty.is_signed() => d.unary(u64::wrapping_neg),
        "abs" if ty.is_signed() => d.unary(move |a: u64| (extend(a) as i64).wrapping_abs()),
        "mul" | "mad" => multiply(name == "mad", ty, d),
        "min" => with_integer!(ty, T => d.binary(T::min)),
        "max" => with_integer!(ty, T => d.binary(T::max)),
        // Dividing by zero is no fault, and gives an unspecified value.
        "div" => with_integer!(ty, T => d.binary(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_div(b) })),
        "rem" => with_integer!(ty, T => d.binary(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_rem(b) })),
        _ => unsupported(),
    }
}

fn multiply(adds: bool, ty: Type, d: &mut Decoder) -> Decoded<Action> {
    let (extend, width) = (ty.extender(), ty.width());
    let wide = move |a, b| extend(a).wrapping_mul(extend(b));
    match (d.one_of(&["lo", "hi", "wide"]), ty) {
        (Some("lo"), _) => product(adds, d, u64::wrapping_mul),
        (Some("wide"), _) if width < 64 => product(adds, d, wide),
        (Some("hi"), Type::Unsigned(64)) => product(adds, d, |a, b| ((u128::from(a) * u128::from(b)) >> 64) as u64),
        (Some("hi"), Type::Signed(64)) => {
            product(adds, d, |a, b| ((i128::from(a as i64) * i128::from(b as i64)) >> 64) as u64)
        }
        (Some("hi"), _) => product(adds, d, move |a, b| wide(a, b).wrapping_shr(width)),
        _ => unsupported(),
    }
}

fn product(adds: bool, d: &mut Decoder, times: impl Fn(u64, u64) -> u64 + Pure) -> Decoded<Action> {
    if adds { d.ternary(move |a, b, c| times(a, b).wrapping_add(c)) } else { d.binary(times) }
}
