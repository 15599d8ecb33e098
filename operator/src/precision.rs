//! Converts the CRD's number formats to the planner's.

use shardwright_crds::{self as crds, InferenceModelSpec};
use shardwright_planner::{KvCacheDtype, Quantization};

pub fn quantization(spec: &InferenceModelSpec) -> Option<Quantization> {
    spec.quantization.map(|asked| match asked {
        crds::Quantization::Int8 => Quantization::Int8,
        crds::Quantization::Int4 => Quantization::Int4,
    })
}

pub fn kv_cache_dtype(spec: &InferenceModelSpec) -> Option<KvCacheDtype> {
    spec.kv_cache_dtype.map(|asked| match asked {
        crds::KvCacheDtype::Auto => KvCacheDtype::Auto,
        crds::KvCacheDtype::Fp8 => KvCacheDtype::Fp8,
    })
}
