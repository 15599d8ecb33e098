//! All that a rank can be told, and all that it can answer.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardwright_kernels::cuda::{NcclId, SmallProducts};
use shardwright_kernels::{Bytes, Candidate, LogitEdit, LogitRange, RangeSummary, SampleRequest, SampleResult};
use shardwright_loader::WeightSource;
use shardwright_planner::Plan;
use shardwright_planner::layout::{BatchShape, Origin};

use crate::backend::DeviceConfig;
use crate::batch::Batch;
use crate::links::Sockets;
use crate::lora::LoraLoad;
use crate::tuning::MatmulTiming;

/// What a process tells its own ranks as it starts. Those that concern only GPUs do nothing on the CPU.
pub enum Setup {
    /// Comes first. `devices` has an entry for each rank.
    InitDevice {
        plan: Arc<Plan>,
        devices: Vec<DeviceConfig>,
    },
    JoinNccl(NcclId),
    /// Links the stage to its neighbours by NCCL. `ids` has an entry for each rank.
    JoinPipeline {
        stage: usize,
        stages: usize,
        ids: Vec<NcclId>,
    },
    /// The same by TCP.
    UseSockets {
        stage: usize,
        stages: usize,
        sockets: Vec<Arc<Sockets>>,
    },
    /// Takes the arena that the plan lays out, in place of any other. The weights start as zeros.
    AllocateArena(Arc<Plan>),
    FreeArena,
    /// Tries to take an arena of this size, to find the process in NVML's list.
    AllocateProbe(Bytes),
    /// Answers with [`Reply::Bytes`].
    MeasureFreeMemory,
    LoadWeights(WeightSource, Origin),

    /// Compares every op with its plain CPU version, and leaves the GPU with this choice of matmul.
    CheckKernels(SmallProducts),
    CheckAllReduce {
        tokens: usize,
    },
    CheckAllGather,
    /// Answers with the [`Reply::RoundTrip`] to the next stage.
    CheckLinks {
        tokens: usize,
    },
    /// Has cuBLAS and NCCL load what a batch of this shape needs, in the model and in any draft.
    LoadLibraries(BatchShape),
    /// Multiplies in FP8 wherever it might, so that graphs are measured at their largest.
    AssumeFp8,
    /// Answers with [`Reply::Timings`].
    TuneMatmuls,
    CaptureGraphs,
}

/// Every rank of a stage gets the same command. Those on logits go only to the last stage.
///
/// Floats may be infinite, and fields may be left out, so the format must be binary and self-describing, as CBOR is.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// It never leaves its process.
    #[serde(skip)]
    Setup(Setup),
    /// Answers with the [`Reply::Hash`] of the residual stream that the last batch left.
    HashResidual { tokens: usize },

    /// Answers with a [`Reply::Flag`]: whether a batch may be launched before the last one's samples are read.
    IsAsync,
    /// It takes effect after the batches before it, even if they are only queued.
    LoadLora(LoraLoad),
    /// Launches the forward pass, and the first sample of each row of logits.
    ExecuteModel(Batch),
    /// Runs the draft, and answers with its [`Reply::Samples`]. A batch without any is only launched.
    Draft(Batch),
    /// Runs a model that does not generate. The last stage's first rank answers with each input's output, as [`Reply::Floats`].
    Pool(Batch),
    /// Answers with the [`Reply::Samples`] of the oldest batch that has not had them read.
    ReadSamples,
    /// Samples the last logits again, and answers with [`Reply::Samples`].
    Sample(Vec<SampleRequest>),
    /// Applies penalties to the last `rows` of logits, and to some of the rows a bitmask of allowed tokens.
    EditLogits { rows: usize, edits: Vec<LogitEdit>, bitmasks: Vec<(usize, Vec<u32>)> },
    /// Answers with the [`Reply::Candidates`] of each row.
    TopLogits { rows: Range<usize>, count: usize },
    /// Answers with one of the [`Reply::Summaries`] for each range.
    SummarizeLogits(Vec<LogitRange>),
}

impl From<Setup> for Command {
    fn from(setup: Setup) -> Self {
        Self::Setup(setup)
    }
}

macro_rules! replies {
    ($($variant:ident($content:ty),)*) => {
        /// Samples, candidates and summaries cover the rank's own part of the vocabulary.
        #[derive(Serialize, Deserialize)]
        pub enum Reply {
            $($variant($content),)*
        }

        $(impl From<$content> for Reply {
            fn from(content: $content) -> Self {
                Self::$variant(content)
            }
        }

        impl TryFrom<Reply> for $content {
            type Error = anyhow::Error;

            fn try_from(reply: Reply) -> anyhow::Result<Self> {
                let Reply::$variant(content) = reply else { anyhow::bail!("it answered another command") };
                Ok(content)
            }
        })*
    };
}

replies! {
    Done(()),
    Flag(bool),
    Bytes(Bytes),
    Hash(u64),
    RoundTrip(Option<Duration>),
    Floats(Vec<f32>),
    Timings(Vec<MatmulTiming>),
    Samples(Vec<SampleResult>),
    Candidates(Vec<Vec<Candidate>>),
    Summaries(Vec<RangeSummary>),
}

/// Why a command failed.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct RankError {
    pub message: String,
    pub is_out_of_memory: bool,
}

impl From<anyhow::Error> for RankError {
    fn from(error: anyhow::Error) -> Self {
        let is_out_of_memory = matches!(error.downcast_ref(), Some(shardwright_kernels::Error::OutOfMemory(_)));
        Self { message: format!("{error:#}"), is_out_of_memory }
    }
}
