//! Flags that change the runtime without a rebuild. Each is also an environment variable of the runtime, which is how
//! it reaches every child process.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use shardwright_kernels::cuda::Program;

use crate::process;

const SOURCES: &str = "SHARDWRIGHT_KERNEL_SOURCES";
const TILE_SIZES: &str = "SHARDWRIGHT_TILE_SIZES";
const EAGER: &str = "SHARDWRIGHT_ENFORCE_EAGER";
const NO_OVERLAP: &str = "SHARDWRIGHT_DISABLE_LAUNCH_OVERLAP";
/// Variables that have no flag here, but also affect the figures.
const OTHER_VARIABLES: [&str; 3] = ["SHARDWRIGHT_FP8_PRODUCTS", "NCCL_NVLS_ENABLE", "NCCL_P2P_DISABLE"];

#[derive(Args)]
#[command(next_help_heading = "Bisecting and tuning")]
pub struct Overrides {
    /// Compile the .cu and .cuh files in this folder in place of the built-in ones. The bundle has them in kernels/
    #[arg(long, value_name = "FOLDER", env = SOURCES)]
    kernel_sources: Option<OsString>,
    /// Such as PREFILL_KEYS=64,DECODE_STAGES=4. The report lists them all
    #[arg(long, value_name = "LIST", env = TILE_SIZES)]
    tile_sizes: Option<OsString>,
    /// Launch each kernel by itself, with no CUDA graphs
    #[arg(long, env = EAGER, value_parser = BoolishValueParser::new())]
    pub enforce_eager: bool,
    /// Start no kernel before the last has ended, as is otherwise done from sm_90
    #[arg(long, env = NO_OVERLAP, value_parser = BoolishValueParser::new())]
    pub disable_launch_overlap: bool,
}

impl Overrides {
    pub fn pass_to(&self, command: &mut Command) {
        command.env(SOURCES, self.kernel_sources.as_deref().unwrap_or_default());
        command.env(TILE_SIZES, self.tile_sizes.as_deref().unwrap_or_default());
        command.env(EAGER, self.enforce_eager.to_string()).env(NO_OVERLAP, self.disable_launch_overlap.to_string());
    }

    /// Describes every override in effect, for the report.
    pub fn changes(&self) -> Result<String> {
        let given = |value: &Option<OsString>| value.clone().filter(|value| !value.is_empty());
        let mut changes = Vec::new();
        changes.extend(self.enforce_eager.then(|| "no graphs".to_owned()));
        changes.extend(self.disable_launch_overlap.then(|| "no launch overlap".to_owned()));
        changes.extend(given(&self.tile_sizes).map(|list| format!("tile sizes {}", list.display())));
        if let Some(folder) = given(&self.kernel_sources) {
            let edited = edited_files(folder.as_ref())?;
            let edited = if edited.is_empty() { "no file".to_owned() } else { edited.join(", ") };
            changes.push(format!("{edited} edited in {}", folder.display()));
        }
        let setting = |name| Some(format!("{name}={}", given(&std::env::var_os(name))?.display()));
        changes.extend(OTHER_VARIABLES.into_iter().filter_map(setting));
        Ok(if changes.is_empty() { "nothing".to_owned() } else { changes.join("; ") })
    }
}

pub fn write_sources(folder: &Path) -> Result<()> {
    let sources = Program::sources()?;
    let write = || {
        std::fs::create_dir_all(folder)?;
        sources.iter().try_for_each(|(name, text)| std::fs::write(folder.join(name), text))
    };
    write().with_context(|| format!("cannot write into {}", folder.display()))
}

fn edited_files(folder: &Path) -> Result<Vec<String>> {
    ensure!(folder.is_dir(), "--kernel-sources names {}, which is no folder", folder.display());
    // Get the built-in sources from a child process, because the variable may have replaced them in this one.
    let (built_in, mut write) = (tempfile::tempdir()?, Command::new(std::env::current_exe()?));
    write.arg("--write-kernel-sources").arg(built_in.path()).env(SOURCES, "");
    let ended = process::run(&write, Duration::from_secs(10))?;
    ensure!(ended.failure.is_none(), "cannot write the built-in kernels: {}", ended.output);

    let mut edited = Vec::new();
    for original in built_in.path().read_dir()? {
        let original = original?;
        let text = std::fs::read(original.path())?;
        if std::fs::read(folder.join(original.file_name())).is_ok_and(|other| other != text) {
            edited.push(original.file_name().display().to_string());
        }
    }
    edited.sort();
    Ok(edited)
}
