use anyhow::Result;
use shardwright_kernels::Element;
use shardwright_planner::{Dtype, TensorSlice};

use super::Checkpoint;

/// A prime, so that rows do not repeat.
const RANDOM_VALUES: usize = 1_000_003;
const RANDOM_SPREAD: f32 = 0.03;

pub enum Weights {
    Files(Checkpoint),
    /// One run of random values, over and over: for measuring speed without a download.
    Random(Vec<u8>),
}

impl Weights {
    pub fn random(dtype: Dtype) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let values: Vec<f32> = (0..RANDOM_VALUES).map(|_| (2.0 * random.f32() - 1.0) * RANDOM_SPREAD).collect();
        Self::Random(Element::Half(dtype).encode(&values))
    }

    /// Hands `slice` to `store` in chunks, each with its arena offset.
    pub fn read(&self, slice: &TensorSlice, mut store: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        match self {
            Self::Files(checkpoint) => checkpoint.read(slice, store),
            Self::Random(run) => {
                let bytes = slice.rows.clone().count() * slice.columns.clone().count() * Dtype::BYTES as usize;
                let mut starts = (0..bytes).step_by(run.len());
                starts.try_for_each(|start| store(slice.offset + start as u64, &run[..run.len().min(bytes - start)]))
            }
        }
    }
}
