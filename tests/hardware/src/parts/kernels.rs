//! Every kernel against the CPU op, in both formats, at each head size and group.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use shardwright_kernels::check::{Heads, against_cpu};
use shardwright_kernels::cuda::SmallProducts::{self, Cublas, Own};
use shardwright_kernels::cuda::{Cuda, GpuInfo};
use shardwright_planner::Dtype::{self, Bf16, F16};

use super::alone;
use crate::Size;

const HEAD_SIZES: [usize; 4] = [64, 96, 128, 256];
/// One more than the tensor-core attention takes, so that the plain kernel is checked too.
const LARGEST_GROUP: usize = 17;

/// One compilation of the kernels, and its cases: a group, and what multiplies small batches.
struct Sweep {
    dtype: Dtype,
    head_dim: usize,
    cases: Vec<(usize, SmallProducts)>,
}

fn sweeps(size: Size) -> Vec<Sweep> {
    match size {
        Size::Full => {
            let cases = Vec::from_iter((1..=LARGEST_GROUP).flat_map(|group| [Own, Own, Cublas].map(|by| (group, by))));
            let in_format = |dtype| HEAD_SIZES.map(|head_dim| Sweep { dtype, head_dim, cases: cases.clone() });
            [Bf16, F16].into_iter().flat_map(in_format).collect()
        }
        Size::Small => vec![
            Sweep { dtype: Bf16, head_dim: 64, cases: vec![(16, Own), (LARGEST_GROUP, Cublas)] },
            Sweep { dtype: F16, head_dim: 96, cases: vec![(3, Own)] },
            Sweep { dtype: Bf16, head_dim: 128, cases: vec![(4, Own)] },
            Sweep { dtype: F16, head_dim: 256, cases: vec![(1, Own)] },
        ],
    }
}

/// Goes on after a failure: time on a GPU is scarce, and which sweeps fail says much about why.
pub fn against_the_cpu(gpu: &GpuInfo, size: Size) -> Result<()> {
    let (mut failures, mut first_seed) = (0, 0);
    for sweep in sweeps(size) {
        let (start, cases) = (Instant::now(), sweep.cases.len());
        let outcome = sweep.run(gpu, first_seed);
        failures += usize::from(outcome.is_err());
        first_seed += cases;
        let agreed = |()| format!("{cases} of {cases} cases agree, in {:.1?}", start.elapsed());
        let verdict = outcome.map_or_else(|error| format!("{error:#}"), agreed);
        println!("{}, head size {}: {verdict}", sweep.dtype.name(), sweep.head_dim);
    }
    ensure!(failures == 0, "{failures} of the sweeps failed");
    Ok(())
}

impl Sweep {
    fn run(&self, gpu: &GpuInfo, first_seed: usize) -> Result<()> {
        let mut device = Cuda::new(gpu, self.dtype, self.head_dim, alone())?;
        (first_seed..).zip(&self.cases).try_for_each(|(seed, &(group, products))| {
            device.choose_small_products(products);
            let heads = Heads { kv_heads: 1 + seed % 2, group, head_dim: self.head_dim };
            against_cpu(&mut device, heads, seed as u64)
                .with_context(|| format!("{heads:?}, small products by {products:?}"))
        })
    }
}
