//! Comparison and selection.

use super::error::unsupported;
use super::float::flush;
use super::lanewise::with_integer;
use super::{Decoded, Decoder};
use crate::exec::Action;
use crate::ptx::Type;

// Each way in which two values can relate is a bit, and a comparison is the mask of those for which it is true.
const LESS: u64 = 1;
const EQUAL: u64 = 2;
const GREATER: u64 = 4;
const UNORDERED: u64 = 8;

const EQUALITIES: [(&str, u64); 2] = [("eq", EQUAL), ("ne", LESS | GREATER)];
const ORDERS: [(&str, u64); 4] = [("lt", LESS), ("le", LESS | EQUAL), ("gt", GREATER), ("ge", GREATER | EQUAL)];
const UNSIGNED_ORDERS: [(&str, u64); 4] =
    [("lo", LESS), ("ls", LESS | EQUAL), ("hi", GREATER), ("hs", GREATER | EQUAL)];
const NAN_AWARE: [(&str, u64); 8] = [
    ("equ", UNORDERED | EQUAL),
    ("neu", UNORDERED | LESS | GREATER),
    ("ltu", UNORDERED | LESS),
    ("leu", UNORDERED | LESS | EQUAL),
    ("gtu", UNORDERED | GREATER),
    ("geu", UNORDERED | GREATER | EQUAL),
    ("num", LESS | EQUAL | GREATER),
    ("nan", UNORDERED),
];

pub fn set_predicate(d: &mut Decoder) -> Decoded<Action> {
    let ty = d.ty()?;
    let comparisons: &[&[(&str, u64)]] = match ty {
        Type::Signed(_) => &[&EQUALITIES, &ORDERS],
        Type::Unsigned(_) => &[&EQUALITIES, &ORDERS, &UNSIGNED_ORDERS],
        Type::F32 | Type::F64 => &[&EQUALITIES, &ORDERS, &NAN_AWARE],
        _ => &[&EQUALITIES],
    };
    let Some(accepted) = d.choice(&comparisons.concat()) else { return unsupported() };
    match ty {
        Type::F32 => {
            let ftz = d.flag("ftz");
            d.binary(move |a, b| relation(flush(a, ftz), flush(b, ftz)) & accepted != 0)
        }
        Type::F64 => d.binary(move |a: f64, b: f64| relation(a, b) & accepted != 0),
        _ => with_integer!(ty, T => d.binary(move |a: T, b: T| relation(a, b) & accepted != 0)),
    }
}

#[inline(always)]
fn relation<T: PartialOrd>(a: T, b: T) -> u64 {
    let ordered = (u64::from(a < b) * LESS) | (u64::from(a == b) * EQUAL) | (u64::from(a > b) * GREATER);
    if ordered == 0 { UNORDERED } else { ordered }
}

pub fn select(d: &mut Decoder) -> Decoded<Action> {
    d.ty()?;
    d.ternary(|a: u64, b: u64, first: bool| if first { a } else { b })
}
