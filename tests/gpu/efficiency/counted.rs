//! A server whose GPUs are counted request by request.

use std::path::PathBuf;

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{Server, eventually, serve};
use tempfile::TempDir;

use super::Step;
use crate::with;

pub struct Counted {
    pub server: Server,
    report: PathBuf,
    _folder: TempDir,
}

impl Counted {
    pub fn start(model: TinyModel, gpus: &str, flags: &str) -> Self {
        let folder = model.with("max_position_embeddings", 2560).in_folder();
        let (launch, report) = (serve(folder.path(), &format!("--device cuda {flags}")), folder.path().join("report"));
        Self { server: launch.on(gpus).env("GPUSIM_REPORT", &report).ready(), report, _folder: folder }
    }

    /// The second report from now is sure to have been begun after now.
    pub fn counts(&self) -> Vec<Value> {
        let written = || std::fs::metadata(&self.report).and_then(|file| file.modified()).ok();
        for _ in 0..2 {
            let last = written();
            eventually("a new report", || (written() != last).then_some(()));
        }
        serde_json::from_slice(&std::fs::read(&self.report).unwrap()).unwrap()
    }

    pub fn request(&self, prompts: &[Vec<u32>], more: Value) -> Step {
        let (before, plain) = (self.counts(), json!({"prompt": prompts, "max_tokens": 1, "ignore_eos": true}));
        self.server.reply(crate::TEXT, with(plain, more));
        Step([before, self.counts()])
    }
}

pub fn tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(3..300)).collect()
}
