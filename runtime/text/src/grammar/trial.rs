//! Compiles a grammar in a child process, to learn what that costs.
//!
//! A small schema can take llguidance any amount of time, memory or stack, and a thread cannot be stopped. A process
//! can. The server compiles only what has compiled there within the limits.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use llguidance::toktrie::ApproximateTokEnv;
use serde::{Deserialize, Serialize};
use shardwright_engine::{Priority, allocator};
use tokio::io::AsyncWriteExt;

use super::matcher::{Matcher, factory};
use super::source::GrammarSource;

/// The program must call [`run_trial`] when this is its subcommand.
pub const TRIAL_COMMAND: &str = "grammar-trial";
/// What the child holds before it compiles.
const PROCESS_BYTES: usize = 6 << 20;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TrialLimits {
    pub cpu_time: Duration,
    pub heap_bytes: usize,
    pub stack_bytes: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Verdict {
    Compiles { peak_bytes: usize },
    Invalid(String),
    OverLimit(String),
}

impl TrialLimits {
    /// The most that the child holds.
    pub fn memory(&self) -> usize {
        PROCESS_BYTES + self.heap_bytes + self.stack_bytes
    }

    /// Dropping the future kills the child.
    pub async fn trial(&self, source: &GrammarSource, priority: Priority) -> Result<Verdict> {
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.arg0("shardwright").args([TRIAL_COMMAND, &serde_json::to_string(&(self, priority))?]);
        // In a group of its own, a Ctrl-C that starts a drain does not reach it.
        command.process_group(0).kill_on_drop(true).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().context("cannot start a process to compile the grammar")?;
        if let Some(mut input) = child.stdin.take() {
            // If the child has stopped reading, its exit status says why.
            let _ = input.write_all(source.as_str().as_bytes()).await;
        }
        self.verdict(&child.wait_with_output().await?)
    }

    fn verdict(&self, Output { status, stdout, .. }: &Output) -> Result<Verdict> {
        let limit = match (status.code(), status.signal()) {
            (Some(0), _) => return Ok(serde_json::from_slice(stdout)?),
            (Some(allocator::OUT_OF_MEMORY_EXIT), _) => format!("{} MiB of memory", self.heap_bytes >> 20),
            (_, Some(libc::SIGPROF)) => format!("{:?} of CPU time", self.cpu_time),
            (_, Some(libc::SIGABRT | libc::SIGSEGV)) => format!("depth, {} MiB of stack", self.stack_bytes >> 20),
            _ => bail!("the process that compiles the grammar ended with {status}"),
        };
        Ok(Verdict::OverLimit(format!("compiling the grammar exceeds the limit of {limit}")))
    }
}

/// The child's side: reads a grammar from stdin, and writes its verdict. `argument` is the subcommand's.
pub fn run_trial(argument: &str) -> Result<()> {
    let (limits, priority): (TrialLimits, Priority) = serde_json::from_str(argument)?;
    priority.apply();
    rlimit::Resource::CORE.set(0, 0)?;
    let source = GrammarSource(std::io::read_to_string(std::io::stdin())?);
    // The vocabulary makes no difference to compiling, and the real one would take long to index.
    let factory = factory(&ApproximateTokEnv::single_byte_env())?;
    limit_cpu_time(limits.cpu_time)?;
    let compile = move || {
        allocator::exit_above(limits.heap_bytes);
        match allocator::measure(|| Matcher::for_trial(&factory, &source)) {
            (Ok(_), usage) => Verdict::Compiles { peak_bytes: usage.peak },
            (Err(error), _) => Verdict::Invalid(error.to_string()),
        }
    };
    let thread = std::thread::Builder::new().stack_size(limits.stack_bytes).spawn(compile)?;
    let verdict = thread.join().map_err(|_| anyhow!("the compiler panicked"))?;
    Ok(std::io::stdout().write_all(&serde_json::to_vec(&verdict)?)?)
}

/// SIGPROF ends the process after this long. `RLIMIT_CPU` counts only whole seconds.
#[allow(unsafe_code, reason = "no crate of ours wraps setitimer")]
fn limit_cpu_time(time: Duration) -> std::io::Result<()> {
    let it_value = libc::timeval { tv_sec: time.as_secs() as _, tv_usec: time.subsec_micros().into() };
    let timer = libc::itimerval { it_value, it_interval: libc::timeval { tv_sec: 0, tv_usec: 0 } };
    // SAFETY: `timer` outlives the call, and the pointer for the old value may be null.
    let failed = unsafe { libc::setitimer(libc::ITIMER_PROF, &timer, std::ptr::null_mut()) } != 0;
    if failed { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}
