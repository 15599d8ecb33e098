//! Chunked prefill's chunk size: how many prompt tokens may share a step with decodes, which they delay.

use std::time::Duration;

/// What a prompt may add to the time between two tokens. A fast GPU does a whole step in less.
const DELAY: Duration = Duration::from_millis(125);
/// With fewer tokens than this, or than this part of a step, a slow device would mostly be reading weights.
const LEAST: usize = 16;

pub struct PrefillBudget {
    least: usize,
    tokens: usize,
}

impl PrefillBudget {
    pub fn new(step_tokens: usize) -> Self {
        let least = LEAST.max(step_tokens / LEAST);
        Self { least, tokens: least }
    }

    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Learns from a step, unless it had too few prompt tokens to say what they cost.
    pub fn observe(&mut self, tokens: usize, prompt_tokens: usize, took: Duration) {
        if prompt_tokens >= self.least {
            self.tokens = self.least.max((tokens as f64 * DELAY.div_duration_f64(took)) as usize);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::PrefillBudget;

    /// Beside four decodes, on a device with these costs for a step and for a token.
    fn settled(step_tokens: usize, step_micros: usize, token_micros: usize) -> usize {
        let mut budget = PrefillBudget::new(step_tokens);
        for _ in 0..20 {
            let prompt = budget.tokens().min(step_tokens - 4);
            budget.observe(
                4 + prompt,
                prompt,
                Duration::from_micros((step_micros + token_micros * (4 + prompt)) as u64),
            );
            budget.observe(4, 0, Duration::from_secs(1));
        }
        budget.tokens()
    }

    #[test]
    fn a_fast_device_is_not_held_back_and_a_slow_one_still_gets_on() {
        assert!(settled(2048, 4000, 25) >= 2048);
        assert!((100..125).contains(&settled(256, 20_000, 1000)));
        assert_eq!(settled(256, 500_000, 50_000), 16);
    }
}
