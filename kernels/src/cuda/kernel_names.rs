//! The entry points of the compiled kernels.

use std::ffi::CStr;

use crate::{Code, Tensor};

#[rustfmt::skip]
const KERNELS: [&CStr; 22] = [
    c"activate", c"add_bias", c"attend", c"choose_experts", c"combine_experts", c"copy_blocks", c"edit_logits",
    c"embed", c"flash_decode", c"flash_merge", c"flash_prefill", c"layer_norm", c"mask_logits", c"nucleus", c"pool",
    c"rms_norm", c"rotate", c"sample", c"sort_choices", c"sum", c"summarize_logits", c"top_logits",
];

const FP8_KERNELS: [&CStr; 3] = [c"quantize_fp8", c"unpack_fp8", c"rescale_fp8"];

/// The versions of one kernel: for 16-bit weights if there is one, and then for int4, int8 and FP8.
#[derive(Clone, Copy)]
pub(super) struct Versions(Option<&'static CStr>, [&'static CStr; 3]);

pub(super) const MATMUL_8: Versions =
    Versions(Some(c"matmul_8_half"), [c"matmul_8_int4", c"matmul_8_int8", c"matmul_8_fp8"]);
pub(super) const MATMUL_FEW: Versions =
    Versions(Some(c"matmul_few_half"), [c"matmul_few_int4", c"matmul_few_int8", c"matmul_few_fp8"]);
pub(super) const MATMUL_MANY: Versions = Versions(None, [c"matmul_many_int4", c"matmul_many_int8", c"matmul_many_fp8"]);
pub(super) const WIDEN: Versions = Versions(None, [c"widen_int4", c"widen_int8", c"widen_fp8"]);
pub(super) const EXPERTS_FEW: Versions =
    Versions(Some(c"experts_few_half"), [c"experts_few_int4", c"experts_few_int8", c"experts_few_fp8"]);
pub(super) const EXPERTS_MANY: Versions =
    Versions(Some(c"experts_many_half"), [c"experts_many_int4", c"experts_many_int8", c"experts_many_fp8"]);

impl Versions {
    pub fn for_weights(self, weights: Tensor) -> &'static CStr {
        match weights.packing.map(|packing| packing.code) {
            None => self.0.expect("cuBLAS takes the large products of 16-bit weights"),
            Some(Code::Int4) => self.1[0],
            Some(Code::Int8) => self.1[1],
            Some(Code::Fp8) => self.1[2],
        }
    }
}

/// Every kernel in a module.
pub(super) fn all(packed_weights: bool) -> impl Iterator<Item = &'static CStr> {
    let all = [MATMUL_8, MATMUL_FEW, MATMUL_MANY, WIDEN, EXPERTS_FEW, EXPERTS_MANY].into_iter();
    let packed = all.clone().flat_map(|Versions(_, packed)| packed).chain(FP8_KERNELS);
    KERNELS.into_iter().chain(all.filter_map(|Versions(half, _)| half)).chain(packed.filter(move |_| packed_weights))
}
