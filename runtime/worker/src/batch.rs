//! The input of one forward pass.

use serde::{Deserialize, Serialize};
use shardwright_kernels::{
    BLOCK, CONTINUES, Device, Error, KvCache, LoraTile, NO_SLOT, Queries, Result, SampleRequest, SplitKv,
};
use shardwright_planner::Plan;
use shardwright_planner::layout::{BatchShape, Buffer, Pooling, RankLayout};

/// Some tokens of each of several sequences, end to end.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    pub token_ids: Vec<u32>,
    pub positions: Vec<u32>,
    /// It is for the draft, and not for the model.
    pub is_for_draft: bool,
    /// For each token, if the draft is a head: the row of the last batch that it goes on from. That is a token of the
    /// model's batch, or a row of logits of the head's own.
    pub hidden_rows: Vec<u32>,
    /// Each sequence's first token.
    sequence_starts: Vec<u32>,
    /// Each sequence's recurrent state.
    state_slots: Vec<u32>,
    /// Each token's adapter, up to the last that has one.
    lora_slots: Vec<Option<u32>>,
    /// For each KV cache group and token: where in `block_tables` its sequence's block 0 is, or would be if it had not
    /// been freed.
    pub table_starts: Vec<Vec<u32>>,
    /// The same for the blocks that cross-attention reads.
    cross_table_starts: Vec<u32>,
    pub block_tables: Vec<u32>,
    /// For each token, if the model has an encoder: the length of its input to that.
    key_counts: Vec<u32>,
    /// For each token. Only a batch of the encoder has them.
    token_types: Vec<u32>,
    /// The tokens that each output is pooled from: a start and an end.
    pooled: Vec<[u32; 2]>,
    /// The inputs that the encoder takes before this batch runs.
    encoder: Option<Box<Batch>>,
    /// The tokens that get logits, and how each of those rows is sampled.
    pub logits_indices: Vec<u32>,
    pub samples: Vec<SampleRequest>,
    /// From, to: before the forward pass.
    pub blocks_to_copy: Vec<[u32; 2]>,
    /// The same for slots of recurrent state. A copy may read or overwrite what an earlier one has touched.
    pub states_to_copy: Vec<[u32; 2]>,
}

impl Batch {
    pub fn of_draft() -> Self {
        Self { is_for_draft: true, ..Self::default() }
    }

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
        self.sequence_starts.push(self.token_ids.len() as u32);
        self.state_slots.push(NO_SLOT);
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

    /// Has the sequence of the last [`push`](Self::push) keep its recurrent state in this slot. Otherwise it starts
    /// from zeros, and its state is not kept.
    pub fn keep_state_in(&mut self, slot: u32) {
        if let Some(last) = self.state_slots.last_mut() {
            *last = slot;
        }
    }

    /// Makes each further token of the last [`push`](Self::push) a decode of its own, so that a graph can take them all.
    /// In a recurrent model, each leaves its state in the next of `state_slots`. Call it after all else about them.
    pub fn decode_each_token(&mut self, state_slots: impl IntoIterator<Item = u32>) {
        let first = self.sequence_starts.last().map_or(0, |start| start + 1);
        self.sequence_starts.extend(first..self.token_ids.len() as u32);
        self.state_slots.extend(state_slots.into_iter().map(|slot| CONTINUES + slot));
        self.state_slots.resize(self.sequence_starts.len(), NO_SLOT);
    }

    /// The same tokens for the draft, which has no adapters, and has the blocks of the first KV cache group.
    pub fn for_draft(&self) -> Self {
        let (mut starts, mut block_tables) = (Vec::new(), Vec::new());
        for tokens in KvCache::sequences(&self.positions, &self.table_starts[0]) {
            let table = &self.block_tables[self.table_starts[0][tokens.start] as usize..];
            starts.resize(tokens.end, block_tables.len() as u32);
            block_tables.extend(&table[..=self.positions[tokens.end - 1] as usize / BLOCK]);
        }
        Self {
            token_ids: self.token_ids.clone(),
            positions: self.positions.clone(),
            hidden_rows: (0..self.token_ids.len() as u32).collect(),
            sequence_starts: self.sequence_starts.clone(),
            state_slots: vec![NO_SLOT; self.sequence_starts.len()],
            table_starts: vec![starts],
            block_tables,
            logits_indices: self.logits_indices.clone(),
            samples: self.samples.clone(),
            ..Self::of_draft()
        }
    }

