//! A batch on its way through the ranks, and the logits that it leaves on their devices.

use std::sync::Arc;

use anyhow::Result;
use shardwright_kernels::{Candidate, LogitEdit, LogitRange, RangeSummary, SampleRequest, SampleResult};

use crate::batch::Batch;
use crate::command::Command;
use crate::replica::{Answer, Pending, Replica};

/// Keeps one command far below the largest frame that a worker takes.
const EDITS_PER_COMMAND: usize = 1 << 20;

pub struct RunningBatch<'a> {
    /// Until the last stage is given it.
    held: Option<Arc<Command>>,
    /// Until every rank is known to have launched it.
    launching: Vec<Pending<'a>>,
    reading: Option<Pending<'a>>,
    logits: Logits<'a>,
}

impl<'a> RunningBatch<'a> {
    /// A pipeline's last stage gets it only with [`enter_last_stage`](Self::enter_last_stage), since it overwrites the
    /// logits of the batch before.
    pub fn launch(replica: &'a Replica, batch: Batch) -> Result<Self> {
        let logits = Logits { replica, first_requests: batch.samples.clone() };
        let (command, stages) = (Arc::new(Command::ExecuteModel(batch)), (replica.stages() - 1).max(1));
        let held = (stages < replica.stages()).then(|| command.clone());
        Ok(Self { held, launching: vec![replica.send_to(0..stages, command)?], reading: None, logits })
    }

    /// Also asks for its samples, so that the next batch can follow at once. It does nothing the second time.
    pub fn enter_last_stage(&mut self) -> Result<()> {
        let replica = self.logits.replica;
        if let Some(command) = self.held.take() {
            self.launching.push(replica.send_to(replica.last_stage(), command)?);
            self.reading = Some(self.logits.send(Command::ReadSamples)?);
        }
        Ok(())
    }

    pub fn await_launch(&mut self) -> Result<()> {
        self.launching.drain(..).try_for_each(|launching| launching.wait::<()>(|_| ()).map(drop))
    }

    /// Also returns the forward pass's own sample from each row.
    pub fn finish(mut self) -> Result<(Logits<'a>, Vec<SampleResult>)> {
        self.enter_last_stage()?;
        let reading = self.reading.take().map_or_else(|| self.logits.send(Command::ReadSamples), Ok)?;
        self.await_launch()?;
        let samples = merge(reading.wait(|_| ())?, &self.logits.first_requests);
        Ok((self.logits, samples))
    }
}

impl Replica {
    /// Runs a batch through the draft, and returns its samples. This overwrites the model's logits.
    pub fn draft(&self, batch: Batch) -> Result<Vec<SampleResult>> {
        let requests = batch.samples.clone();
        Ok(merge(self.call(Command::Draft(batch))?, &requests))
    }
}

/// A batch of a model that does not generate.
pub struct PoolingBatch<'a>(Pending<'a>);

impl<'a> PoolingBatch<'a> {
    pub fn launch(replica: &'a Replica, batch: Batch) -> Result<Self> {
        replica.send(Command::Pool(batch)).map(Self)
    }

    /// The embedding or the score of each input, end to end.
    pub fn finish(self) -> Result<Vec<f32>> {
        Ok(self.0.wait::<Vec<f32>>(|_| ())?.concat())
    }
}

/// `[rows, vocab]`, split over the ranks of the last stage. They last until that is given the next batch.
pub struct Logits<'a> {
    replica: &'a Replica,
    first_requests: Vec<SampleRequest>,
}

impl<'a> Logits<'a> {
    /// Those of the forward pass's own sample.
    pub fn requests(&self) -> &[SampleRequest] {
        &self.first_requests
    }

    pub fn sample(&self, requests: &[SampleRequest]) -> Result<Vec<SampleResult>> {
        Ok(merge(self.call(Command::Sample(requests.to_vec()))?, requests))
    }

    /// Applies the edits, and to each row in `bitmasks` its bits of allowed tokens.
    pub fn edit(&self, mut edits: Vec<LogitEdit>, bitmasks: Vec<(usize, Vec<u32>)>) -> Result<()> {
        let rows = self.first_requests.len();
        while edits.len() > EDITS_PER_COMMAND {
            let edits = edits.split_off(edits.len() - EDITS_PER_COMMAND);
            self.call::<()>(Command::EditLogits { rows, edits, bitmasks: Vec::new() })?;
        }
        self.call::<()>(Command::EditLogits { rows, edits, bitmasks }).map(drop)
    }

    /// The best so many tokens of each row, best first.
    pub fn top(&self, counts: impl Iterator<Item = usize>) -> Result<Vec<Vec<Candidate>>> {
        let counts: Vec<usize> = counts.collect();
        let mut best = vec![Vec::new(); counts.len()];
        let wanted = || (0..counts.len()).filter(|row| counts[*row] > 0);
        let (Some(first), Some(last)) = (wanted().next(), wanted().next_back()) else { return Ok(best) };
        // A GPU searches rows side by side, so those in between cost nothing.
        let command = Command::TopLogits { rows: first..last + 1, count: counts.iter().copied().fold(0, usize::max) };
        for rows in self.call::<Vec<Vec<Candidate>>>(command)? {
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
        let by_rank: Vec<Vec<RangeSummary>> = self.call(Command::SummarizeLogits(ranges))?;
        let join =
            |low: Vec<RangeSummary>, high| low.into_iter().zip(high).map(|(low, high)| low.merge(high)).collect();
        Ok(by_rank.into_iter().reduce(join).unwrap_or_default())
    }

    fn send(&self, command: Command) -> Result<Pending<'a>> {
        self.replica.send_to(self.replica.last_stage(), Arc::new(command))
    }

    fn call<T: Answer>(&self, command: Command) -> Result<Vec<T>> {
        self.send(command)?.wait(|_| ())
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
