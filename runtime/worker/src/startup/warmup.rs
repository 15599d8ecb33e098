//! The checks that stand between starting and being ready.

use std::collections::BTreeSet;
use std::iter::once;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use shardwright_kernels::{BLOCK, NO_SLOT, SampleRequest};
use shardwright_planner::{BLOCK_TOKENS, Plan, Task};

use crate::batch::{Batch, doubling_sizes};
use crate::command::{Command, Setup};
use crate::replica::Replica;
use crate::running_batch::{PoolingBatch, RunningBatch};

/// A CPU has no libraries to warm, and would take minutes over a long input.
const LONGEST_INPUT_ON_CPU: u64 = 512;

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
    doubling_sizes(plan).try_for_each(|tokens| replica.run(Setup::CheckAllReduce { tokens: tokens as usize }))?;
    // Only samples are gathered.
    if plan.task() == Task::Generate { replica.run(Setup::CheckAllGather) } else { Ok(()) }
}

/// cuBLAS and NCCL load code and take memory for each new shape, which must happen before measuring.
pub fn rehearse_every_shape(replica: &Replica, plan: &Plan) -> Result<()> {
    let sizes: BTreeSet<u64> = doubling_sizes(plan).chain(plan.graph_sizes()).collect();
    sizes.into_iter().map(|tokens| widest_batch(plan, tokens, None)).try_for_each(|batch| {
        batch.passes().try_for_each(|pass| replica.run(Setup::LoadLibraries(pass.shape())))?;
        let of_draft = for_draft(plan, &batch);
        of_draft.into_iter().chain([batch]).try_for_each(|batch| run(replica, batch).map(drop))
    })
}

pub struct Outputs {
    are_finite: bool,
    /// A hash of each rank's hidden state.
    hidden: Vec<u64>,
}

/// Returns whether all its outputs are finite.
pub(super) fn run(replica: &Replica, batch: Batch) -> Result<bool> {
    if batch.is_for_draft {
        return Ok(replica.draft(batch)?.iter().all(|sample| sample.is_finite()));
    }
    if batch.shape().is_encoder {
        return Ok(PoolingBatch::launch(replica, batch)?.finish()?.iter().all(|value| value.is_finite()));
    }
    Ok(RunningBatch::launch(replica, batch)?.finish()?.1.iter().all(|sample| sample.is_finite()))
}

pub fn run_the_largest_batches(replica: &Replica, plan: &Plan) -> Result<Vec<Outputs>> {
    let run = |batch: Batch| {
        let (tokens, of_draft) = (batch.token_ids.len(), for_draft(plan, &batch));
        let outputs =
            Outputs { are_finite: run(replica, batch)?, hidden: replica.call(Command::HashResidual { tokens })? };
        if let Some(batch) = of_draft.filter(|_| outputs.are_finite) {
            ensure!(run(replica, batch)?, "the draft's outputs are NaN or infinite: its weights overflow");
        }
        Ok(outputs)
    };
    let each_graph = |slots| plan.graph_sizes().into_iter().map(move |size| widest_batch(plan, size, slots));
    // The slots are still empty. The check of the kernels has covered what they would add.
    let slots = plan.lora().map(|lora| lora.max_loras);
    [widest_batch(plan, longest(plan, plan.max_batch_tokens()), slots), deepest_batch(plan)]
        .into_iter()
        .chain(each_graph(None))
        .chain(slots.into_iter().flat_map(|slots| each_graph(Some(slots))))
        .map(run)
        .collect()
}

pub fn check_outputs(replica: &Replica, outputs: &[Outputs]) -> Result<()> {
    for Outputs { are_finite, hidden } in outputs {
        ensure!(*are_finite, "the outputs are NaN or infinite: the weights overflow");
        let first_of_stage = |rank: usize| rank - rank % replica.shards();
        if let Some(rank) = (0..hidden.len()).find(|rank| hidden[*rank] != hidden[first_of_stage(*rank)]) {
            let [first, other] = [first_of_stage(rank), rank].map(|rank| replica.name(rank));
            bail!(replica.fault_of(rank, format!("{first} and {other} ended with different hidden states")));
        }
    }
    Ok(())
}

