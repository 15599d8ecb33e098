//! The checks in order, each with its time limit.

use std::time::Duration;

use clap::ValueEnum;

/// Slow and optional checks come last, because they get only the time that is left.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Check {
    Gpu,
    Compile,
    Kernels,
    Ranks,
    Nccl,
    Pipeline,
    Bandwidth,
    Serving,
    Sharded,
    Speculation,
    Cliffs,
    Profile,
    Families,
    Sdpa,
    Transformers,
    Pytorch,
    Memcheck,
    Racecheck,
}

impl Check {
    pub fn title(self) -> &'static str {
        match self {
            Self::Gpu => "The GPU and the libraries",
            Self::Compile => "Compiling the kernels",
            Self::Kernels => "Every kernel against the CPU",
            Self::Ranks => "Several ranks on one GPU",
            Self::Nccl => "NCCL between the GPUs",
            Self::Pipeline => "Sending between pipeline stages",
            Self::Bandwidth => "Copy bandwidth and cuBLAS's peak",
            Self::Serving => "Serving random weights",
            Self::Sharded => "Serving on two GPUs",
            Self::Speculation => "Speculative decoding",
            Self::Cliffs => "Hard loads beside easy ones",
            Self::Profile => "The time of each op",
            Self::Families => "The ops of other families",
            Self::Sdpa => "The same attention in PyTorch",
            Self::Transformers => "Served tokens against transformers",
            Self::Pytorch => "The same model in PyTorch",
            Self::Memcheck => "The kernels under memcheck",
            Self::Racecheck => "The kernels under racecheck",
        }
    }

    pub fn limit(self) -> Duration {
        Duration::from_secs(match self {
            Self::Gpu | Self::Pipeline | Self::Bandwidth => 30,
            Self::Ranks => 45,
            Self::Nccl | Self::Cliffs | Self::Profile | Self::Families | Self::Sdpa => 60,
            Self::Sharded | Self::Speculation | Self::Transformers | Self::Pytorch | Self::Memcheck => 90,
            Self::Compile | Self::Kernels | Self::Serving | Self::Racecheck => 150,
        })
    }

    /// Whether this check runs when `others` are asked for. `gpu` and `compile` always run, and the timed checks need
    /// `bandwidth` to give their share of it.
    pub fn runs_with(self, others: &[Self]) -> bool {
        let is_timed = |other: &Self| matches!(other, Self::Serving | Self::Cliffs | Self::Profile | Self::Families);
        others.contains(&self)
            || matches!(self, Self::Gpu | Self::Compile)
            || self == Self::Bandwidth && others.iter().any(is_timed)
    }
}
