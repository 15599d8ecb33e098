//! One rank's ops on the logits that a batch has left.
//!
//! Their inputs and results go through [`Buffer::Partial`], which is free between passes, as many at a time as it holds.

use std::ops::Range;

use anyhow::Result;
use bytemuck::Zeroable;
use shardwright_kernels::Element::U32;
use shardwright_kernels::{
    ApplyPenalties, ApplyTokenBitmask, Candidate, LogitEdit, LogitRange, Op, RangeSummary, Sample, SummarizeLogits,
    Tensor, TopLogits,
};
use shardwright_planner::layout::Buffer;

use crate::model_runner::ModelRunner;

impl ModelRunner {
    pub fn apply_penalties(&mut self, rows: usize, edits: &[LogitEdit]) -> Result<()> {
        let (layout, device) = self.layout_and_device();
        let (scratch, Sample { logits, first_token, .. }) =
            (layout.workspace.region(Buffer::Partial), layout.sampler(rows)?.0);
        for some in edits.chunks(scratch.bytes as usize / size_of::<LogitEdit>()) {
            device.write(scratch.offset, bytemuck::cast_slice(some))?;
            let edits = Tensor::records::<LogitEdit>(scratch, some.len())?;
            device.run(Op::ApplyPenalties(ApplyPenalties { logits, first_token, edits }))?;
        }
        Ok(())
    }

    /// Each is a row, in ascending order, with a bit for every token of the whole vocabulary.
    pub fn apply_token_bitmasks(&mut self, bitmasks: &[(usize, Vec<u32>)]) -> Result<()> {
        let (layout, device) = self.layout_and_device();
        let Sample { logits, first_token, .. } = layout.sampler(bitmasks.last().map_or(0, |(row, _)| row + 1))?.0;
        let (scratch, words) = (layout.workspace.region(Buffer::Partial), logits.columns.div_ceil(32));
        let adjacent = bitmasks.chunk_by(|(row, _), (next, _)| row + 1 == *next);
        for some in adjacent.flat_map(|run| run.chunks(scratch.bytes as usize / U32.bytes() / words)) {
            let own = some.iter().flat_map(|(_, bits)| words_from(bits, first_token as usize).take(words));
            device.write(scratch.offset, bytemuck::cast_slice(&own.collect::<Vec<u32>>()))?;
            let (logits, allowed) =
                (logits.part(some[0].0..some[0].0 + some.len()), Tensor::new(scratch, some.len(), words, U32)?);
            device.run(Op::ApplyTokenBitmask(ApplyTokenBitmask { logits, allowed }))?;
        }
        Ok(())
    }

    pub fn top_logits(&mut self, rows: Range<usize>, count: usize) -> Result<Vec<Vec<Candidate>>> {
        let (layout, device) = self.layout_and_device();
        let Sample { logits, first_token, .. } = layout.sampler(rows.end)?.0;
        let (scratch, count) = (layout.workspace.region(Buffer::Partial), count.min(logits.columns));
        let at_a_time = (scratch.bytes as usize / size_of::<Candidate>() / count).max(1);
        let mut found = vec![Candidate::zeroed(); rows.len() * count];
        for (start, some) in rows.step_by(at_a_time).zip(found.chunks_mut(at_a_time * count)) {
            let output = Tensor::new(scratch, some.len() / count, 2 * count, U32)?;
            device.run(Op::TopLogits(TopLogits {
                logits: logits.part(start..start + output.rows),
                first_token,
                output,
            }))?;
            device.read(output.offset, bytemuck::cast_slice_mut(some))?;
        }
        Ok(found.chunks(count).map(<[_]>::to_vec).collect())
    }

    pub fn summarize_logits(&mut self, ranges: &[LogitRange]) -> Result<Vec<RangeSummary>> {
        const { assert!(size_of::<LogitRange>() == size_of::<RangeSummary>()) };
        let (layout, device) = self.layout_and_device();
        let rows = ranges.iter().map(|range| range.row as usize + 1).fold(0, usize::max);
        let (scratch, Sample { logits, first_token, .. }) =
            (layout.workspace.region(Buffer::Partial), layout.sampler(rows)?.0);
        let at_a_time = scratch.bytes as usize / (2 * size_of::<LogitRange>());
        let mut found = vec![RangeSummary::zeroed(); ranges.len()];
        for (some, found) in ranges.chunks(at_a_time).zip(found.chunks_mut(at_a_time)) {
            let records = Tensor::records::<LogitRange>(scratch, 2 * some.len())?;
            let (ranges, summaries) = (records.part(0..some.len()), records.part(some.len()..records.rows));
            device.write(ranges.offset, bytemuck::cast_slice(some))?;
            device.run(Op::SummarizeLogits(SummarizeLogits { logits, first_token, ranges, summaries }))?;
            device.read(summaries.offset, bytemuck::cast_slice_mut(found))?;
        }
        Ok(found)
    }
}

/// The bits from `start` on, which need not begin a word, and then zeros.
fn words_from(bits: &[u32], start: usize) -> impl Iterator<Item = u32> {
    let word = |index: usize| u64::from(bits.get(index).copied().unwrap_or(0));
    (start / 32..).map(move |index| ((word(index + 1) << 32 | word(index)) >> (start % 32)) as u32)
}
