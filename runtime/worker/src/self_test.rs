//! What a rank checks of its own device during the warmup.

use std::hash::{DefaultHasher, Hasher};

use anyhow::{Result, bail};
use shardwright_kernels::check::against_cpu;
use shardwright_kernels::cuda::SmallProducts;
use shardwright_kernels::{Heads, Mixers, RecurrentHeads};
use shardwright_planner::layout::{Action, BatchShape, Buffer};

use crate::model_runner::ModelRunner;

impl ModelRunner {
    pub fn check_kernels(&mut self, small_products: SmallProducts) -> Result<()> {
        // Further heads would take longer, and reach no other code.
        let with_few_heads = |Mixers { attention, recurrent }| Mixers {
            attention: attention.map(|kind| kind.map(|heads| Heads { kv_heads: heads.kv_heads.min(2), ..heads })),
            recurrent: recurrent.map(|heads| RecurrentHeads { key_heads: heads.key_heads.min(2), ..heads }),
        };
        let layouts = self.plan.ranks()[self.rank].with_draft();
        let mut all = Vec::from_iter(layouts.map(|layout| with_few_heads(layout.mixers())));
        all.dedup();
        // Large products check cuBLAS in any case, so small ones check our kernel if it may be used.
        self.choose(if small_products == SmallProducts::Cublas { small_products } else { SmallProducts::Own });
        all.into_iter().try_for_each(|mixers| against_cpu(self.backend.device(), mixers, 1))?;
        self.choose(small_products);
        Ok(())
    }

    /// Sums known values by the all-reduce of a batch of so many tokens.
    pub fn check_all_reduce(&mut self, tokens: usize) -> Result<()> {
        let (layout, device) = self.layout_and_device();
        let (rank, ranks) = (layout.shard.rank, layout.shard.world_size);
        let mut pass = layout.lower_each_kind_of_layer(BatchShape::prefill(tokens, 0))?.into_iter();
        let Some(Action::AllReduce { values, exchange }) =
            pass.find_map(|each| Some(each.action).filter(|action| matches!(action, Action::AllReduce { .. })))
        else {
            bail!("the pass has no all-reduce")
        };
        // Whole numbers so small that their sum is exact in any order, even in bf16. No two ranks have the same.
        let known = |rank: usize| {
            (0..251).map(move |index: usize| ((index * index + index * rank) % 251 % (1 + 256 / ranks)) as f32)
        };
        let own = values.element.encode(&known(rank).collect::<Vec<_>>());
        device.write(values.offset, &own.repeat(values.bytes().div_ceil(own.len()))[..values.bytes()])?;

        let parts = device.all_reduce(values, exchange)?;
        let parts = device.read_floats(parts)?;
        let (first, rest) = parts.split_at(values.count());
        let (mut sums, mut expected) = (first.to_vec(), [0.0; 251]);
        rest.iter().zip((0..first.len()).cycle()).for_each(|(part, index)| sums[index] += part);
        (0..ranks).flat_map(|rank| known(rank).enumerate()).for_each(|(index, value)| expected[index] += value);
        let fault = sums.into_iter().zip(expected.iter().cycle()).find(|(got, expected)| got != *expected);
        fault.map_or(Ok(()), |(got, expected)| bail!("the sum over the ranks is {got} where it should be {expected}"))
    }

    pub fn check_all_gather(&mut self) -> Result<()> {
        let (layout, device) = self.layout_and_device();
        let (rank, rows) = (layout.shard.rank, layout.sampler(0)?.1.results);
        let own = rows.part(rank..rank + 1);
        device.write(own.offset, &own.element.encode(&vec![rank as f32 + 1.0; own.columns]))?;
        device.all_gather(rows)?;
        let mut found = device.read_floats(rows)?.into_iter().enumerate();
        let fault = found.find(|(index, got)| *got != (index / rows.columns + 1) as f32);
        fault.map_or(Ok(()), |(index, got)| {
            bail!("a gathered value is {got} where it should be {}", index / rows.columns + 1)
        })
    }

    pub fn hash_residual(&mut self, tokens: usize) -> Result<u64> {
        let mut bytes = vec![0; tokens * self.plan.model().hidden as usize * size_of::<f32>()];
        let (layout, device) = self.layout_and_device();
        device.read(layout.workspace.region(Buffer::Residual).offset, &mut bytes)?;
        let mut hasher = DefaultHasher::new();
        hasher.write(&bytes);
        Ok(hasher.finish())
    }

    fn choose(&mut self, small_products: SmallProducts) {
        if let Some(cuda) = self.backend.cuda() {
            cuda.choose_small_products(small_products);
        }
    }
}
