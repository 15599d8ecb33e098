//! How a request wants its tokens sampled.

use shardwright_kernels::SampleRequest;

/// Below this, dividing by the temperature overflows, and sampling is as good as greedy.
const COLDEST: f32 = 1e-5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    pub temperature: f32,
    pub top_p: f32,
    /// Zero keeps all.
    pub top_k: usize,
    pub min_p: f32,
    /// Locally typical sampling, from what the others leave. One keeps all.
    pub typical_p: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 1.0, top_p: 1.0, top_k: 0, min_p: 0.0, typical_p: 1.0 }
    }
}

impl Sampling {
    /// The noise follows from the seed and the position alone, so batching and preemption do not change it.
    pub fn request(&self, seed: u64, position: usize) -> SampleRequest {
        let stream = fastrand::Rng::with_seed(seed).u64(..);
        let key = fastrand::Rng::with_seed(stream ^ position as u64).u64(..);
        let mut request = SampleRequest::new(key, 0.0, f32::NEG_INFINITY);
        if !self.is_greedy() {
            (request.temperature, request.top_p) = (self.temperature, self.top_p);
        }
        request
    }

    /// Whether sampling needs a [floor](Self::floor), which the host works out.
    pub fn has_floor(&self) -> bool {
        !self.is_greedy() && (self.top_k > 0 || self.min_p > 0.0 || self.is_typical())
    }

    pub fn is_typical(&self) -> bool {
        !self.is_greedy() && self.typical_p < 1.0
    }

    fn is_greedy(&self) -> bool {
        self.temperature < COLDEST
    }

    /// Min-p and top-k keep the logits above this, given the largest and the k-th.
    pub fn floor(&self, max: f32, kth: Option<f32>) -> f32 {
        let least = (max + self.temperature * self.min_p.ln()).max(kth.unwrap_or(f32::NEG_INFINITY));
        // A GPU may flush a subnormal number to zero.
        least.next_down().min(least - f32::MIN_POSITIVE)
    }
}
