//! LoRA adapters against the output of PEFT in float32.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::encoder_decoders::{self, RANDOM_F16};
use super::pooling::{self, Activation, DISTANCE, assert_at_most};
use crate::adapters::adapter;
use crate::reference::read;
use crate::server::{Launch, Server, serve};
use crate::{TEXT, concurrently, with};

/// The largest error allowed in a log-probability.
pub const TOLERANCE: f32 = 0.05;
/// Without its adapter, a model must be at least so far off, or a match would show nothing.
const LEAST_EFFECT: f32 = 0.5;

/// Those of the default tiny model: each linear layer alone, at ranks from 1 to 64, and then PEFT's options.
pub const OF_TINY: [&str; 11] = ["q", "k", "v", "o", "gate", "up", "down", "all", "patterns", "one-layer", "head"];

/// A base, and adapters for it, each in a folder.
pub struct Folders {
    root: TempDir,
    names: Vec<String>,
}

impl Folders {
    pub fn new(names: &[&str]) -> Self {
        let folders = Self::without_base(names);
        adapter(names[0]).base_model().write(folders.base());
        folders
    }

    pub fn without_base(names: &[&str]) -> Self {
        let folders = Self { root: TempDir::new().unwrap(), names: names.iter().map(|&name| name.into()).collect() };
        names.iter().for_each(|name| adapter(name).write(folders.path(name)));
        folders
    }

    pub fn base(&self) -> PathBuf {
        self.path("base")
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(name)
    }

    /// Each adapter has its own name, and the base is `base`.
    pub fn flags(&self) -> String {
        let modules = Vec::from_iter(self.names.iter().map(|name| format!("{name}={}", self.path(name).display())));
        format!("--served-model-name=base --lora-modules {}", modules.join(" "))
    }

    pub fn serve(&self, flags: &str) -> Launch {
        serve(self.base(), &format!("{} {flags}", self.flags()))
    }
}

/// A prompt and its greedy continuation.
#[derive(Clone, Deserialize)]
pub struct Case {
    pub prompt_ids: Vec<u32>,
    ids: Vec<u32>,
    /// Of each token but the prompt's first.
    logprobs: Vec<f32>,
}

pub fn cases(adapter: &str) -> Vec<Case> {
    read(&format!("lora/{adapter}"))
}

impl Case {
    pub fn request(&self, model: &str) -> Value {
        let greedy = json!({"temperature": 0, "logprobs": 0, "return_token_ids": true, "ignore_eos": true});
        with(greedy, json!({"model": model, "prompt": self.prompt_ids, "max_tokens": self.ids.len()}))
    }

    /// The largest error in the continuation. That of a wrong token is infinite.
    pub fn error_of(&self, choice: &Value) -> f32 {
        let is_right = choice["token_ids"] == json!(self.ids);
        if is_right { self.worst(choice, 0, self.prompt_ids.len() - 1) } else { f32::INFINITY }
    }

    pub fn decoding_error(&self, server: &Server, model: &str) -> f32 {
        let mut reply = server.reply(TEXT, self.request(model));
        assert_eq!(reply["model"], model);
        self.error_of(&reply["choices"][0].take())
    }

    /// Scores the prompt and the continuation in one pass.
    pub fn scoring_error(&self, server: &Server, model: &str) -> f32 {
        let all = [&self.prompt_ids[..], &self.ids].concat();
        self.worst(
            &server.complete(with(self.request(model), json!({"prompt": all, "max_tokens": 0, "echo": true}))),
            1,
            0,
        )
    }

    /// Compares a choice's log-probabilities with the reference's, each from an index on.
    fn worst(&self, choice: &Value, ours: usize, theirs: usize) -> f32 {
        let (ours, theirs) =
            (&choice["logprobs"]["token_logprobs"].as_array().unwrap()[ours..], &self.logprobs[theirs..]);
        assert_eq!(ours.len(), theirs.len());
        ours.iter().zip(theirs).map(|(ours, theirs)| (ours.as_f64().unwrap() as f32 - theirs).abs()).fold(0.0, f32::max)
    }
}

/// Asks for every case of every adapter at once, and gives the largest error.
pub fn worst(adapters: &[&str], error: impl Fn(&Case, &str) -> f32 + Sync) -> f32 {
    let all = Vec::from_iter(adapters.iter().flat_map(|&name| cases(name).into_iter().map(move |case| (name, case))));
    concurrently(&all, |(name, case)| error(case, name)).into_iter().fold(0.0, f32::max)
}

/// The base's requests run between the adapters', and show that each adapter matters.
#[track_caller]
pub fn assert_decodes_within(what: &str, server: &Server, adapters: &[&str], tolerance: f32) {
    let [decoding, _] = <[f32; 2]>::try_from(concurrently(&[true, false], |has_adapter| {
        if *has_adapter {
            return worst(adapters, |case, name| case.decoding_error(server, name));
        }
        let effects = concurrently(adapters, |name| cases(name).last().unwrap().scoring_error(server, "base"));
        assert!(effects.iter().all(|effect| *effect > LEAST_EFFECT), "{what}: the adapters change only {effects:?}");
        0.0
    }))
    .unwrap();
    assert_at_most(&format!("{what}, decoding"), decoding, tolerance);
}

/// Also scores each prompt, most of whose tokens are unlikely.
#[track_caller]
pub fn assert_matches(what: &str, server: &Server, adapters: &[&str]) {
    assert_decodes_within(what, server, adapters, TOLERANCE);
    assert_at_most(
        &format!("{what}, prompts"),
        worst(adapters, |case, name| case.scoring_error(server, name)),
        TOLERANCE,
    );
}

/// The base goes first, and so leaves its own output for each input in the prefix cache.
#[track_caller]
pub fn assert_encoder_decoder_matches(what: &str, server: &Server, adapter: &str) {
    let agreement = |model: &str| {
        let mut cases: Vec<encoder_decoders::Case> = read(&format!("lora/{adapter}"));
        cases.iter_mut().for_each(|case| case.request["model"] = model.into());
        encoder_decoders::Agreement::batched(server, &cases)
    };
    assert!(!agreement("base").is_within(RANDOM_F16), "{what}: the adapter changes nothing");
    agreement(adapter).assert_within(what, RANDOM_F16);
}

#[track_caller]
pub fn assert_embedder_matches(what: &str, server: &Server, adapters: &[&str]) {
    let cases: Vec<pooling::Embedded> = read("lora/embedder");
    let distances =
        concurrently(&[&["base"], adapters].concat(), |model| pooling::worst_distance_of(server, model, &cases));
    assert!(distances[0] > 5.0 * DISTANCE, "{what}: the adapter changes only {}", distances[0]);
    distances[1..].iter().for_each(|distance| assert_at_most(what, *distance, DISTANCE));
}

#[track_caller]
pub fn assert_reranker_matches(what: &str, server: &Server) {
    let error = |model| pooling::worst_logit_error_of(server, model, &read("lora/reranker"), Activation::Sigmoid);
    assert!(error("base") > 4.0 * TOLERANCE, "{what}: the adapter changes nothing");
    assert_at_most(what, error("reranker"), TOLERANCE);
}
