//! The checks that stand between starting and being ready.

use std::collections::BTreeSet;
use std::iter::once;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use shardwright_kernels::{BLOCK, SampleRequest, SampleResult};
use shardwright_planner::{BLOCK_TOKENS, Plan};

use crate::batch::{Batch, doubling_sizes};
use crate::command::Command;
use crate::replica::Replica;
use crate::running_batch::RunningBatch;

/// The checks that have passed, in order.
#[derive(Default, Serialize)]
pub struct WarmupReport(Vec<Passed>);

#[derive(Serialize)]
struct Passed {
    check: &'static str,
    seconds: f64,
}

impl WarmupReport {
    pub(super) fn check<T>(&mut self, check: &'static str, run: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let outcome = run().with_context(|| format!("the warmup failed its {check} check"))?;
        let seconds = start.elapsed().as_secs_f64();
        tracing::info!("the warmup passed its {check} check in {seconds:.3} s");
        self.0.push(Passed { check, seconds });
        Ok(outcome)
    }
}

/// At many sizes, since NCCL chooses a route by the size, and connects each at its first use. Every collective is a
/// command of its own, so that no rank is still in one while another loads the next.
pub fn check_collectives(replica: &Replica, plan: &Plan) -> Result<()> {
    doubling_sizes(plan).try_for_each(|tokens| replica.run(Command::CheckAllReduce { tokens: tokens as usize }))?;
    replica.run(Command::CheckAllGather)
}

/// cuBLAS and NCCL load code and take memory for each new shape, which must happen before measuring.
pub fn rehearse_every_shape(replica: &Replica, plan: &Plan) -> Result<()> {
    let sizes: BTreeSet<u64> = doubling_sizes(plan).chain(plan.graph_sizes()).collect();
    sizes.into_iter().map(|tokens| widest_batch(plan, tokens)).try_for_each(|batch| {
        replica.run(Command::LoadLibraries(batch.shape()))?;
        RunningBatch::launch(replica, batch)?.finish().map(drop)
    })
}

pub struct Outputs {
    samples: Vec<SampleResult>,
    /// A hash of each rank's hidden state.
    hidden: Vec<u64>,
}

pub fn run_the_largest_batches(replica: &Replica, plan: &Plan) -> Result<Vec<Outputs>> {
    let run = |batch: Batch| {
        let tokens = batch.token_ids.len();
        Ok(Outputs {
            samples: RunningBatch::launch(replica, batch)?.finish()?.1,
            hidden: replica.call(Command::HashResidual { tokens })?,
        })
    };
    let each_graph = plan.graph_sizes().into_iter().map(|size| widest_batch(plan, size));
    [widest_batch(plan, plan.max_batch_tokens()), deepest_batch(plan)].into_iter().chain(each_graph).map(run).collect()
}

pub fn check_outputs(replica: &Replica, outputs: &[Outputs]) -> Result<()> {
    for Outputs { samples, hidden } in outputs {
        ensure!(samples.iter().all(SampleResult::is_finite), "the logits are NaN or infinite: the weights overflow");
        if let Some(rank) = hidden.iter().position(|hash| *hash != hidden[0]) {
            bail!("{} and {} ended with different hidden states", replica.name(0), replica.name(rank));
        }
    }
    Ok(())
}

/// Up to `tokens` tokens over as many sequences as a batch can have, in the last blocks of the cache.
fn widest_batch(plan: &Plan, tokens: u64) -> Batch {
    let groups = plan.ranks()[0].kv_cache_groups().len();
    let blocks_per_group = plan.kv_blocks() / groups as u64;
    let sequences = tokens.min(plan.max_batch_sequences()).min(blocks_per_group);
    let longest = plan.max_context_tokens().min(blocks_per_group / sequences * BLOCK_TOKENS);
    let (mut batch, mut blocks) = (Batch::default(), (0..plan.kv_blocks() as u32).rev());
    let mut random = fastrand::Rng::with_seed(tokens);
    for index in 0..sequences {
        let length = longest.min((tokens + index) / sequences) as usize;
        let prompt: Vec<u32> = (0..length).map(|_| random.u32(..plan.model().vocab as u32)).collect();
        let own: Vec<u32> = blocks.by_ref().take(groups * length.div_ceil(BLOCK)).collect();
        batch.push(&prompt, 0, own.chunks(length.div_ceil(BLOCK)).map(|table| (0, table)), once(greedy()));
    }
    batch
}

/// One token at the very end of the context. Its whole past is one block, over and over, so nothing needs prefilling.
fn deepest_batch(plan: &Plan) -> Batch {
    let (position, mut batch) = (plan.max_context_tokens() as usize - 1, Batch::default());
    let groups = plan.ranks()[0].kv_cache_groups().iter().zip((0..plan.kv_blocks() as u32).rev());
    let tables = Vec::from_iter(groups.map(|(group, block)| {
        let first = group.first_block(position);
        (first, vec![block; position / BLOCK + 1 - first])
    }));
    batch.push(&[0], position, tables.iter().map(|(first, blocks)| (*first, &blocks[..])), once(greedy()));
    batch
}

fn greedy() -> SampleRequest {
    SampleRequest::new(0, 0.0, f32::NEG_INFINITY)
}
