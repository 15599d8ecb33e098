//! The instruction set of any processor: plain Rust, and the reference for the others.

use std::array::from_fn;

use super::format::Format;
use super::simd::{Isa, LANES, QuantOps};

#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Isa for Portable {
    type Lanes = [f32; LANES];

    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn zero(self) -> Self::Lanes {
        [0.0; LANES]
    }

    #[inline(always)]
    fn load<F: Format>(self, bits: &[F::Bits; LANES]) -> Self::Lanes {
        bits.map(F::widen)
    }

    #[inline(always)]
    fn add_scaled(self, sum: Self::Lanes, factor: f32, lanes: Self::Lanes) -> Self::Lanes {
        from_fn(|lane| sum[lane] + factor * lanes[lane])
    }

    #[inline(always)]
    fn store<F: Format>(self, lanes: Self::Lanes) -> [f32; LANES] {
        lanes
    }

    #[inline(always)]
    fn mul_add(a: f32, b: f32, c: f32) -> f32 {
        a * b + c
    }
}

type Plain = [u32; LANES];

fn of_floats<const N: usize>(vectors: [Plain; N], combine: impl Fn([f32; N]) -> f32) -> Plain {
    from_fn(|lane| combine(vectors.map(|vector| f32::from_bits(vector[lane]))).to_bits())
}

impl QuantOps for Portable {
    type Vector = Plain;

    const HAS_FAST_PAIRS: bool = false;

    fn vector(self, words: &Plain) -> Plain {
        *words
    }

    fn widen_bytes(self, bytes: &[u8; LANES]) -> Plain {
        bytes.map(u32::from)
    }

    fn floats(self, vector: Plain) -> [f32; LANES] {
        vector.map(f32::from_bits)
    }

    fn splat(self, word: u32) -> Plain {
        [word; LANES]
    }

    fn and(self, a: Plain, b: Plain) -> Plain {
        from_fn(|lane| a[lane] & b[lane])
    }

    fn add(self, a: Plain, b: Plain) -> Plain {
        from_fn(|lane| a[lane].wrapping_add(b[lane]))
    }

    fn shift_left(self, vector: Plain, bits: u32) -> Plain {
        vector.map(|word| word << bits)
    }

    fn shift_right(self, vector: Plain, bits: u32) -> Plain {
        vector.map(|word| word >> bits)
    }

    fn low_bytes(self, vector: Plain) -> Plain {
        vector.map(|word| word & 0x00ff_00ff)
    }

    fn high_bytes(self, vector: Plain) -> Plain {
        self.low_bytes(self.shift_right(vector, 8))
    }

    fn look_up(self, table: Plain, indices: Plain) -> Plain {
        let entries = bytemuck::bytes_of(&table);
        indices.map(|word| u32::from_le_bytes(word.to_le_bytes().map(|index| entries[usize::from(index % 16)])))
    }

    fn add_byte_products(self, sum: Plain, unsigned: Plain, signed: Plain) -> Plain {
        from_fn(|lane| {
            let pairs = unsigned[lane].to_le_bytes().into_iter().zip(signed[lane].to_le_bytes());
            sum[lane].wrapping_add_signed(pairs.map(|(a, b)| i32::from(a) * i32::from(b as i8)).sum())
        })
    }

    fn add_pair_products(self, sum: Plain, a: Plain, b: Plain) -> Plain {
        let product =
            |lane: usize, shift: u32| i32::from((a[lane] >> shift) as i16) * i32::from((b[lane] >> shift) as i16);
        from_fn(|lane| sum[lane].wrapping_add_signed(product(lane, 0)).wrapping_add_signed(product(lane, 16)))
    }

    fn to_floats(self, integers: Plain) -> Plain {
        integers.map(|word| (word as i32 as f32).to_bits())
    }

    fn min(self, a: Plain, b: Plain) -> Plain {
        of_floats([a, b], |[a, b]| a.min(b))
    }

    fn multiply(self, a: Plain, b: Plain) -> Plain {
        of_floats([a, b], |[a, b]| a * b)
    }

    fn multiply_add(self, sum: Plain, a: Plain, b: Plain) -> Plain {
        of_floats([sum, a, b], |[sum, a, b]| sum + a * b)
    }

    fn multiply_subtract(self, sum: Plain, a: Plain, b: Plain) -> Plain {
        of_floats([sum, a, b], |[sum, a, b]| sum - a * b)
    }
}
