//! A batch on its way through the ranks, and the logits that it leaves on their devices.

use anyhow::Result;
use shardwright_kernels::{Candidate, LogitEdit, LogitRange, RangeSummary, SampleRequest, SampleResult};

use crate::batch::Batch;
use crate::command::Command;
use crate::replica::{Pending, Replica};

pub struct RunningBatch<'a> {
    /// Until every rank is known to have launched it.
    launching: Option<Pending<'a>>,
    logits: Logits<'a>,
}

impl<'a> RunningBatch<'a> {
    pub fn launch(replica: &'a Replica, batch: Batch) -> Result<Self> {
        let logits = Logits { replica, first_requests: batch.samples.clone() };
        Ok(Self { launching: Some(replica.send(Command::ExecuteModel(batch))?), logits })
    }

    pub fn await_launch(&mut self) -> Result<()> {
        self.launching.take().map(|launching| launching.wait::<()>(|_| ())).transpose().map(drop)
    }

    /// Also returns the forward pass's own sample from each row.
    pub fn finish(mut self) -> Result<(Logits<'a>, Vec<SampleResult>)> {
        let reading = self.logits.replica.send(Command::ReadSamples)?;
        self.await_launch()?;
        let samples = merge(reading.wait(|_| ())?, &self.logits.first_requests);
        Ok((self.logits, samples))
    }
}

/// `[rows, vocab]`, split over the ranks. They last until the next batch is launched.
pub struct Logits<'a> {
    replica: &'a Replica,
    first_requests: Vec<SampleRequest>,
}

impl Logits<'_> {
    /// Those of the forward pass's own sample.
    pub fn requests(&self) -> &[SampleRequest] {
        &self.first_requests
    }

    pub fn sample(&self, requests: &[SampleRequest]) -> Result<Vec<SampleResult>> {
        Ok(merge(self.replica.call(Command::Sample(requests.to_vec()))?, requests))
    }

    /// Applies the edits, and to each row in `bitmasks` its bits of allowed tokens.
    pub fn edit(&self, edits: Vec<LogitEdit>, bitmasks: Vec<(usize, Vec<u32>)>) -> Result<()> {
        self.replica.run(Command::EditLogits { rows: self.first_requests.len(), edits, bitmasks })
    }

    /// The best so many tokens of each row, best first.
    pub fn top(&self, counts: impl Iterator<Item = usize>) -> Result<Vec<Vec<Candidate>>> {
        let counts: Vec<usize> = counts.collect();
        let mut best = vec![Vec::new(); counts.len()];
        let wanted = || (0..counts.len()).filter(|row| counts[*row] > 0);
        let (Some(first), Some(last)) = (wanted().next(), wanted().next_back()) else { return Ok(best) };
        // A GPU searches rows side by side, so those in between cost nothing.
        let command = Command::TopLogits { rows: first..last + 1, count: counts.iter().copied().fold(0, usize::max) };
        for rows in self.replica.call::<Vec<Vec<Candidate>>>(command)? {
            best[first..].iter_mut().zip(rows).for_each(|(best, row)| best.extend(row));
        }
        for (best, count) in best.iter_mut().zip(counts) {
            best.sort_by(|a, b| b.logit.total_cmp(&a.logit));
            best.truncate(count);
        }
        Ok(best)
    }

    /// A summary of each range, over the whole vocabulary.
    pub fn summarize(&self, ranges: Vec<LogitRange>) -> Result<Vec<RangeSummary>> {
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        let by_rank: Vec<Vec<RangeSummary>> = self.replica.call(Command::SummarizeLogits(ranges))?;
        let join =
            |low: Vec<RangeSummary>, high| low.into_iter().zip(high).map(|(low, high)| low.merge(high)).collect();
        Ok(by_rank.into_iter().reduce(join).unwrap_or_default())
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
