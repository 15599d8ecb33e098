//! NCCL's collectives between all the GPUs: checked directly and in a graph, and then timed.

use anyhow::{Context, Result};
use shardwright_kernels::Element::{F32, Half};
use shardwright_kernels::cuda::{Cuda, GpuInfo};
use shardwright_kernels::{Device, Dtype, Element, Op, Region, Sum, Tensor};

use super::ranks::{expect, known, known_sum, nccl_id, on_each_rank, open, repeated, slot};
use crate::figures::{self, Key, SHARDWRIGHT, Work};
use crate::parts::harness::Harness;
use crate::parts::timing::best_of;
use crate::workload::{COLLECTIVES, Size};

const REPLAYS: usize = 2;

#[derive(Clone, Copy)]
enum Collective {
    AllReduce(Element),
    AllGather,
}

/// In the order of [`COLLECTIVES`].
const KINDS: [Collective; 3] =
    [Collective::AllReduce(F32), Collective::AllReduce(Half(Dtype::Bf16)), Collective::AllGather];

pub fn nccl_between(gpus: &[GpuInfo], harness: Harness) -> Result<()> {
    let ranks = gpus.len();
    let Some(id) = nccl_id(ranks)? else { return Ok(()) };
    let workload = harness.workload();
    on_each_rank(ranks, |rank, communicator| {
        // Print each stage, so that the report of a hang shows where it happened.
        let begin = |what: &str| (rank == 0).then(|| println!("{what}"));
        let harness = Harness { gpu: &gpus[rank], ..harness };
        let mut cuda = open(harness, communicator)?;
        begin(&format!("joining {ranks} GPUs"));
        cuda.between_barriers(|cuda| cuda.join(id))?;
        for tokens in workload.collective_tokens {
            for (kind, name) in KINDS.into_iter().zip(COLLECTIVES) {
                let count = (tokens * workload.shape.hidden as usize).next_multiple_of(ranks);
                let (trial, title) = (Trial { kind, rank, ranks, count }, format!("{name} of {count} values"));
                begin(&title);
                let seconds =
                    trial.check(harness, &mut cuda).and_then(|()| trial.time(harness, &mut cuda)).context(title)?;
                if rank == 0 {
                    let work = Work { bytes: trial.bus_bytes(), flops: 0.0 };
                    figures::record(&Key::collective(tokens, name), SHARDWRIGHT, seconds, work)?;
                }
            }
        }
        // A last barrier, so that no rank destroys its communicator while another still uses it.
        Ok(cuda.between_barriers(|_| Ok(()))?)
    })
}

/// One rank's part in a collective whose result has `count` elements.
#[derive(Clone, Copy)]
struct Trial {
    kind: Collective,
    rank: usize,
    ranks: usize,
    count: usize,
}

impl Trial {
    /// Runs the collective between two kernels, as in a step, with new data in each round.
    fn check(self, harness: Harness, cuda: &mut Cuda) -> Result<()> {
        let (input, middle, output) = (self.own(self.whole(0)?)?, self.whole(1)?, self.whole(2)?);
        let step = |device: &mut dyn Device| {
            device.run(Op::Sum(Sum { parts: input, output: self.own(middle)? }))?;
            self.launch(device, middle)?;
            device.run(Op::Sum(Sum { parts: middle, output }))
        };
        let known = |rank, round| repeated(known(rank, self.ranks, round), input.element, input.count());
        let expected = |round| match self.kind {
            Collective::AllReduce(element) => repeated(known_sum(self.ranks, round), element, self.count),
            Collective::AllGather => (0..self.ranks).flat_map(|rank| known(rank, round)).collect(),
        };

        // The first launch loads code. Every launch needs barriers, so that no rank waits in NCCL for one that has
        // failed.
        cuda.write(input.offset, &known(self.rank, 0))?;
        cuda.between_barriers(|cuda| step(cuda))?;
        expect(cuda, output, &expected(0)).context("launched directly")?;
        let recording = harness.record(cuda, &step)?;
        (1..=REPLAYS).try_for_each(|round| {
            cuda.write(input.offset, &known(self.rank, round))?;
            cuda.between_barriers(|cuda| recording.replay(cuda))?;
            expect(cuda, output, &expected(round)).with_context(|| format!("replay {round}"))
        })
    }

    /// The number of launches is fixed, because all ranks must make the same number.
    fn time(self, harness: Harness, cuda: &mut Cuda) -> Result<f64> {
        let (values, rounds) = (self.whole(1)?, if harness.size == Size::Full { 50 } else { 1 });
        let launches = |device: &mut dyn Device| (0..rounds).try_for_each(|_| self.launch(device, values));
        let recording = harness.record(cuda, &launches)?;
        cuda.between_barriers(|cuda| recording.replay(cuda))?;
        Ok(best_of(harness, cuda, 1, &|cuda| recording.replay(cuda))? / f64::from(rounds))
    }

    fn launch(self, device: &mut dyn Device, whole: Tensor) -> shardwright_kernels::Result<()> {
        match self.kind {
            Collective::AllReduce(_) => device.all_reduce(whole, slot(3)).map(drop),
            Collective::AllGather => {
                let place = Region { offset: whole.offset, bytes: whole.bytes() as u64 };
                device.all_gather(Tensor::new(place, self.ranks, self.count / self.ranks, F32)?)
            }
        }
    }

    /// The bytes that each link carries, so that the rate is comparable with the link's bandwidth.
    fn bus_bytes(self) -> f64 {
        let (passes, element) = match self.kind {
            Collective::AllReduce(element) => (2, element),
            Collective::AllGather => (1, F32),
        };
        (passes * (self.ranks - 1) * self.count * element.bytes()) as f64 / self.ranks as f64
    }

    fn whole(self, index: u64) -> shardwright_kernels::Result<Tensor> {
        let element = if let Collective::AllReduce(element) = self.kind { element } else { F32 };
        Tensor::new(slot(index), 1, self.count, element)
    }

    /// The part of `whole` that this rank contributes.
    fn own(self, whole: Tensor) -> shardwright_kernels::Result<Tensor> {
        let each = self.count / self.ranks;
        match self.kind {
            Collective::AllReduce(_) => Ok(whole),
            Collective::AllGather => whole.slice(self.rank * each..(self.rank + 1) * each),
        }
    }
}
