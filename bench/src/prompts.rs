//! Random token ids, so that a cache finds only the prefix that the workload asks to share.

use std::iter::repeat_with;

use fastrand::Rng;

use crate::workload::Workload;

pub struct Prompts {
    shared: Vec<u32>,
    length: usize,
    vocabulary: u32,
}

impl Prompts {
    pub fn new(workload: &Workload, vocabulary: u32) -> Self {
        let mut random = Rng::with_seed(!workload.seed);
        let shared = repeat_with(|| random.u32(..vocabulary)).take(workload.shared_tokens as usize).collect();
        Self { shared, length: workload.prompt_tokens as usize, vocabulary }
    }

    pub fn next(&self, random: &mut Rng) -> Vec<u32> {
        self.shared.iter().copied().chain(repeat_with(|| random.u32(..self.vocabulary))).take(self.length).collect()
    }
}
