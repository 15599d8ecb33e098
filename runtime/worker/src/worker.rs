//! One rank: carries out commands, wherever its executor has put it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use shardwright_kernels::cuda::Cuda;
use shardwright_kernels::{Bytes, Communicator};

use crate::backend::Backend;
use crate::command::{Command, RankError, Reply, Setup};
use crate::links::Links;
use crate::model_runner::ModelRunner;
use crate::progress::Progress;

/// It stays on the thread that made it.
pub struct Worker {
    /// Until the device takes it.
    communicator: Option<Box<dyn Communicator>>,
    progress: Arc<Progress>,
    runner: Option<ModelRunner>,
    /// A stage that has failed may have sent nothing. The next stage would take later activations for those, and fail
    /// with an error that hides this one.
    failure: Option<String>,
}

impl Worker {
    /// Its rank is the communicator's.
    pub fn new(communicator: Box<dyn Communicator>, progress: Arc<Progress>) -> Self {
        Self { communicator: Some(communicator), progress, runner: None, failure: None }
    }

    /// A panic becomes an error at once. Otherwise the other ranks would report it as a hang, or as their own fault.
    pub fn execute(&mut self, command: &Command) -> Result<Reply, RankError> {
        if let Some(failure) = &self.failure {
            return Err(anyhow!("{failure}").into());
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| self.dispatch(command))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            bail!("it crashed: {}", text.unwrap_or("no cause is known"))
        });
        if matches!(command, Command::ExecuteModel(_) | Command::Pool(_))
            && self.runner.as_ref().is_some_and(|runner| runner.links.is_some())
        {
            self.failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        }
        Ok(outcome?)
    }

    fn dispatch(&mut self, command: &Command) -> Result<Reply> {
        if let Command::Setup(Setup::InitDevice { plan, devices }) = command
            && let Some(communicator) = self.communicator.take()
        {
            let rank = communicator.rank();
            let backend = Backend::open(&devices[rank], &plan.ranks()[rank], communicator)?;
            self.runner = Some(ModelRunner::new(rank, backend, plan.clone(), self.progress.clone()));
            return Ok(().into());
        }
        let runner = self.runner.as_mut().context("it has no device")?;
        Ok(match command {
            Command::Setup(setup) => set_up(runner, setup)?,
            Command::HashResidual { tokens } => runner.hash_residual(*tokens)?.into(),

            Command::IsAsync => runner.is_async()?.into(),
            Command::LoadLora(load) => runner.load_lora(load)?.into(),
            Command::ExecuteModel(batch) => runner.execute_model(batch)?.into(),
            Command::Draft(batch) => runner.draft(batch)?.into(),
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

fn set_up(runner: &mut ModelRunner, setup: &Setup) -> Result<Reply> {
    Ok(match setup {
        Setup::InitDevice { .. } => bail!("it has a device already"),
        Setup::JoinNccl(id) => runner.backend.cuda().map_or(Ok(()), |cuda| cuda.join(*id))?.into(),
        &Setup::JoinPipeline { stage, stages, ref ids } => {
            let id = ids.get(runner.rank).context("the leader has fewer ranks")?;
            runner.backend.cuda().context("NCCL needs a GPU")?.join_pipeline(*id, stage, stages)?;
            runner.links = Some(Links { stage, stages, sockets: None });
            Reply::Done(())
        }
        &Setup::UseSockets { stage, stages, ref sockets } => {
            runner.links = Some(Links { stage, stages, sockets: Some(sockets[runner.rank].clone()) });
            Reply::Done(())
        }
        Setup::AllocateArena(plan) => runner.allocate(plan.clone())?.into(),
        Setup::FreeArena => runner.backend.device().allocate(Bytes(0))?.into(),
        Setup::AllocateProbe(bytes) => {
            // If the GPU is too full for the probe, refitting the plan reports that later.
            let _ = runner.backend.device().allocate(*bytes);
            Reply::Done(())
        }
        Setup::MeasureFreeMemory => runner.backend.cuda().map_or(Ok(Bytes(0)), |cuda| cuda.free_memory())?.into(),
        Setup::LoadWeights(source, origin) => runner.load_weights(source, *origin)?.into(),

        Setup::CheckKernels(small_products) => runner.check_kernels(*small_products)?.into(),
        Setup::CheckAllReduce { tokens } => runner.check_all_reduce(*tokens)?.into(),
        Setup::CheckAllGather => runner.check_all_gather()?.into(),
        Setup::CheckLinks { tokens } => runner.check_links(*tokens)?.into(),
        Setup::LoadLibraries(shape) => runner.load_all_libraries(*shape)?.into(),
        Setup::AssumeFp8 => {
            runner.backend.cuda().into_iter().for_each(Cuda::assume_fp8);
            Reply::Done(())
        }
        Setup::TuneMatmuls => runner.tune_matmuls()?.into(),
        Setup::CaptureGraphs => runner.capture_graphs()?.into(),
    })
}
