//! The input of one forward pass.

use serde::{Deserialize, Serialize};
use shardwright_kernels::{Device, Error, KvCache, Queries, Result, SampleRequest, SplitKv};
use shardwright_planner::Plan;
use shardwright_planner::layout::{BatchShape, Buffer, RankLayout};

/// Some tokens of each of several sequences, end to end.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    pub token_ids: Vec<u32>,
    pub positions: Vec<u32>,
    /// For each KV cache group and token: where in `block_tables` its sequence's block 0 is, or would be if it had not
    /// been freed.
    pub table_starts: Vec<Vec<u32>>,
    pub block_tables: Vec<u32>,
    /// The tokens that get logits, and how each of those rows is sampled.
    pub logits_indices: Vec<u32>,
    pub samples: Vec<SampleRequest>,
    /// From, to: before the forward pass.
    pub blocks_to_copy: Vec<[u32; 2]>,
}

impl Batch {
    /// Adds tokens of one sequence. The last of them get logits, one for each of `samples`.
    ///
    /// `tables` has, for each KV cache group, how many blocks at the start are left out, and then the blocks up to the
    /// last token's.
    pub fn push<'a>(
        &mut self,
        token_ids: &[u32],
        first_position: usize,
        tables: impl ExactSizeIterator<Item = (usize, &'a [u32])>,
        samples: impl ExactSizeIterator<Item = SampleRequest>,
    ) {
        self.token_ids.extend(token_ids);
        self.positions.extend((first_position as u32..).take(token_ids.len()));
        let tokens = self.token_ids.len();
        self.table_starts.resize(tables.len(), Vec::new());
        for (starts, (left_out, blocks)) in self.table_starts.iter_mut().zip(tables) {
            // A start cannot be negative, so the tables may begin with padding.
            let start = self.block_tables.len().saturating_sub(left_out);
            starts.resize(tokens, start as u32);
            self.block_tables.resize(start + left_out, 0);
            self.block_tables.extend(blocks);
        }
        self.logits_indices.extend((tokens - samples.len()) as u32..tokens as u32);
        self.samples.extend(samples);
    }

    pub fn shape(&self) -> BatchShape {
        let sequences = self.table_starts.iter().take(1).flat_map(|starts| KvCache::sequences(&self.positions, starts));
        let decodes = sequences.take_while(|tokens| tokens.len() == 1).count();
        BatchShape { tokens: self.token_ids.len(), decodes, logits: self.samples.len() }
    }

    /// Copies it to the device, with the work lists of split-KV attention, which it returns.
    ///
    /// A graph's `shape` may be larger than the batch. The shortest sequence is then repeated as padding. The copies
    /// compute what it computes, so what they write to its cache does no harm.
    pub fn upload(&self, device: &mut dyn Device, layout: &RankLayout, shape: BatchShape) -> Result<Vec<SplitKv>> {
        let (inputs, BatchShape { tokens, decodes, logits }) = (layout.inputs(shape)?, shape);
        if self.table_starts.len() != inputs.table_starts.len() {
            return Err(Error::InvalidOp("a batch needs block tables for each KV cache group".to_owned()));
        }
        let shortest = (0..self.positions.len()).min_by_key(|token| self.positions[*token]).unwrap_or(0);
        let mut words = Vec::new();
        for list in [&self.token_ids, &self.positions].into_iter().chain(&self.table_starts) {
            words.extend(padded(list, shortest, tokens));
        }
        words.extend(self.logits_indices.iter().copied().chain(self.token_ids.len() as u32..).take(logits));
        inputs.block_tables.slice(0..self.block_tables.len())?;
        words.extend(&self.block_tables);
        device.write(inputs.token_ids.offset, bytemuck::cast_slice(&words))?;
        let samples: Vec<SampleRequest> = padded(&self.samples, 0, logits).collect();
        device.write(layout.sampler(logits)?.0.requests.offset, bytemuck::cast_slice(&samples))?;

        let (positions, table_starts) = (&words[tokens..2 * tokens], &words[2 * tokens..3 * tokens]);
        let queries = Queries { heads: layout.heads(), positions, table_starts, decoding: decodes };
        // `Partial` is free from a norm until the row-parallel product after it.
        let [lists, spare] = [Buffer::SplitKv, Buffer::Partial].map(|buffer| layout.workspace.region(buffer));
        queries.split(device, &layout.attention_windows(), lists, spare)
    }
}

/// Token counts for a batch: each power of two, and then the most.
pub fn doubling_sizes(plan: &Plan) -> impl Iterator<Item = u64> + use<> {
    let largest = plan.max_batch_tokens();
    (0..=largest.next_power_of_two().ilog2()).map(move |power| largest.min(1 << power))
}

fn padded<T: Copy>(list: &[T], filler: usize, length: usize) -> impl Iterator<Item = T> {
    list.iter().chain(list.get(filler).into_iter().cycle()).copied().take(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_without_their_first_blocks_are_found_by_position_and_told_apart() {
        // The second sequence's table starts where the first one's does.
        let (mut batch, sequences) = (Batch::default(), [(5, &[10, 11][..]), (7, &[12][..]), (0, &[13][..])]);
        for (left_out, blocks) in sequences {
            batch.push(&[1], 16 * left_out, [(left_out, blocks)].into_iter(), std::iter::empty());
        }
        assert_eq!(batch.shape(), BatchShape { tokens: 3, decodes: 3, logits: 0 });
        for (start, (left_out, blocks)) in batch.table_starts[0].iter().zip(sequences) {
            assert_eq!(batch.block_tables[*start as usize + left_out..][..blocks.len()], *blocks);
        }
        assert_eq!(batch.block_tables.len(), 5 + 2 + 1 + 1);
    }
}
