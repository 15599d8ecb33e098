//! E4M3, the 8-bit float with 4 bits of exponent and 3 of fraction. It has no infinity, and one NaN of each sign.

const NAN: u8 = 0x7f;
const MAX: f32 = 448.0;
const MIN_NORMAL: f32 = 1.0 / 64.0;
/// The distance between subnormal values.
const STEP: f32 = MIN_NORMAL / 8.0;
/// What to add to a normal value's bits to get the top 12 bits of its f32: the biases are 7 and 127.
const REBIAS: u32 = (127 - 7) << 3;
/// The fraction bits that f32 has in addition.
const EXTRA_BITS: u32 = 20;

pub fn decode(bits: u8) -> f32 {
    let magnitude = match bits & 0x7f {
        NAN => f32::NAN,
        subnormal @ ..8 => f32::from(subnormal) * STEP,
        normal => f32::from_bits((u32::from(normal) + REBIAS) << EXTRA_BITS),
    };
    if bits & 0x80 == 0 { magnitude } else { -magnitude }
}

/// Rounds to nearest, ties to even, and saturates.
pub fn encode(value: f32) -> u8 {
    if value.is_nan() {
        return NAN;
    }
    let magnitude = value.abs().min(MAX);
    let bits = if magnitude < MIN_NORMAL {
        (magnitude / STEP).round_ties_even() as u8
    } else {
        let bits = magnitude.to_bits();
        let below_half = (1 << (EXTRA_BITS - 1)) - 1;
        (((bits + below_half + (bits >> EXTRA_BITS & 1)) >> EXTRA_BITS) - REBIAS) as u8
    };
    bits | u8::from(value.is_sign_negative()) << 7
}
