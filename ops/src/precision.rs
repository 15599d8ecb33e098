use crate::{Dtype, KvCacheDtype};

use crate::Element;

/// The formats that a device is made for. A GPU compiles no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precision {
    pub dtype: Dtype,
    /// Whether weights may be quantised, in any [`Packing`](crate::Packing).
    pub packed_weights: bool,
    pub kv_cache: KvCacheDtype,
}

impl Precision {
    /// The power of two by which a sublayer is scaled down, from the input of its row-parallel product to the
    /// residual. An activation, or one rank's share of a sum, can pass f16's 65,504 where the whole sum does not.
    pub fn overflow_scale(self) -> f32 {
        if self.dtype == Dtype::F16 { 64.0 } else { 1.0 }
    }

    /// What the KV cache holds.
    pub fn kv_cache_element(self) -> Element {
        if self.kv_cache == KvCacheDtype::Fp8 { Element::Fp8 } else { Element::Half(self.dtype) }
    }
}

/// Everything at 16 bits.
impl From<Dtype> for Precision {
    fn from(dtype: Dtype) -> Self {
        Self { dtype, packed_weights: false, kv_cache: KvCacheDtype::Auto }
    }
}