    /// That of the model, or of its draft.
    pub fn layout<'a>(&self, model: &'a RankLayout) -> Result<&'a RankLayout> {
        let layout = if self.is_for_draft { model.draft() } else { Some(model) };
        layout.ok_or_else(|| Error::InvalidOp("the plan has no draft".to_owned()))
    }

    /// Gives the sequence that was added last the adapter in this slot.
    pub fn use_lora(&mut self, slot: Option<u32>) {
        if let (Some(start), Some(_)) = (self.sequence_starts.last(), slot) {
            self.lora_slots.resize(*start as usize, None);
            self.lora_slots.resize(self.token_ids.len(), slot);
        }
    }

    /// Lets the tokens of the last [`push`](Self::push) attend to an encoder input of this length.
    pub fn attend_to(&mut self, blocks: &[u32], length: usize) {
        // Beams share one table, by which a device can tell that they read the same keys.
        let last = self.cross_table_starts.last().copied();
        let start =
            last.filter(|start| self.block_tables[*start as usize..].starts_with(blocks)).unwrap_or_else(|| {
                self.block_tables.extend(blocks);
                (self.block_tables.len() - blocks.len()) as u32
            });
        self.cross_table_starts.resize(self.token_ids.len(), start);
        self.key_counts.resize(self.token_ids.len(), length as u32);
    }

    /// Has the encoder take an input, and leave the keys and values for cross-attention in `blocks`.
    pub fn encode(&mut self, token_ids: &[u32], blocks: &[u32], lora_slot: Option<u32>) {
        let encoder = self.encoder.get_or_insert_default();
        encoder.push_input(token_ids, token_ids.len(), blocks);
        encoder.use_lora(lora_slot);
    }

    /// Adds a whole input of a model that does not generate. Its tokens from `second_segment` on have type 1.
    pub fn push_pooled(&mut self, token_ids: &[u32], second_segment: usize, pooling: Pooling) {
        let rows = pooling.rows(self.token_ids.len() as u32..(self.token_ids.len() + token_ids.len()) as u32);
        self.pooled.push([rows.start, rows.end]);
        let blocks = Vec::from_iter((self.block_tables.len() as u32..).take(token_ids.len().div_ceil(BLOCK)));
        self.push_input(token_ids, second_segment, &blocks);
    }

    fn push_input(&mut self, token_ids: &[u32], second_segment: usize, blocks: &[u32]) {
        self.push(token_ids, 0, [(0, blocks)].into_iter(), std::iter::empty());
        self.key_counts.resize(self.token_ids.len(), token_ids.len() as u32);
        self.token_types.extend((0..token_ids.len()).map(|position| u32::from(position >= second_segment)));
    }

    /// The encoder's batch if there is one, and then this.
    pub fn passes(&self) -> impl Iterator<Item = &Self> {
        self.encoder.as_deref().into_iter().chain([self])
    }

    pub fn shape(&self) -> BatchShape {
        let (tokens, sequences) = (self.token_ids.len(), self.sequence_starts.len());
        let ends = self.sequence_starts.iter().copied().chain([tokens as u32]).skip(1);
        let decodes = ends.zip(1..).take_while(|(end, count)| end == count).count();
        let (logits, is_encoder) = (self.samples.len() + self.pooled.len(), !self.token_types.is_empty());
        BatchShape { tokens, sequences, decodes, logits, is_encoder, has_lora: !self.lora_slots.is_empty() }
    }

    /// Counts from 1, as fairseq does. In an encoder's input, a padding token gets 0 and is not counted.
    fn position_ids(&self, padding: u32) -> Vec<u32> {
        let mut skipped = 0;
        let id = |(token, position): (&u32, &u32)| {
            let is_padding = *token == padding && !self.token_types.is_empty();
            skipped = if *position == 0 { 0 } else { skipped } + u32::from(is_padding);
            if is_padding { 0 } else { position + 1 - skipped }
        };
        self.token_ids.iter().zip(&self.positions).map(id).collect()
    }

    /// Copies it to the device, with the work lists of split-KV attention, which it returns.
    ///
    /// A graph's `shape` may be larger than the batch, which is then padded.
    pub fn upload(&self, device: &mut dyn Device, layout: &RankLayout, shape: BatchShape) -> Result<Vec<SplitKv>> {
        let Some(spare_block) = layout.spare_block().filter(|_| shape.tokens > self.token_ids.len()) else {
            return self.upload_lists(device, layout, shape);
        };
        self.clone().with_dummy_sequences(shape.tokens, spare_block).upload_lists(device, layout, shape)
    }

    /// A copy of a sequence would advance its recurrent state twice. So a model that has one is padded with sequences
    /// of one token, which have no state, and write their keys where nobody reads them.
    fn with_dummy_sequences(mut self, tokens: usize, spare_block: u32) -> Self {
        let dummies = self.token_ids.len() as u32..tokens as u32;
        self.logits_indices.extend(dummies.clone());
        self.sequence_starts.extend(dummies);
        self.state_slots.resize(self.sequence_starts.len(), NO_SLOT);
        self.token_ids.resize(tokens, 0);
        self.positions.resize(tokens, 0);
        self.table_starts.iter_mut().for_each(|starts| starts.resize(tokens, self.block_tables.len() as u32));
        self.block_tables.push(spare_block);
        self
    }

    /// Pads by repeating the shortest sequence. The copies compute what it computes, up to rounding if it has drafts, so
    /// what they write to its cache does no harm.
    fn upload_lists(&self, device: &mut dyn Device, layout: &RankLayout, shape: BatchShape) -> Result<Vec<SplitKv>> {
        let (inputs, BatchShape { tokens, decodes, logits, is_encoder, .. }) = (layout.inputs(shape)?, shape);
        let shortest = (0..self.positions.len()).min_by_key(|token| self.positions[*token]).unwrap_or(0);
        let mut words = Vec::new();
        let by_token = [&self.token_ids, &self.positions].into_iter().chain(&self.table_starts);
        let position_ids = layout.padding_token().map(|padding| self.position_ids(padding)).unwrap_or_default();
        for list in by_token.chain([&self.cross_table_starts, &self.key_counts, &self.token_types, &position_ids]) {
            words.extend(padded(list, shortest, tokens));
        }
        if layout.is_draft_head() {
            words.extend(padded(&self.hidden_rows, shortest, tokens));
        }
        if layout.is_recurrent() {
            words.extend(self.sequence_starts.iter().chain(&[tokens as u32]).chain(&self.state_slots));
        }
        if is_encoder {
            words.extend(self.pooled.as_flattened());
        } else {
            words.extend(self.logits_indices.iter().copied().chain(self.token_ids.len() as u32..).take(logits));
        }
        if inputs.token_ids.offset + size_of_val(&words[..]) as u64 != inputs.block_tables.offset {
            return Err(Error::InvalidOp("the batch has other lists than this model needs".to_owned()));
        }
        inputs.block_tables.slice(0..self.block_tables.len())?;
        words.extend(&self.block_tables);
        device.write(inputs.token_ids.offset, bytemuck::cast_slice(&words))?;
        if shape.has_lora {
            self.upload_lora_tiles(device, layout, shape, shortest)?;
        }
        if !is_encoder && layout.stage.is_last() {
            let samples: Vec<SampleRequest> = padded(&self.samples, 0, logits).collect();
            device.write(layout.sampler(logits)?.0.requests.offset, bytemuck::cast_slice(&samples))?;
        }

        let (positions, table_starts) = (&words[tokens..2 * tokens], &words[2 * tokens..3 * tokens]);
        let key_counts = &Vec::from_iter(padded(&self.key_counts, shortest, tokens));
        let queries = Queries { positions, table_starts, key_counts, decoding: decodes };
        // `Partial` is free from a norm until the row-parallel product after it.
        let [lists, spare] = [Buffer::SplitKv, Buffer::Partial].map(|buffer| layout.workspace.region(buffer));
        queries.split(device, &layout.attention_kinds(shape), lists, spare)
    }

    /// The copies that pad the batch write to the cache of token `copied`, so they must have its adapter.
    fn upload_lora_tiles(
        &self,
        device: &mut dyn Device,
        layout: &RankLayout,
        shape: BatchShape,
        copied: usize,
    ) -> Result<()> {
        let slot_of = |token| *self.lora_slots.get(if token < self.token_ids.len() { token } else { copied })?;
        let with_output = self.logits_indices.iter().chain(self.pooled.iter().map(|[start, _]| start));
        let [of_tokens, of_logits] = layout.lora_tiles(shape)?;
        for (list, tiles) in [
            (of_tokens, LoraTile::list((0..shape.tokens).map(slot_of), of_tokens.rows)),
            (of_logits, LoraTile::list(with_output.map(|token| slot_of(*token as usize)), of_logits.rows)),
        ] {
            if tiles.len() != list.rows || tiles.iter().any(|tile| tile.slot as usize >= layout.max_loras()) {
                return Err(Error::InvalidOp("the batch has other LoRA slots than the plan".to_owned()));
            }
            device.write(list.offset, bytemuck::cast_slice(&tiles))?;
        }
        Ok(())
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
        assert_eq!(batch.shape(), BatchShape { logits: 0, ..BatchShape::decode(3) });
        for (start, (left_out, blocks)) in batch.table_starts[0].iter().zip(sequences) {
            assert_eq!(batch.block_tables[*start as usize + left_out..][..blocks.len()], *blocks);
        }
        assert_eq!(batch.block_tables.len(), 5 + 2 + 1 + 1);
    }

    #[test]
    fn draft_tokens_are_decodes_that_continue_a_state_and_a_draft_gets_only_the_first_table() {
        let mut batch = Batch::default();
        for (tokens, position, tables) in [(&[7, 8, 9][..], 15, [&[3, 4][..], &[5, 6]]), (&[1], 2, [&[10], &[11]])] {
            let samples = vec![SampleRequest::new(0, 0.0, 0.0); tokens.len()];
            batch.push(tokens, position, tables.into_iter().map(|table| (0, table)), samples.into_iter());
            batch.keep_state_in(position as u32);
            batch.decode_each_token(20..19 + tokens.len() as u32);
        }
        assert_eq!(batch.shape(), BatchShape::decode(4));
        assert_eq!(batch.state_slots, [15, CONTINUES + 20, CONTINUES + 21, 2]);
        let draft = batch.for_draft();
        assert_eq!((draft.table_starts, draft.block_tables), (vec![vec![0, 0, 0, 2]], vec![3, 4, 10]));
    }

    #[test]
    fn dummy_sequences_touch_no_state_and_only_the_spare_block() {
        let mut batch = Batch::default();
        batch.push(&[7], 20, [(0, &[3, 4][..]), (1, &[5][..])].into_iter(), std::iter::empty());
        batch.keep_state_in(2);
        let batch = batch.with_dummy_sequences(3, 99);
        assert_eq!((batch.shape().decodes, &batch.logits_indices[..]), (3, &[1, 2][..]));
        assert_eq!((batch.positions, batch.state_slots), (vec![20, 0, 0], vec![2, NO_SLOT, NO_SLOT]));
        for starts in batch.table_starts {
            assert_eq!([1, 2].map(|token| batch.block_tables[starts[token] as usize]), [99, 99]);
        }
    }
}
