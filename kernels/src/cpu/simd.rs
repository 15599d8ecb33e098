//! Vectors of 16 lanes. The kernels are written once over [`Isa`], which `x86.rs` and `portable.rs` implement.

use bytemuck::Pod;

use super::format::Format;

pub(super) const LANES: usize = 16;

/// An instruction set. Holding a value proves that this processor has it.
pub(super) trait Isa: QuantOps + Send + Sync {
    /// The lanes may be in any order, so long as `store` undoes what `load` did.
    type Lanes: Pod;

    /// Runs `work` with the instruction set enabled. Only code that is inlined into it benefits.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;
    /// Hints that `address` will be read soon. It need not be valid.
    fn prefetch(self, _address: *const u8) {}
    fn zero(self) -> Self::Lanes;
    fn load<F: Format>(self, bits: &[F::Bits; LANES]) -> Self::Lanes;
    /// `sum + factor × lanes`
    fn add_scaled(self, sum: Self::Lanes, factor: f32, lanes: Self::Lanes) -> Self::Lanes;
    fn store<F: Format>(self, lanes: Self::Lanes) -> [f32; LANES];

    /// `a × b + c`, fused where that is faster.
    #[inline(always)]
    fn mul_add(a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    #[inline(always)]
    fn narrow<F: Format>(self, values: &[f32; LANES]) -> [F::Bits; LANES] {
        values.map(F::narrow)
    }
}

/// A vector of weights as f32, for an op that applies it to many rows.
pub(super) fn widened<F: Format>(isa: impl Isa, bits: &[F::Bits]) -> Vec<f32> {
    let ((chunks, rest), mut values) = (bits.as_chunks(), Vec::with_capacity(bits.len()));
    isa.enable(
        #[inline(always)]
        || {
            for chunk in chunks {
                values.extend(isa.store::<F>(isa.load::<F>(chunk)));
            }
        },
    );
    values.extend(rest.iter().copied().map(F::widen));
    values
}

/// Rounds `values` into the start of `bits`.
#[inline(always)]
pub(super) fn narrow_into<F: Format>(isa: impl Isa, values: &[f32], bits: &mut [F::Bits]) {
    let ((chunks, rest), (bit_chunks, bit_rest)) = (values.as_chunks(), bits[..values.len()].as_chunks_mut());
    for (bits, chunk) in bit_chunks.iter_mut().zip(chunks) {
        *bits = isa.narrow::<F>(chunk);
    }
    bit_rest.iter_mut().zip(rest).for_each(|(bits, value)| *bits = F::narrow(*value));
}

/// The operations of the quantised products. A lane is 32 bits, which each method takes as an integer or as an f32.
pub(super) trait QuantOps: Copy {
    type Vector: Copy;

    /// Whether there are enough registers for the sums of several panels.
    const HAS_MANY_REGISTERS: bool = false;
    /// Whether [`add_pair_products`](Self::add_pair_products) is faster than two products of floats.
    const HAS_FAST_PAIRS: bool = true;
    /// Whether [`add_byte_products`](Self::add_byte_products) is right for every unsigned byte, and not only for small ones.
    const HAS_VNNI: bool = true;

    fn vector(self, words: &[u32; LANES]) -> Self::Vector;
    /// A lane for each byte.
    fn widen_bytes(self, bytes: &[u8; LANES]) -> Self::Vector;
    fn floats(self, vector: Self::Vector) -> [f32; LANES];
    fn splat(self, word: u32) -> Self::Vector;
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_left(self, vector: Self::Vector, bits: u32) -> Self::Vector;
    fn shift_right(self, vector: Self::Vector, bits: u32) -> Self::Vector;
    /// These two give one byte of each 16 bits, as an unsigned 16-bit integer.
    fn low_bytes(self, vector: Self::Vector) -> Self::Vector;
    fn high_bytes(self, vector: Self::Vector) -> Self::Vector;
    /// Replaces each byte, which must be below 16, by that entry of `table`, whose 16 bytes repeat four times.
    fn look_up(self, table: Self::Vector, indices: Self::Vector) -> Self::Vector;
    /// Adds the dot product of each lane's four bytes to `sum`, as VNNI does. No signed byte may be -128.
    fn add_byte_products(self, sum: Self::Vector, unsigned: Self::Vector, signed: Self::Vector) -> Self::Vector;

    /// The same for unsigned bytes below 128. Without VNNI, a lane holds two sums of 16 bits, which saves an instruction
    /// in three. The caller must [widen](Self::widen_sums) them before they overflow.
    #[inline(always)]
    fn add_small_products(self, sum: Self::Vector, unsigned: Self::Vector, signed: Self::Vector) -> Self::Vector {
        self.add_byte_products(sum, unsigned, signed)
    }

    /// Makes one sum of 32 bits of what [`add_small_products`](Self::add_small_products) has left in each lane.
    #[inline(always)]
    fn widen_sums(self, sums: Self::Vector) -> Self::Vector {
        sums
    }

    /// Adds the dot product of each lane's two signed 16-bit integers to `sum`.
    fn add_pair_products(self, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn to_floats(self, integers: Self::Vector) -> Self::Vector;
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn multiply(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `sum + a × b`
    fn multiply_add(self, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `sum - a × b`
    fn multiply_subtract(self, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
}

/// Fills `output` with the first of `lanes`.
#[inline(always)]
pub(super) fn store_start(lanes: [f32; LANES], output: &mut [f32]) {
    // If this were inlined, the compiler would make one call of `memcpy` for both cases.
    #[cold]
    #[inline(never)]
    fn store_part(lanes: [f32; LANES], output: &mut [f32]) {
        output.copy_from_slice(&lanes[..output.len()]);
    }
    match output.first_chunk_mut() {
        Some(whole) => *whole = lanes,
        None => store_part(lanes, output),
    }
}
