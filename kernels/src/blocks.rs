//! The values of the encodings that have a small scale for each block: NVFP4, MXFP4 and symmetric int4.

use half::bf16;
use shardwright_ops::Encoding;

use crate::fp8;

/// By code. The highest bit is the sign.
pub(crate) const E2M1: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
pub(crate) const INT4_ZERO: u8 = 8;
/// Serves weights of up to 2.6.
pub(crate) const FITTED_GLOBAL_SCALE: f32 = 1.0 / 1024.0;

/// The value of a code, before it is scaled.
pub(crate) fn level(encoding: Encoding, code: u8) -> f32 {
    if encoding == Encoding::SymmetricInt4 { f32::from(code) - f32::from(INT4_ZERO) } else { E2M1[usize::from(code)] }
}

/// The value of a block's scale, without the global one.
pub fn block_scale(encoding: Encoding, bytes: &[u8]) -> f32 {
    match encoding {
        Encoding::Nvfp4 => fp8::widen(bytes[0]),
        // So 0 stands for zero and not for 2⁻¹²⁷, and 255, which is NaN, for infinity.
        Encoding::Mxfp4 => f32::from_bits(u32::from(bytes[0]) << 23),
        _ => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
    }
}

/// Rounds one block to the nearest codes, and appends those and its scale.
pub(crate) fn fit(encoding: Encoding, values: &[f32], codes: &mut Vec<u8>, scales: &mut Vec<u8>) {
    let (largest, start) = (values.iter().fold(0.0, |largest, value| value.abs().max(largest)), scales.len());
    match encoding {
        Encoding::Nvfp4 => scales.push(fp8::narrow(largest / 6.0 / FITTED_GLOBAL_SCALE)),
        Encoding::Mxfp4 => scales.push((((largest / 6.0).to_bits() + 0x7f_ffff) >> 23) as u8),
        _ => scales.extend(bf16::from_f32(largest / 7.0).to_le_bytes()),
    }
    let global = if encoding == Encoding::Nvfp4 { FITTED_GLOBAL_SCALE } else { 1.0 };
    let scale = block_scale(encoding, &scales[start..]) * global;
    // The bits of floats that are not negative sort as the floats do.
    let nearest = |value: f32| (0..16).min_by_key(|code| (level(encoding, *code) * scale - value).abs().to_bits());
    codes.extend(values.as_chunks().0.iter().filter_map(|[low, high]| Some(nearest(*low)? | nearest(*high)? << 4)));
}
