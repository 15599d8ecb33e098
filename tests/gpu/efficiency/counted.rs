//! A server whose GPUs are counted request by request.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{Server, serve};
use tempfile::TempDir;

use super::Step;
use crate::with;

pub struct Counted {
    pub server: Server,
    _folder: TempDir,
}

impl Counted {
    pub fn start(model: TinyModel, gpus: &str, flags: &str) -> Self {
        let folder = model.with("max_position_embeddings", 2560).in_folder();
        Self { server: serve(folder.path(), &format!("--device cuda {flags}")).on(gpus).ready(), _folder: folder }
    }

    pub fn counts(&self) -> Vec<Value> {
        self.server.fresh_gpu_report()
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
