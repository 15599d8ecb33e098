//! `cvt`.

use half::{bf16, f16};

use super::error::unsupported;
use super::float::{Modifiers, flush};
use super::lanewise::Pure;
use super::rounding::Rounding;
use super::{Decoded, Decoder};
use crate::e4m3;
use crate::exec::Action;
use crate::ptx::Type;

const CANONICAL_HALF_NAN: u16 = 0x7fff;

pub fn convert(d: &mut Decoder) -> Decoded<Action> {
    if d.flag("e4m3x2") {
        return to_e4m3_pair(d);
    }
    let (to, from) = (d.ty()?, d.ty()?);
    match (to, from) {
        _ if to.is_integer() && from.is_integer() => between_integers(to, from, d),
        _ if from.is_integer() => from_integer(to, from, d),
        _ if to.is_integer() => to_integer(to, from, d),
        (Type::F16 | Type::F16x2, Type::F32) => to_half(to, d, f16::MAX.into(), |value| f16::from_f32(value).to_bits()),
        (Type::Bf16 | Type::Bf16x2, Type::F32) => {
            to_half(to, d, bf16::MAX.into(), |value| bf16::from_f32(value).to_bits())
        }
        (Type::F32, Type::F16) => d.unary(|bits| f16::from_bits(bits).to_f32_const()),
        (Type::F32, Type::Bf16) => d.unary(|bits: u32| bits << 16),
        (Type::F32, Type::F32) => {
            let modifiers = Modifiers { ftz: d.flag("ftz"), saturate: d.flag("sat") };
            match d.choice(&Rounding::TO_INTEGER) {
                Some(rounding) => {
                    d.unary(move |a| modifiers.result(rounding.whole(flush(a, modifiers.ftz).into()) as f32))
                }
                None => d.unary(move |a| modifiers.result(a)),
            }
        }
        (Type::F32, Type::F64) => {
            let (Some(rounding), ftz) = (d.choice(&Rounding::TO_FLOAT), d.flag("ftz")) else { return unsupported() };
            d.unary(move |a| flush(rounding.narrow(a), ftz))
        }
        (Type::F64, Type::F32) => {
            let ftz = d.flag("ftz");
            d.unary(move |a| f64::from(flush(a, ftz)))
        }
        _ => unsupported(),
    }
}

fn value_of(ty: Type) -> impl Fn(u64) -> i128 + Copy {
    let extend = ty.extender();
    move |bits| if ty.is_signed() { (extend(bits) as i64).into() } else { extend(bits).into() }
}

fn saturate_to(ty: Type) -> impl Fn(i128) -> u64 + Copy {
    let least = if ty.is_signed() { -1 << (ty.width() - 1) } else { 0 };
    let greatest = least + (1 << ty.width()) - 1;
    move |value| value.clamp(least, greatest) as u64
}

fn between_integers(to: Type, from: Type, d: &mut Decoder) -> Decoded<Action> {
    if d.flag("sat") {
        let (value, saturate) = (value_of(from), saturate_to(to));
        return d.unary(move |a| saturate(value(a)));
    }
    // The destination register may be wider than its type.
    let (read, write) = (from.extender(), to.extender());
    d.unary(move |a| write(read(a)))
}

fn from_integer(to: Type, from: Type, d: &mut Decoder) -> Decoded<Action> {
    let value = value_of(from);
    match (to, d.choice(&Rounding::TO_FLOAT)) {
        (Type::F32, Some(rounding)) => d.unary(move |a| {
            let nearest = value(a) as f32;
            rounding.correct(nearest, Some(value(a).cmp(&(nearest as i128))))
        }),
        (Type::F64, Some(Rounding::Nearest)) => d.unary(move |a| value(a) as f64),
        _ => unsupported(),
    }
}

/// It always saturates. NaN gives 0, or the top bit alone if either type has 64 bits.
fn to_integer(to: Type, from: Type, d: &mut Decoder) -> Decoded<Action> {
    let Some(rounding) = d.choice(&Rounding::TO_INTEGER) else { return unsupported() };
    let (ftz, _) = (d.flag("ftz"), d.flag("sat"));
    let saturate = saturate_to(to);
    let nan = if to.width() == 64 || from == Type::F64 { to.extender()(1 << (to.width() - 1)) } else { 0 };
    let convert = move |a: f64| if a.is_nan() { nan } else { saturate(rounding.whole(a) as i128) };
    match from {
        Type::F32 => d.unary(move |a| convert(flush(a, ftz).into())),
        Type::F64 => d.unary(convert),
        _ => unsupported(),
    }
}

fn to_half(to: Type, d: &mut Decoder, max: f32, round: impl Fn(f32) -> u16 + Pure) -> Decoded<Action> {
    d.expect(&["rn"])?;
    let limit = if d.flag("satfinite") { max } else { f32::INFINITY };
    let narrow = move |value: f32| if value.is_nan() { CANONICAL_HALF_NAN } else { round(value.clamp(-limit, limit)) };
    match to.width() {
        16 => d.unary(narrow),
        _ => d.binary(move |high, low| u32::from(narrow(high)) << 16 | u32::from(narrow(low))),
    }
}

fn to_e4m3_pair(d: &mut Decoder) -> Decoded<Action> {
    d.needs_target(89)?;
    d.expect(&["rn", "satfinite"])?;
    let Type::F32 = d.ty()? else { return unsupported() };
    d.binary(|high, low| u16::from_be_bytes([e4m3::encode(high), e4m3::encode(low)]))
}
