//! The shape rules of an op. They are checked once, before it runs, so that the back ends can trust them.

use crate::element::Element;
use crate::precision::Precision;
use crate::tensor::Tensor;

/// The number formats of the device that will run an op.
#[derive(Clone, Copy)]
pub(crate) struct Formats {
    pub precision: Precision,
    /// What [`Device::activation_dtype`](crate::Device::activation_dtype) returns.
    pub activation: Element,
}

impl Formats {
    /// The format of weights that are not quantised.
    pub fn half(self) -> Element {
        Element::Half(self.precision.dtype)
    }
}

pub(crate) trait Validate {
    /// Every tensor that the op reads or writes.
    fn tensors(&self) -> Vec<Tensor>;

    fn shapes_agree(&self, formats: Formats) -> bool;
}
