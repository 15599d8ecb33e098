//! Runs a program under a time limit.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Of a longer output, the start and the end are kept.
const MOST_BYTES: u64 = 256 << 10;

pub struct Ended {
    /// Its stdout and stderr together.
    pub output: String,
    pub failure: Option<String>,
}

/// Takes the program, arguments and added variables of `command`. At the limit, its children are killed with it.
pub fn run(command: &Command, limit: Duration) -> Result<Ended> {
    // To `timeout`, zero means no limit.
    let limit = Duration::from_secs(limit.as_secs().max(1));
    // Unlike a pipe, a file need not be drained, and no orphan can keep us waiting on it.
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
    Ok(Ended { output: both_ends(&log)?, failure })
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
