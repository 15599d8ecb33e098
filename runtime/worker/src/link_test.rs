//! What a rank checks of its links to the neighbouring stages during the warmup.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use shardwright_kernels::Element::F32;
use shardwright_kernels::{Device, Tensor};
use shardwright_planner::layout::Buffer;

use crate::backend::Backend;
use crate::links::{Links, Neighbour};
use crate::model_runner::ModelRunner;

/// The first round trip may include a wait for the neighbour, and NCCL's connecting. The fastest counts.
const ROUND_TRIPS: usize = 3;

impl ModelRunner {
    /// Passes known values through both links, as many as a batch of so many tokens does. Returns how long the next
    /// stage takes to get them and to say so, if there is one.
    pub fn check_links(&mut self, tokens: usize) -> Result<Option<Duration>> {
        let (links, layout) = (self.links.as_ref().context("it has no links")?, &self.plan.ranks()[self.rank]);
        let (rank, ranks) = (self.rank, layout.shard.world_size);
        let columns = tokens * self.plan.model().hidden as usize / ranks;
        let rows = Tensor::new(layout.workspace.region(Buffer::Residual), ranks, columns, F32)?;
        if let Some(cuda) = self.backend.cuda().filter(|cuda| cuda.uses_nccl()) {
            cuda.at_first_use("all-gather", rows.columns, |cuda| cuda.all_gather(rows))?;
        }
        let own = rows.part(rank..rank + 1);
        let known =
            |stage: usize| Vec::from_iter((0..columns).map(|index| ((index + tokens + rank) % 8191 + stage) as f32));

        // Every other link goes first, so that no stage waits for a chain of others.
        let mut order = [Neighbour::Next, Neighbour::Previous];
        order.rotate_left(links.stage % 2);
        let mut round_trip = None;
        for neighbour in order.into_iter().filter(|neighbour| links.has(*neighbour)) {
            // The ranks start together, so that none is in a transfer while another loads NCCL's code for its own.
            self.backend.cuda().map(|cuda| cuda.between_barriers(|_| Ok(()))).transpose()?;
            let checked = match neighbour {
                Neighbour::Next => {
                    time_sends(links, &mut self.backend, own, &known(links.stage)).map(|time| round_trip = Some(time))
                }
                Neighbour::Previous => check_receives(links, &mut self.backend, own, &known(links.stage - 1)),
            };
            checked.with_context(|| format!("its link to node rank {} is broken", links.stage_of(neighbour)))?;
            self.progress.heartbeat();
        }
        Ok(round_trip)
    }
}

fn time_sends(links: &Links, backend: &mut Backend, values: Tensor, known: &[f32]) -> Result<Duration> {
    let (receipt, mut fastest) = (values.slice(0..1)?, Duration::MAX);
    backend.device().write(values.offset, &F32.encode(known))?;
    for _ in 0..ROUND_TRIPS {
        finish(backend, receipt)?;
        let start = Instant::now();
        links.send(backend, values, Neighbour::Next)?;
        finish(backend, receipt)?;
        links.receive(backend, receipt, Neighbour::Next)?;
        finish(backend, receipt)?;
        fastest = fastest.min(start.elapsed());
    }
    Ok(fastest)
}

fn check_receives(links: &Links, backend: &mut Backend, values: Tensor, known: &[f32]) -> Result<()> {
    let receipt = values.slice(0..1)?;
    for _ in 0..ROUND_TRIPS {
        links.receive(backend, values, Neighbour::Previous)?;
        finish(backend, receipt)?;
        links.send(backend, receipt, Neighbour::Previous)?;
        finish(backend, receipt)?;
    }
    match backend.device().read_floats(values)?.into_iter().zip(known).find(|(got, expected)| got != *expected) {
        Some((got, expected)) => bail!("a value is {got} where it should be {expected}"),
        None => Ok(()),
    }
}

/// Waits for the device. NCCL loads code and connects at first use, which must not meet a GPU that still waits.
fn finish(backend: &mut Backend, any: Tensor) -> Result<()> {
    Ok(backend.device().read_floats(any).map(drop)?)
}
