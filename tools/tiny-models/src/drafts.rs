//! Draft models for speculative decoding.

use half::bf16;

use crate::checkpoint::TinyModel;

impl TinyModel {
    /// The same model with noise on every matrix, so that as a draft it is often right and often wrong.
    pub fn blurred(mut self) -> Self {
        let mut random = fastrand::Rng::with_seed(11);
        for tensor in self.tensors.values_mut().filter(|tensor| tensor.shape.len() > 1) {
            let blur = |value: &mut f32| *value = bf16::from_f32(*value * (0.92 + 0.16 * random.f32())).to_f32();
            tensor.values.iter_mut().for_each(blur);
        }
        self
    }
}
