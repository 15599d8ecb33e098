//! The number formats of a model.

use crate::dtype::{Dtype, KvCacheDtype};
use crate::element::Element;
use crate::packing::Encodings;

/// The formats that a device supports. A GPU compiles its kernels for these alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precision {
    pub dtype: Dtype,
    /// Those that quantised weights may have.
    pub packed_weights: Encodings,
    pub kv_cache: KvCacheDtype,
}

impl Precision {
    /// A power of two that keeps f16 from overflowing. The input of each row-parallel product is divided by it, and the
    /// output is multiplied by it when it is added to the f32 residual. An activation, or one rank's partial sum, can
    /// exceed f16's 65,504 even where the whole sum does not.
    pub fn overflow_scale(self) -> f32 {
        if self.dtype == Dtype::F16 { 64.0 } else { 1.0 }
    }

    /// The format of the keys and values in the cache.
    pub fn kv_cache_element(self) -> Element {
        if self.kv_cache == KvCacheDtype::Fp8 { Element::Fp8 } else { Element::Half(self.dtype) }
    }
}

/// Everything at 16 bits.
impl From<Dtype> for Precision {
    fn from(dtype: Dtype) -> Self {
        Self { dtype, packed_weights: Encodings::NONE, kv_cache: KvCacheDtype::Auto }
    }
}
