use bytemuck::Zeroable;

use super::math::{exp, max_of, sum_of};
use super::pool::Parts;
use super::simd::{Format, Isa};
use super::{Kernels, views};
use crate::{Sample, SampleRequest, SampleResult};

/// No value of [`gumbel`] is above this.
const MAX_NOISE: f32 = 17.0;

impl<I: Isa, F: Format> Kernels<'_, I, F> {
    pub fn sample(self, op: Sample) {
        let Self { isa, pool, arena, .. } = self;
        views!(arena; logits: f32 = op.logits, requests: SampleRequest = op.requests, results: SampleResult = op.results);
        let results = Parts::new(results);
        pool.run(requests.len(), &|row| {
            let logits = &logits[row * op.logits.columns..][..op.logits.columns];
            // SAFETY: each task takes its own result.
            let result = unsafe { results.part(row, 1) };
            result[0] = isa.enable(
                #[inline(always)]
                || draw(logits, op.first_token, requests[row]),
            );
        });
    }
}

#[inline(always)]
fn draw(logits: &[f32], first_token: u32, request: SampleRequest) -> SampleResult {
    let SampleRequest { key, temperature, floor, .. } = request;
    let mut result = SampleResult::zeroed();
    let max = max_of(logits, |logit| logit);
    (result.min, result.max) = (-max_of(logits, |logit| -logit), max);
    result.total = sum_of(logits, |logit| exp(logit - max));
    if temperature > 0.0 {
        result.mass = sum_of(logits, |logit| if logit > floor { exp((logit - max) / temperature) } else { 0.0 });
    }
    result.score = f32::NEG_INFINITY;
    for (token, &logit) in (first_token..).zip(logits) {
        if logit > floor && logit + temperature * MAX_NOISE > result.score {
            let score = logit + temperature * gumbel(key, token);
            if score > result.score {
                (result.score, result.logit, result.token) = (score, logit, token);
            }
        }
    }
    result
}

/// Gumbel noise from output number `token` of SplitMix64. `sample.cu` computes the same.
fn gumbel(key: u64, token: u32) -> f32 {
    let mut bits = key.wrapping_add(u64::from(token).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    let uniform = ((bits >> 41) as f32 + 0.5) / (1 << 23) as f32;
    -(-uniform.ln()).ln()
}
