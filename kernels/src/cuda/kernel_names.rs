//! The entry points of the compiled kernels.

use std::ffi::CStr;

use crate::{Encoding, Encodings, Tensor};

#[rustfmt::skip]
const KERNELS: &[&CStr] = &[
    c"activate", c"add_bias", c"attend", c"choose_experts", c"combine_experts", c"copy_blocks", c"copy_columns",
    c"edit_logits", c"embed", c"flash_decode", c"flash_merge", c"flash_prefill", c"layer_norm", c"lora_expand",
    c"lora_shrink", c"mask_logits", c"nucleus", c"pool", c"rms_norm", c"rotate", c"sample", c"sort_choices", c"sum",
    c"summarize_logits", c"top_logits",
];

const FP8_KERNELS: [&CStr; 3] = [c"quantize_fp8", c"unpack_fp8", c"rescale_fp8"];

/// The versions of one kernel: for 16-bit weights, and for each of [`Encoding::ALL`].
#[derive(Clone, Copy)]
pub(super) struct Versions {
    half: &'static CStr,
    packed: [&'static CStr; Encoding::ALL.len()],
    is_compiled_for: fn(Option<Encoding>) -> bool,
}

/// Each encoding's name in `packed.cuh`, after `$prefix`.
macro_rules! names {
    ($prefix:literal, $end:literal) => {
        names!($prefix, $end; "int4", "int8", "fp8", "symmetric_int4", "nvfp4", "mxfp4")
    };
    ($prefix:literal, $end:literal; $($name:literal),+) => {
        [$(concat!($prefix, $name, $end)),+]
    };
}

macro_rules! versions {
    ($kernel:literal, $is_compiled_for:expr) => {{
        let [half] = c_strings(names!($kernel, "\0"; "half"));
        Versions { half, packed: c_strings(names!($kernel, "\0")), is_compiled_for: $is_compiled_for }
    }};
}

const fn c_strings<const N: usize>(names: [&'static str; N]) -> [&'static CStr; N] {
    let (mut strings, mut index) = ([c""; N], 0);
    while index < N {
        let Ok(string) = CStr::from_bytes_with_nul(names[index].as_bytes()) else { panic!("a name lacks its NUL") };
        strings[index] = string;
        index += 1;
    }
    strings
}

pub(super) const MATMUL_8: Versions = versions!("matmul_8_", |_| true);
pub(super) const MATMUL_WIDE: Versions =
    versions!("matmul_wide_", |encoding| encoding.and_then(Encoding::blocks).is_some());
pub(super) const MATMUL_FEW: Versions = versions!("matmul_few_", |_| true);
// cuBLAS takes the large products of 16-bit weights.
pub(super) const MATMUL_MANY: Versions = versions!("matmul_many_", |encoding| encoding.is_some());
pub(super) const WIDEN: Versions = versions!("widen_", |encoding| encoding.is_some());
pub(super) const EXPERTS_WIDE: Versions =
    versions!("experts_wide_", |encoding| encoding.and_then(Encoding::blocks).is_some());
pub(super) const EXPERTS_FEW: Versions = versions!("experts_few_", |_| true);
pub(super) const EXPERTS_MANY: Versions = versions!("experts_many_", |_| true);

impl Versions {
    pub fn takes(self, weights: Tensor) -> bool {
        self.of(weights.packing.map(|packing| packing.encoding)).is_some()
    }

    pub fn for_weights(self, weights: Tensor) -> &'static CStr {
        self.of(weights.packing.map(|packing| packing.encoding)).expect("the kernel was chosen for these weights")
    }

    fn of(self, encoding: Option<Encoding>) -> Option<&'static CStr> {
        let name = encoding.map_or(self.half, |encoding| self.packed[encoding as usize]);
        (self.is_compiled_for)(encoding).then_some(name)
    }
}

/// The compiler's options that say which encodings to compile.
pub(super) fn defines(encodings: Encodings) -> impl Iterator<Item = String> {
    let names = names!("", "").into_iter().zip(Encoding::ALL);
    names.map(move |(name, encoding)| {
        format!("-DHAS_{}={}", name.to_uppercase(), u8::from(encodings.contains(encoding)))
    })
}

/// Every kernel in a module.
pub(super) fn all(encodings: Encodings) -> impl Iterator<Item = &'static CStr> {
    let products =
        [MATMUL_8, MATMUL_WIDE, MATMUL_FEW, MATMUL_MANY, WIDEN, EXPERTS_WIDE, EXPERTS_FEW, EXPERTS_MANY].into_iter();
    let formats = move || [None].into_iter().chain(encodings.iter().map(Some));
    let products = products.flat_map(move |versions| formats().filter_map(move |encoding| versions.of(encoding)));
    let fp8 = FP8_KERNELS.into_iter().filter(move |_| encodings.contains(Encoding::Fp8));
    KERNELS.iter().copied().chain(products).chain(fp8)
}
