//! What can be done with the logits that a pass leaves on the devices.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::Zeroable;
use shardwright_kernels::Element::{F32, U32};
use shardwright_kernels::{
    ApplyPenalties, ApplyTokenBitmask, Candidate, LogitEdit, Op, SampleRequest, SampleResult, Tensor, TopLogits,
};
use shardwright_planner::{RankLayout, Region};

use super::{Pending, Rank, Replica, Step};

pub struct RunningStep<'a> {
    replica: &'a Replica,
    /// Until every rank is known to have launched it.
    launching: Option<Pending<'a, ()>>,
    step: Arc<Step>,
}

impl<'a> RunningStep<'a> {
    pub(super) fn begin(replica: &'a Replica, step: Step) -> Result<Self> {
        let step = Arc::new(step);
        let shared = step.clone();
        Ok(Self { replica, launching: Some(replica.begin_each(move |rank| rank.launch(&shared))?), step })
    }

    pub fn await_launch(&mut self) -> Result<()> {
        self.launching.take().map(Pending::wait).transpose().map(drop)
    }

    /// Also returns the pass's own draw from each row.
    pub fn finish(mut self) -> Result<(Logits<'a>, Vec<SampleResult>)> {
        let step = self.step.clone();
        let collecting = self.replica.begin_each(move |rank| rank.collect(&step))?;
        self.await_launch()?;
        let drawn = merge(collecting.wait()?, &self.step.draws);
        Ok((Logits { replica: self.replica, step: self.step }, drawn))
    }
}

/// They last until the next step begins.
pub struct Logits<'a> {
    replica: &'a Replica,
    step: Arc<Step>,
}

impl Logits<'_> {
    /// Those of the pass's own draw.
    pub fn requests(&self) -> &[SampleRequest] {
        &self.step.draws
    }

    pub fn draw(&self, requests: &[SampleRequest]) -> Result<Vec<SampleResult>> {
        let shared = requests.to_vec();
        Ok(merge(self.replica.each(move |rank| rank.draw(&shared))?, requests))
    }

    /// Applies the edits, and to each row in `masks` its bits of allowed tokens.
    pub fn change(&self, edits: Vec<LogitEdit>, masks: Vec<(usize, Vec<u32>)>) -> Result<()> {
        let rows = self.step.draws.len();
        self.replica.each(move |rank| rank.edit(rows, &edits).and_then(|()| rank.mask(&masks))).map(drop)
    }

    /// The best so many tokens of each row, best first.
    pub fn top(&self, counts: impl Iterator<Item = usize>) -> Result<Vec<Vec<Candidate>>> {
        let counts: Vec<usize> = counts.collect();
        let mut best = vec![Vec::new(); counts.len()];
        let wanted = || (0..counts.len()).filter(|row| counts[*row] > 0);
        let (Some(first), Some(last)) = (wanted().next(), wanted().next_back()) else { return Ok(best) };
        // A GPU searches rows side by side, so those in between cost nothing.
        let most = counts.iter().copied().fold(0, usize::max);
        for rows in self.replica.each(move |rank| rank.top(first..last + 1, most))? {
            best[first..].iter_mut().zip(rows).for_each(|(best, row)| best.extend(row));
        }
        for (best, count) in best.iter_mut().zip(counts) {
            best.sort_by(|a, b| b.logit.total_cmp(&a.logit));
            best.truncate(count);
        }
        Ok(best)
    }
}

/// Joins the ranks' results, each over its own part of the vocabulary.
fn merge(by_rank: Vec<Vec<SampleResult>>, requests: &[SampleRequest]) -> Vec<SampleResult> {
    let join = |low: Vec<SampleResult>, high: Vec<SampleResult>| {
        let rows = low.into_iter().zip(high).zip(requests);
        rows.map(|((low, high), request)| low.merge(high, request.temperature)).collect()
    };
    by_rank.into_iter().reduce(join).unwrap_or_default()
}

/// Operands and results go through the region `partial`, which is free between passes, as many at a time as it holds.
impl Rank {
    fn edit(&mut self, rows: usize, edits: &[LogitEdit]) -> Result<()> {
        let (layout, device) = (&self.plan.ranks()[self.index], self.backend.device());
        let (scratch, logits, first_token) = (layout.workspace.partial, logits(layout, 0..rows)?, first_token(layout));
        for some in edits.chunks(scratch.bytes as usize / size_of::<LogitEdit>()) {
            device.write(scratch.offset, bytemuck::cast_slice(some))?;
            let edits = Tensor::records::<LogitEdit>(scratch, some.len())?;
            device.run(Op::ApplyPenalties(ApplyPenalties { logits, first_token, edits }))?;
        }
        Ok(())
    }

    fn mask(&mut self, masks: &[(usize, Vec<u32>)]) -> Result<()> {
        let (layout, device) = (&self.plan.ranks()[self.index], self.backend.device());
        let (scratch, words) = (layout.workspace.partial, layout.weights.head.rows.div_ceil(32) as usize);
        let adjacent = masks.chunk_by(|(row, _), (next, _)| row + 1 == *next);
        for some in adjacent.flat_map(|run| run.chunks(scratch.bytes as usize / U32.bytes() / words)) {
            let own = some.iter().flat_map(|(_, bits)| words_from(bits, first_token(layout) as usize).take(words));
            device.write(scratch.offset, bytemuck::cast_slice(&own.collect::<Vec<u32>>()))?;
            let logits = logits(layout, some[0].0..some[0].0 + some.len())?;
            device.run(Op::ApplyTokenBitmask(ApplyTokenBitmask {
                logits,
                allowed: Tensor::new(scratch, some.len(), words, U32)?,
            }))?;
        }
        Ok(())
    }

    fn top(&mut self, rows: Range<usize>, count: usize) -> Result<Vec<Vec<Candidate>>> {
        let (layout, device) = (&self.plan.ranks()[self.index], self.backend.device());
        let (scratch, count) = (layout.workspace.partial, count.min(layout.weights.head.rows as usize));
        let at_a_time = (scratch.bytes as usize / size_of::<Candidate>() / count).max(1);
        let mut found = vec![Candidate::zeroed(); rows.len() * count];
        for (start, some) in rows.step_by(at_a_time).zip(found.chunks_mut(at_a_time * count)) {
            let output = Tensor::new(scratch, some.len() / count, 2 * count, U32)?;
            let logits = logits(layout, start..start + output.rows)?;
            device.run(Op::TopLogits(TopLogits { logits, first_token: first_token(layout), output }))?;
            device.read(output.offset, bytemuck::cast_slice_mut(some))?;
        }
        Ok(found.chunks(count).map(<[_]>::to_vec).collect())
    }
}

fn first_token(layout: &RankLayout) -> u32 {
    layout.shard.vocab.start as u32
}

fn logits(layout: &RankLayout, rows: Range<usize>) -> Result<Tensor> {
    let all = Tensor::new(layout.workspace.projected, rows.end, layout.weights.head.rows as usize, F32)?;
    let own = all.slice(rows.start * all.columns..all.count())?;
    Ok(Tensor::new(Region { offset: own.offset, bytes: own.bytes() as u64 }, rows.len(), all.columns, F32)?)
}

/// The bits from `start` on, which need not begin a word, and then zeros.
fn words_from(bits: &[u32], start: usize) -> impl Iterator<Item = u32> {
    let word = |index: usize| u64::from(bits.get(index).copied().unwrap_or(0));
    (start / 32..).map(move |index| ((word(index + 1) << 32 | word(index)) >> (start % 32)) as u32)
}
