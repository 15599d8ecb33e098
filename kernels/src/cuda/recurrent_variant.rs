//! What the kernels of recurrent layers are compiled with. Head counts are left out, so that all ranks share a program.

use std::ffi::CStr;

use crate::{CONTINUES, MAX_CONV_WIDTH, Mixers, NO_SLOT, Recurrence, RecurrentHeads, SCAN_CHUNK, STATE_RUN};

/// The warps of a block of `scan_chunks`. Each takes [`STATE_RUN`] columns of a head's state.
pub(super) fn scan_warps(heads: RecurrentHeads) -> usize {
    (2..=4).rfind(|warps| heads.value_dim.is_multiple_of(warps * STATE_RUN)).unwrap_or(1)
}

/// Two of `Stage` in `scan_chunks.cu`: 59 KiB for Qwen3.5, and 91 KiB at the largest sizes.
pub(super) fn scan_shared_bytes(heads: RecurrentHeads) -> usize {
    let padding = 4;
    let floats = heads.key_dim + padding + heads.chunk_row() + scan_warps(heads) * STATE_RUN + padding;
    2 * SCAN_CHUNK * floats * size_of::<f32>()
}

/// The macros that the sources need, with their values.
pub(super) fn defines(mixers: Mixers) -> Vec<(String, usize)> {
    let of_heads = |heads: RecurrentHeads| {
        [
            ("DELTA_RULE", usize::from(heads.recurrence == Recurrence::GatedDeltaNet)),
            ("STATE_KEY_DIM", heads.key_dim),
            ("STATE_VALUE_DIM", heads.value_dim),
            ("SCAN_CHUNK", SCAN_CHUNK),
            ("SCAN_WARPS", scan_warps(heads)),
            ("SCAN_SHARED_BYTES", scan_shared_bytes(heads)),
            ("MAX_CONV_WIDTH", MAX_CONV_WIDTH),
            ("NO_SLOT", NO_SLOT as usize),
            ("CONTINUES", CONTINUES as usize),
        ]
    };
    mixers.recurrent.into_iter().flat_map(of_heads).map(|(name, value)| (name.to_owned(), value)).collect()
}

/// The entry points, each with its dynamic shared memory.
pub(super) fn kernels(mixers: Mixers) -> Vec<(&'static CStr, usize)> {
    let Some(heads) = mixers.recurrent else { return Vec::new() };
    let plain = [c"causal_conv", c"gated_rms_norm", c"scan_decode", c"scan_prepare"].map(|name| (name, 0));
    plain.into_iter().chain([(c"scan_chunks", scan_shared_bytes(heads))]).collect()
}
