//! One rank: carries out commands, wherever its executor has put it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use shardwright_kernels::cuda::Cuda;
use shardwright_kernels::{Bytes, Communicator};

use crate::backend::Backend;
use crate::command::{Command, RankError, Reply};
use crate::model_runner::ModelRunner;
use crate::progress::Progress;

/// It stays on the thread that made it.
pub struct Worker {
    /// Until the device takes it.
    communicator: Option<Box<dyn Communicator>>,
    progress: Arc<Progress>,
    runner: Option<ModelRunner>,
}

impl Worker {
    /// Its rank is the communicator's.
    pub fn new(communicator: Box<dyn Communicator>, progress: Arc<Progress>) -> Self {
        Self { communicator: Some(communicator), progress, runner: None }
    }

    /// A panic becomes an error at once. Otherwise the other ranks would report it as a hang, or as their own fault.
    pub fn execute(&mut self, command: &Command) -> Result<Reply, RankError> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.dispatch(command))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            bail!("it crashed: {}", text.unwrap_or("no cause is known"))
        });
        Ok(outcome?)
    }

    fn dispatch(&mut self, command: &Command) -> Result<Reply> {
        if let Command::InitDevice { plan, devices } = command
            && let Some(communicator) = self.communicator.take()
        {
            let rank = communicator.rank();
            let backend = Backend::open(&devices[rank], &plan.ranks()[rank], communicator)?;
            self.runner = Some(ModelRunner::new(rank, backend, plan.clone(), self.progress.clone()));
            return Ok(().into());
        }
        let runner = self.runner.as_mut().context("it has no device")?;
        Ok(match command {
            Command::InitDevice { .. } => bail!("it has a device already"),
            Command::JoinNccl(id) => runner.backend.cuda().map_or(Ok(()), |cuda| cuda.join(*id))?.into(),
            Command::AllocateArena(plan) => runner.allocate(plan.clone())?.into(),
            Command::FreeArena => runner.backend.device().allocate(Bytes(0))?.into(),
            Command::AllocateProbe(bytes) => {
                // If the GPU is too full for the probe, refitting the plan reports that later.
                let _ = runner.backend.device().allocate(*bytes);
                Reply::Done(())
            }
            Command::MeasureFreeMemory => runner.backend.cuda().map_or(Ok(Bytes(0)), |cuda| cuda.free_memory())?.into(),
            Command::LoadWeights(source) => runner.load_weights(source)?.into(),

            Command::CheckKernels(small_products) => runner.check_kernels(*small_products)?.into(),
            Command::CheckAllReduce { tokens } => runner.check_all_reduce(*tokens)?.into(),
            Command::CheckAllGather => runner.check_all_gather()?.into(),
            Command::LoadLibraries(shape) => runner.load_libraries(*shape)?.into(),
            Command::AssumeFp8 => {
                runner.backend.cuda().into_iter().for_each(Cuda::assume_fp8);
                Reply::Done(())
            }
            Command::TuneMatmuls => runner.tune_matmuls()?.into(),
            Command::CaptureGraphs => runner.capture_graphs()?.into(),
            Command::HashResidual { tokens } => runner.hash_residual(*tokens)?.into(),

            Command::IsAsync => runner.is_async()?.into(),
            Command::ExecuteModel(batch) => runner.execute_model(batch)?.into(),
            Command::Pool(batch) => runner.pool(batch)?.into(),
            Command::ReadSamples => runner.read_samples()?.into(),
            Command::Sample(requests) => runner.sample_again(requests)?.into(),
            Command::EditLogits { rows, edits, bitmasks } => {
                runner.apply_penalties(*rows, edits).and_then(|()| runner.apply_token_bitmasks(bitmasks))?.into()
            }
            Command::TopLogits { rows, count } => runner.top_logits(rows.clone(), *count)?.into(),
            Command::SummarizeLogits(ranges) => runner.summarize_logits(ranges)?.into(),
        })
    }
}
