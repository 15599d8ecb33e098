//! Logic, shifts and bit fields.

use super::error::unsupported;
use super::{Decoded, Decoder};
use crate::exec::Action;
use crate::ptx::Type;

pub fn logic(name: &str, d: &mut Decoder) -> Decoded<Action> {
    let (Type::Pred | Type::Bits(16..)) = d.ty()? else { return unsupported() };
    match name {
        "and" => d.binary(|a: u64, b: u64| a & b),
        "or" => d.binary(|a: u64, b: u64| a | b),
        "xor" => d.binary(|a: u64, b: u64| a ^ b),
        _ => d.unary(|a: u64| !a),
    }
}

/// A shift by the width or more is not reduced: it shifts everything out.
pub fn shift(name: &str, d: &mut Decoder) -> Decoded<Action> {
    let ty = d.ty()?;
    let extend = ty.extender();
    match (name, ty) {
        ("shl", Type::Bits(16..)) => d.binary(u64::unbounded_shl),
        ("shr", Type::Signed(16..)) => d.binary(move |a, by| (extend(a) as i64).unbounded_shr(by)),
        ("shr", Type::Bits(16..) | Type::Unsigned(16..)) => d.binary(move |a, by| extend(a).unbounded_shr(by)),
        _ => unsupported(),
    }
}

pub fn scan(name: &str, d: &mut Decoder) -> Decoded<Action> {
    let ty = d.ty()?;
    let (extend, unused) = (ty.extender(), 64 - ty.width());
    match (name, ty) {
        ("popc", Type::Bits(32..)) => d.unary(move |a| extend(a).count_ones()),
        ("clz", Type::Bits(32..)) => d.unary(move |a| extend(a).leading_zeros() - unused),
        ("brev", Type::Bits(32..)) => d.unary(move |a: u64| a.reverse_bits() >> unused),
        ("bfind", Type::Unsigned(width @ 32..)) => {
            let as_shift = d.flag("shiftamt");
            let report = move |highest| if as_shift { width - 1 - highest } else { highest };
            d.unary(move |a| extend(a).checked_ilog2().map_or(u32::MAX, report))
        }
        _ => unsupported(),
    }
}

pub fn funnel_shift(d: &mut Decoder) -> Decoded<Action> {
    d.expect(&["b32"])?;
    let (Some(direction), Some(mode)) = (d.one_of(&["l", "r"]), d.one_of(&["clamp", "wrap"])) else {
        return unsupported();
    };
    let (left, clamp) = (direction == "l", mode == "clamp");
    d.ternary(move |low: u32, high: u32, by: u32| {
        let (both, by) = (u64::from(high) << 32 | u64::from(low), if clamp { by.min(32) } else { by % 32 });
        if left { both << by >> 32 } else { both >> by }
    })
}

fn low_bits(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

pub fn extract(d: &mut Decoder) -> Decoded<Action> {
    let ty @ (Type::Unsigned(32..) | Type::Signed(32..)) = d.ty()? else { return unsupported() };
    let extend = ty.extender();
    d.ternary(move |a: u64, start: u32, length: u32| {
        let (start, length) = (start & 0xff, length & 0xff);
        if !ty.is_signed() || length == 0 {
            return extend(a).unbounded_shr(start) & low_bits(length);
        }
        let above = 64 - length.min(64);
        ((extend(a) as i64).unbounded_shr(start) << above >> above) as u64
    })
}

pub fn insert(d: &mut Decoder) -> Decoded<Action> {
    let Type::Bits(32..) = d.ty()? else { return unsupported() };
    d.quaternary(|field: u64, into: u64, start: u32, length: u32| {
        let place = low_bits(length & 0xff).unbounded_shl(start & 0xff);
        into & !place | field.unbounded_shl(start & 0xff) & place
    })
}

/// Each nibble of the selector picks one of eight bytes, or with its top bit that byte's sign.
pub fn permute(d: &mut Decoder) -> Decoded<Action> {
    d.expect(&["b32"])?;
    d.ternary(|low: u32, high: u32, selector: u32| {
        let bytes = u64::from(high) << 32 | u64::from(low);
        u32::from_le_bytes([0, 4, 8, 12].map(|position| {
            let nibble = selector >> position;
            let byte = (bytes >> (8 * (nibble & 7))) as u8;
            if nibble & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
        }))
    })
}

/// Any function of three bits, given by its truth table.
pub fn lookup(d: &mut Decoder) -> Decoded<Action> {
    d.expect(&["b32"])?;
    d.quaternary(|a: u32, b: u32, c: u32, table: u32| {
        let is = |bits: u32, set: u32| if set != 0 { bits } else { !bits };
        let rows = (0..8).filter(|row| table >> row & 1 == 1);
        rows.fold(0, |result, row| result | is(a, row & 4) & is(b, row & 2) & is(c, row & 1))
    })
}
