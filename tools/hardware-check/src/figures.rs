//! Passes measurements from a check's process to the main one, as JSON lines in a file.
//!
//! The file is separate from the log, so figures survive a crash or a truncated log. `figures.py` writes the same
//! format.

use std::fs::File;
use std::io::Write;
use std::iter::Sum;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

/// The environment variable that holds the file's path.
pub const FILE: &str = "HARDWARE_CHECK_FIGURES";

// The implementations that are timed. `SHARDWRIGHT` is the server's choice between the next two.
pub const SHARDWRIGHT: &str = "Shardwright";
pub const OWN_KERNEL: &str = "own kernel";
pub const CUBLAS: &str = "cuBLAS";
pub const PYTORCH: &str = "PyTorch";

/// What was timed.
#[derive(Clone, PartialEq)]
pub struct Key {
    pub model: String,
    pub step: String,
    pub op: String,
}

/// The minimum bytes that an op must move, and operations that it must compute.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub bytes: f64,
    pub flops: f64,
}

pub struct Timing {
    pub key: Key,
    pub by: String,
    pub seconds: f64,
    pub work: Work,
}

pub enum Figure {
    /// A subject and a fact, listed at the top of the report.
    Note(String, String),
    Timing(Timing),
}

impl Key {
    pub fn new(model: impl ToString, step: impl ToString, op: &str) -> Self {
        Self { model: model.to_string(), step: step.to_string(), op: op.to_owned() }
    }

    pub fn copy() -> Self {
        Self::new("", "", "copy")
    }

    pub fn peak_product() -> Self {
        Self::new("", "", "peak product")
    }

    /// The key of a serving benchmark. Its time and work are per token.
    pub fn served(load: &str) -> Self {
        Self::new("served", "", load)
    }

    /// The key of a collective. Its bytes are bus bytes, as nccl-tests counts them.
    pub fn collective(tokens: usize, op: &str) -> Self {
        Self::new("NCCL", tokens, op)
    }
}

impl Work {
    pub fn per(self, count: u64) -> Self {
        Self { bytes: self.bytes / count as f64, flops: self.flops / count as f64 }
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, each| Self { bytes: sum.bytes + each.bytes, flops: sum.flops + each.flops })
    }
}

pub fn note(subject: &str, fact: &str) -> Result<()> {
    append(&json!({"subject": subject, "fact": fact}))
}

pub fn record(Key { model, step, op }: &Key, by: &str, seconds: f64, Work { bytes, flops }: Work) -> Result<()> {
    append(
        &json!({"model": model, "step": step, "op": op, "by": by, "seconds": seconds, "bytes": bytes, "flops": flops}),
    )
}

fn append(figure: &Value) -> Result<()> {
    match std::env::var_os(FILE) {
        Some(path) => {
            File::options().create(true).append(true).open(path)?.write_all(format!("{figure}\n").as_bytes())?
        }
        None => println!("{figure}"),
    }
    Ok(())
}

/// Skips a line that a crash has cut short.
pub fn read(path: &Path) -> Vec<Figure> {
    let parse = |line: &str| {
        let figure: Value = serde_json::from_str(line).ok()?;
        let text = |name: &str| figure[name].as_str().map(str::to_owned);
        if let Some(subject) = text("subject") {
            return Some(Figure::Note(subject, text("fact")?));
        }
        let key = Key { model: text("model")?, step: text("step")?, op: text("op")? };
        let [bytes, flops] = ["bytes", "flops"].map(|name| figure[name].as_f64().unwrap_or(0.0));
        let (by, seconds) = (text("by")?, figure["seconds"].as_f64()?);
        Some(Figure::Timing(Timing { key, by, seconds, work: Work { bytes, flops } }))
    };
    std::fs::read_to_string(path).unwrap_or_default().lines().filter_map(parse).collect()
}
