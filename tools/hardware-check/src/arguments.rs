//! The command line.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::check::Check;
use crate::overrides::Overrides;
use crate::workload::Size;

/// Checks and times Shardwright on this host's GPUs, within 8 minutes. Exits 1 if a check fails
#[derive(Parser)]
#[command(name = "hardware-check")]
pub struct Arguments {
    /// Where to write the report
    #[arg(long, value_name = "FILE", default_value = "hardware-report.md")]
    pub report: PathBuf,
    #[arg(long, value_enum, default_value = "full")]
    pub size: Size,
    /// The checks to run, with those that they build on [default: all]
    #[arg(long, value_enum, value_name = "CHECK", num_args = 1..)]
    pub only: Vec<Check>,
    /// Look here first for CUDA's libraries: a toolkit, a Python environment, or a folder of libraries
    #[arg(long, value_name = "FOLDER")]
    pub search: Vec<PathBuf>,
    /// The Python whose PyTorch and NVIDIA packages are used
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    pub python: PathBuf,
    /// compute-sanitizer [default: from PATH, or a toolkit]
    #[arg(long, value_name = "PROGRAM")]
    pub sanitizer: Option<PathBuf>,
    /// Only write the kernels' sources into this folder, for editing
    #[arg(long, value_name = "FOLDER")]
    pub write_kernel_sources: Option<PathBuf>,
    #[command(flatten)]
    pub overrides: Overrides,
    /// Be the process of one part
    #[arg(long, value_enum, hide = true)]
    pub part: Option<Check>,
    /// Run only this sweep of the kernels
    #[arg(long, hide = true)]
    pub sweep: Option<usize>,
}

impl Arguments {
    pub fn asked_for(&self) -> &[Check] {
        if self.only.is_empty() { Check::value_variants() } else { &self.only }
    }
}

/// The path of a file in the bundle, which is the folder of this program.
pub fn bundled(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

/// How `value` is written on the command line.
pub fn flag_value(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
