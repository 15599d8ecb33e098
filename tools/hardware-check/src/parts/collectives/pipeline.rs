//! NCCL's send and receive, with each GPU as a pipeline stage: checked, and then timed on each link.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use shardwright_kernels::cuda::{Cuda, GpuInfo};
use shardwright_kernels::{Device, Dtype, Element, Op, Sum, Tensor};

use super::ranks::{expect, known, nccl_id, on_each_rank, open, repeated, slot};
use crate::figures::{self, Key, SHARDWRIGHT, Work};
use crate::parts::harness::Harness;
use crate::parts::timing::best_of;
use crate::workload::{SEND, Size};

const ELEMENT: Element = Element::Half(Dtype::Bf16);

pub fn send_between(gpus: &[GpuInfo], harness: Harness) -> Result<()> {
    let (stages, workload) = (gpus.len(), harness.workload());
    let Some(id) = nccl_id(stages)? else { return Ok(()) };
    // For each size, the nanoseconds of the slowest link.
    let slowest = workload.collective_tokens.map(|_| AtomicU64::new(0));
    let count = |tokens: usize| tokens * workload.shape.hidden as usize;
    on_each_rank(stages, |stage, communicator| {
        // Print each part, so that the report of a hang shows where it happened.
        let begin = |what: &str| (stage == 0).then(|| println!("{what}"));
        let harness = Harness { gpu: &gpus[stage], ..harness };
        let mut cuda = open(harness, communicator)?;
        begin(&format!("joining {stages} stages"));
        cuda.between_barriers(|cuda| cuda.join_pipeline(id, stage, stages))?;
        for (tokens, slowest) in workload.collective_tokens.into_iter().zip(&slowest) {
            let trial = Trial { stage, stages, count: count(tokens) };
            for next in 1..stages {
                let title = format!("{} values between stages {} and {next}", trial.count, next - 1);
                begin(&title);
                trial.check_link(&mut cuda, next - 1, next).with_context(|| title.clone())?;
                trial.check_link(&mut cuda, next, next - 1).with_context(|| title.clone())?;
                let seconds = trial.time_link(harness, &mut cuda, next).context(title)?;
                slowest.fetch_max((seconds * 1e9) as u64, Ordering::Relaxed);
            }
            let title = format!("{} values through all stages", trial.count);
            begin(&title);
            trial.check_steps(&mut cuda).context(title)?;
        }
        // A last barrier, so that no stage destroys its communicator while another still uses it.
        Ok(cuda.between_barriers(|_| Ok(()))?)
    })?;
    workload.collective_tokens.into_iter().zip(slowest).try_for_each(|(tokens, nanoseconds)| {
        let work = Work { bytes: (count(tokens) * ELEMENT.bytes()) as f64, flops: 0.0 };
        figures::record(&Key::collective(tokens, SEND), SHARDWRIGHT, nanoseconds.into_inner() as f64 / 1e9, work)
    })
}

/// One stage's part in passing `count` elements on.
#[derive(Clone, Copy)]
struct Trial {
    stage: usize,
    stages: usize,
    count: usize,
}

impl Trial {
    /// A link's first use loads code, and a stage must not wait in NCCL for one that has failed. Hence the barriers.
    fn check_link(self, cuda: &mut Cuda, from: usize, to: usize) -> Result<()> {
        let values = self.tensor(0)?;
        cuda.write(values.offset, &self.known(self.stage, 0))?;
        cuda.between_barriers(|cuda| self.pass(cuda, values, from, to))?;
        if self.stage == to { expect(cuda, values, &self.known(from, 0)) } else { Ok(()) }
    }

    /// Half a round trip between `next` and the stage before it. The other stages are idle, and give 0.
    fn time_link(self, harness: Harness, cuda: &mut Cuda, next: usize) -> Result<f64> {
        let (values, rounds) = (self.tensor(0)?, if harness.size == Size::Full { 25 } else { 1 });
        let round_trip = |cuda: &mut Cuda| {
            self.pass(cuda, values, next - 1, next)?;
            self.pass(cuda, values, next, next - 1)
        };
        cuda.between_barriers(|_| Ok(()))?;
        let takes_part = (next - 1..=next).contains(&self.stage);
        Ok(if takes_part { best_of(harness, cuda, rounds, &round_trip)? / 2.0 } else { 0.0 })
    }

    /// Queues two steps as the server does: a receive, a kernel and a send, with no wait between them.
    fn check_steps(self, cuda: &mut Cuda) -> Result<()> {
        let (input, outputs) = (self.tensor(0)?, [self.tensor(1)?, self.tensor(2)?]);
        cuda.between_barriers(|cuda| {
            outputs.into_iter().zip(1..).try_for_each(|(output, step)| {
                match self.stage {
                    0 => cuda.write(input.offset, &self.known(0, step))?,
                    stage => cuda.receive(input, stage - 1)?,
                }
                cuda.run(Op::Sum(Sum { parts: input, output }))?;
                if self.stage + 1 < self.stages { cuda.send(output, self.stage + 1) } else { Ok(()) }
            })
        })?;
        outputs.into_iter().zip(1..).try_for_each(|(output, step)| {
            expect(cuda, output, &self.known(0, step)).with_context(|| format!("step {step}"))
        })
    }

    fn pass(self, cuda: &mut Cuda, values: Tensor, from: usize, to: usize) -> shardwright_kernels::Result<()> {
        match self.stage {
            stage if stage == from => cuda.send(values, to),
            stage if stage == to => cuda.receive(values, from),
            _ => Ok(()),
        }
    }

    fn known(self, stage: usize, step: usize) -> Vec<u8> {
        repeated(known(stage, self.stages, step), ELEMENT, self.count)
    }

    fn tensor(self, index: u64) -> shardwright_kernels::Result<Tensor> {
        Tensor::new(slot(index), 1, self.count, ELEMENT)
    }
}
