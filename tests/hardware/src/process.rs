//! Runs a program under a time limit.

use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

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
    let mut log = tempfile::tempfile()?;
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

    let mut output = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut output)?;
    Ok(Ended { output: String::from_utf8_lossy(&output).into_owned(), failure })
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
