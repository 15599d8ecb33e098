//! Runs a program under a time limit.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Longer output is cut in the middle.
const MOST_BYTES: u64 = 256 << 10;

pub struct ProcessOutput {
    /// Its stdout and stderr together.
    pub output: String,
    pub failure: Option<String>,
}

/// Runs `command` with its arguments and environment. At the time limit, it is killed with its children.
pub fn run(command: &Command, limit: Duration) -> Result<ProcessOutput> {
    // At least one second, because `timeout` reads zero as no limit.
    let limit = Duration::from_secs(limit.as_secs().max(1));
    // A file, not a pipe: it needs no draining, and an orphaned child cannot block us by keeping it open.
    let log = tempfile::tempfile()?;
    let start = Instant::now();
    let status = Command::new("timeout")
        .args(["-s", "KILL", &limit.as_secs().to_string()])
        .arg(command.get_program())
        .args(command.get_args())
        .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?)
        .status()
        .context("cannot run `timeout`, which comes with coreutils")?;
    let failure = (!status.success()).then(|| {
        if start.elapsed() >= limit { format!("stopped at its limit of {limit:?}") } else { status.to_string() }
    });
    Ok(ProcessOutput { output: both_ends(&log)?, failure })
}

fn both_ends(log: &File) -> Result<String> {
    let text = |start: u64, bytes: u64| -> Result<String> {
        let mut part = vec![0; bytes as usize];
        log.read_exact_at(&mut part, start)?;
        Ok(String::from_utf8_lossy(&part).into_owned())
    };
    let (bytes, half) = (log.metadata()?.len(), MOST_BYTES / 2);
    if bytes <= MOST_BYTES {
        return text(0, bytes);
    }
    Ok(format!("{}\n[{} bytes are left out]\n{}", text(0, half)?, bytes - MOST_BYTES, text(bytes - half, half)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hang_is_a_failure_that_keeps_its_output() {
        let ended = run(Command::new("sh").args(["-c", "echo so far; sleep 600"]), Duration::from_secs(2)).unwrap();
        assert_eq!((ended.output.trim(), ended.failure.unwrap().as_str()), ("so far", "stopped at its limit of 2s"));
    }
}
