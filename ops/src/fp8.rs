//! FP8 in its E4M3 form: a sign, four bits of exponent and three of mantissa. `fp8.cuh` does the same on the GPU.

pub const LARGEST: f32 = 448.0;
/// How far left the seven bits of exponent and mantissa move to become those of an f32.
pub const SHIFT: u32 = 20;
/// Shifting the bits keeps FP8's exponent bias, so the f32 is too small by this factor.
const REBIAS: f32 = (1u128 << 120) as f32;

pub fn is_nan(code: u8) -> bool {
    code & 0x7f == 0x7f
}

/// Converts to f32, exactly. The code must not be NaN.
#[inline(always)]
pub fn widen(code: u8) -> f32 {
    f32::from_bits(u32::from(code & 0x80) << 24 | u32::from(code & 0x7f) << SHIFT) * REBIAS
}

/// Converts to FP8: rounds to nearest, ties to even, and saturates at ±448.
#[inline(always)]
pub fn narrow(value: f32) -> u8 {
    let bits = (value.abs().min(LARGEST) / REBIAS).to_bits();
    let magnitude = (bits + (1 << (SHIFT - 1)) - 1 + (bits >> SHIFT & 1)) >> SHIFT;
    (value.to_bits() >> 24 & 0x80 | magnitude) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_corners_of_the_format() {
        let corners = [(0x00, 0.0), (0x01, 1.0 / 512.0), (0x08, 1.0 / 64.0), (0x38, 1.0), (0x7e, 448.0), (0xc4, -3.0)];
        for (code, value) in corners {
            assert_eq!(widen(code), value);
        }
        assert_eq!([narrow(1e9), narrow(f32::NEG_INFINITY)], [0x7e, 0xfe]);
    }

    #[test]
    fn values_round_to_the_nearest_code_and_ties_to_the_even_one() {
        for code in (0..0x7e).chain(0x80..0xfe) {
            let between = |share: f32| narrow(widen(code) + share * (widen(code + 1) - widen(code)));
            assert_eq!([0.0, 0.49, 0.5, 0.51].map(between), [code, code, code + code % 2, code + 1]);
        }
    }
}