fn for_draft(plan: &Plan, batch: &Batch) -> Option<Batch> {
    plan.ranks()[0].draft().map(|_| batch.for_draft())
}

/// `tokens`, or fewer if they would go through an encoder on the CPU.
fn longest(plan: &Plan, tokens: u64) -> u64 {
    let has_encoder = plan.task() != Task::Generate || plan.model().is_encoder_decoder();
    if has_encoder && !plan.is_on_gpus() { tokens.min(LONGEST_INPUT_ON_CPU) } else { tokens }
}

fn random_tokens(plan: &Plan, length: u64, seed: u64) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(..plan.model().vocab as u32)).collect()
}

/// Up to `tokens` tokens over as many sequences as a batch can have, in the last blocks of the cache and the last
/// state slots. An encoder gets the same tokens as its decoder. The sequences take the `lora_slots` in turn.
pub(super) fn widest_batch(plan: &Plan, tokens: u64, lora_slots: Option<u32>) -> Batch {
    let layout = &plan.ranks()[0];
    let groups = layout.kv_cache_groups().len();
    let tables = groups + usize::from(layout.has_cross_attention());
    let blocks_per_table = plan.kv_blocks().checked_div(tables as u64).unwrap_or(u32::MAX.into());
    let sequences = tokens.min(plan.max_batch_rows()).min(blocks_per_table);
    let longest = plan.max_context_tokens().min(blocks_per_table / sequences * BLOCK_TOKENS);
    let (mut batch, mut blocks) = (Batch::default(), (0..plan.kv_blocks() as u32).rev());
    for index in 0..sequences {
        let prompt = random_tokens(plan, longest.min((tokens + index) / sequences), tokens + index);
        let lora_slot = lora_slots.map(|slots| index as u32 % slots);
        if let Some(pooling) = layout.pooling() {
            batch.push_pooled(&prompt, prompt.len(), pooling);
            batch.use_lora(lora_slot);
            continue;
        }
        let each = prompt.len().div_ceil(BLOCK);
        let own: Vec<u32> = blocks.by_ref().take(tables * each).collect();
        let (own, cross) = own.split_at(groups * each);
        batch.push(&prompt, 0, own.chunks(each).map(|table| (0, table)), once(greedy()));
        batch.keep_state_in(slot_from_end(plan, index));
        batch.use_lora(lora_slot);
        if layout.has_cross_attention() {
            batch.encode(&prompt, cross, lora_slot);
            batch.attend_to(cross, prompt.len());
        }
    }
    batch
}

/// One token at the very end of the context. Its whole past is one block, over and over, so nothing needs prefilling.
/// A recurrent state goes on from what the widest batch left. An encoder takes one input of the whole context.
fn deepest_batch(plan: &Plan) -> Batch {
    let (layout, mut batch) = (&plan.ranks()[0], Batch::default());
    let input = || random_tokens(plan, longest(plan, plan.max_context_tokens()), 0);
    if let Some(pooling) = layout.pooling() {
        batch.push_pooled(&input(), usize::MAX, pooling);
        return batch;
    }
    let position = plan.max_context_tokens() as usize - 1;
    let groups = layout.kv_cache_groups().iter().zip((0..plan.kv_blocks() as u32).rev());
    let tables = Vec::from_iter(groups.map(|(group, block)| {
        let first = group.first_block(position);
        (first, vec![block; position / BLOCK + 1 - first])
    }));
    batch.push(&[0], position, tables.iter().map(|(first, blocks)| (*first, &blocks[..])), once(greedy()));
    batch.keep_state_in(slot_from_end(plan, 0));
    if layout.has_cross_attention() {
        let input = input();
        let blocks = Vec::from_iter(0..input.len().div_ceil(BLOCK) as u32);
        batch.encode(&input, &blocks, None);
        batch.attend_to(&blocks, input.len());
    }
    batch
}

/// A rehearsal may have fewer slots than sequences.
fn slot_from_end(plan: &Plan, index: u64) -> u32 {
    plan.state_slots().checked_sub(index + 1).map_or(NO_SLOT, |slot| slot as u32)
}

fn greedy() -> SampleRequest {
    SampleRequest::new(0, 0.0, f32::NEG_INFINITY)
}
