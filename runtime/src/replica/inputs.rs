//! A step's lists on the device. Where they lie depends only on its shape, if all its tokens decode.

use shardwright_kernels::Element::{F32, U32};
use shardwright_kernels::{Device, Element, Heads, Queries, Result, SampleRequest, SplitKv, Tensor};
use shardwright_planner::Plan;

use super::Step;
use super::sampler::Sampler;

/// From this size, an all-reduce's time goes in moving bytes rather than in waiting, so they are halved.
const LEAST_TOKENS_SUMMED_AT_16_BITS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub tokens: usize,
    /// The tokens at the start that are each the only one of their sequence.
    pub decoding: usize,
    pub draws: usize,
}

impl Shape {
    pub fn of(step: &Step) -> Self {
        let sequences = step.table_starts.chunk_by(|a, b| a == b);
        let decoding = sequences.take_while(|tokens| tokens.len() == 1).count();
        Self { tokens: step.tokens.len(), decoding, draws: step.draws.len() }
    }

    /// One token in and one out, for each sequence.
    pub fn decode(sequences: usize) -> Self {
        Self { tokens: sequences, decoding: sequences, draws: sequences }
    }

    pub fn is_decode(self) -> bool {
        self == Self::decode(self.tokens)
    }

    /// The format in which the ranks write and sum their shares of a sublayer's output.
    pub fn summed(self, device: &dyn Device, plan: &Plan) -> Element {
        let is_narrow = plan.shards() > 1 && self.tokens >= LEAST_TOKENS_SUMMED_AT_16_BITS;
        if is_narrow { device.activation_dtype() } else { F32 }
    }
}

/// The tokens of a step: each power of two, and then the most.
pub fn doubling_sizes(plan: &Plan) -> impl Iterator<Item = u64> + use<> {
    let largest = plan.max_batch_tokens();
    (0..=largest.next_power_of_two().ilog2()).map(move |power| largest.min(1 << power))
}

pub struct Inputs {
    pub shape: Shape,
    pub tokens: Tensor,
    pub positions: Tensor,
    pub table_starts: Tensor,
    pub sampled_rows: Tensor,
    pub tables: Tensor,
    /// For the layers that see the whole context, and then for the sliding ones.
    pub splits: Vec<SplitKv>,
}

impl Inputs {
    /// If `shape` is larger than the step, the shortest sequence is repeated to fill it. The copies
    /// compute what it computes, so what they write to its cache does no harm.
    pub fn upload(device: &mut dyn Device, plan: &Plan, rank: usize, step: &Step, shape: Shape) -> Result<Self> {
        let (workspace, Shape { tokens, decoding, draws }) = (&plan.ranks()[rank].workspace, shape);
        let shortest = (0..step.positions.len()).min_by_key(|token| step.positions[*token]).unwrap_or(0);
        let mut words = Vec::new();
        for list in [&step.tokens, &step.positions, &step.table_starts] {
            words.extend(padded(list, shortest, tokens));
        }
        words.extend(step.sampled_rows.iter().copied().chain(step.tokens.len() as u32..).take(draws));
        words.extend(&step.tables);
        let all = Tensor::new(workspace.inputs, 1, workspace.inputs.bytes as usize / U32.bytes(), U32)?;
        device.write(all.slice(0..words.len())?.offset, bytemuck::cast_slice(&words))?;
        let requests: Vec<SampleRequest> = padded(&step.draws, 0, draws).collect();
        device.write(Sampler::new(plan, rank, draws)?.op.requests.offset, bytemuck::cast_slice(&requests))?;

        let (positions, table_starts) = (&words[tokens..2 * tokens], &words[2 * tokens..3 * tokens]);
        let queries = Queries { heads: heads(plan, rank), positions, table_starts, decoding };
        let sliding = plan.model().sliding.as_ref().map(|sliding| Some(sliding.window));
        let windows: Vec<_> = [None].into_iter().chain(sliding).collect();
        Ok(Self {
            shape,
            tokens: all.slice(0..tokens)?,
            positions: all.slice(tokens..2 * tokens)?,
            table_starts: all.slice(2 * tokens..3 * tokens)?,
            sampled_rows: all.slice(3 * tokens..3 * tokens + draws)?,
            tables: all.slice(3 * tokens + draws..all.count())?,
            // Nothing is in `partial` between a norm and the row-parallel product after it.
            splits: queries.split(device, &windows, workspace.attention, workspace.partial)?,
        })
    }
}

pub fn heads(plan: &Plan, rank: usize) -> Heads {
    let shard = &plan.ranks()[rank].shard;
    let (heads, kv_heads) = (shard.heads.clone().count(), shard.kv_heads.clone().count());
    Heads { kv_heads, group: heads / kv_heads, head_dim: plan.model().head_dim as usize }
}

fn padded<T: Copy>(list: &[T], filler: usize, length: usize) -> impl Iterator<Item = T> {
    list.iter().chain(list.get(filler).into_iter().cycle()).copied().take(length)
}
