//! Checkpoints that transformers wrote from shrunk published configs, against its output in float32.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::TEXT;
use crate::server::Server;

/// The median error must be under this, or under [`OVER_BF16`] times that of transformers in bf16.
const LEAST_BOUND: f32 = 0.012;
const OVER_BF16: f32 = 1.25;
/// The 99th percentile must be under so many times that, or a fault at a few positions could hide behind the median.
/// Prompts were drawn to have no near tie between experts, but a GPU's rounding may still turn a rare choice.
const TAIL_OVER_MEDIAN: f32 = 6.0;
const BLOCK_TOKENS: usize = 16;

/// See `tests/reference/README.md`.
#[derive(Deserialize)]
pub struct Reference {
    bf16_prompt_error: f32,
    bf16_decoding_error: f32,
    /// From the shortest prompt to the longest.
    pub cases: Vec<Case>,
}

#[derive(Clone, Deserialize)]
pub struct Case {
    pub prompt_ids: Vec<u32>,
    /// Of each token but the first.
    prompt_logprobs: Vec<f32>,
    pub ids: Vec<u32>,
    logprobs: Vec<f32>,
}

/// The errors in some log-probabilities. That of a wrong token is infinite.
#[derive(Debug)]
pub struct Errors {
    pub median: f32,
    /// The 99th percentile, which is the largest of fewer than a hundred.
    pub tail: f32,
    /// For the median.
    pub bound: f32,
}

impl Errors {
    fn new(mut errors: Vec<f32>, bf16_error: f32) -> Self {
        errors.sort_by(f32::total_cmp);
        let bound = LEAST_BOUND.max(OVER_BF16 * bf16_error);
        Self { median: errors[errors.len() / 2], tail: errors[errors.len() * 99 / 100], bound }
    }

    #[track_caller]
    pub fn assert_small(&self, what: &str) {
        println!("{what}: {self:.4?}");
        assert!(self.median < self.bound && self.tail < TAIL_OVER_MEDIAN * self.bound, "{what}: {self:?}");
    }
}

impl Reference {
    pub fn of(name: &str) -> Self {
        let path = format!("{}/reference/shrunk/{name}.json", env!("CARGO_MANIFEST_DIR"));
        serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
    }

    /// Scores every prompt. Scores never come from the prefix cache.
    pub fn prompt_errors(&self, server: &Server) -> Errors {
        let choices = complete(server, &self.cases, json!({"echo": true, "max_tokens": 1}));
        let errors = self.cases.iter().zip(&choices).flat_map(|(case, choice)| {
            let scores = &choice["logprobs"]["token_logprobs"];
            case.prompt_logprobs.iter().zip(1..).map(|(expected, at)| error(&scores[at], *expected))
        });
        Errors::new(errors.collect(), self.bf16_prompt_error)
    }

    /// Decodes the cases of each batch together, and the batches one after another.
    pub fn decoding_errors<'a>(&self, server: &Server, batches: impl IntoIterator<Item = &'a [Case]>) -> Errors {
        let mut errors = Vec::new();
        for cases in batches {
            let choices = complete(server, cases, json!({"max_tokens": cases[0].ids.len()}));
            for (case, choice) in cases.iter().zip(&choices) {
                errors.extend(case.ids.iter().zip(&case.logprobs).enumerate().map(|(at, (id, expected))| {
                    let is_right = choice["token_ids"][at] == *id;
                    if is_right { error(&choice["logprobs"]["token_logprobs"][at], *expected) } else { f32::INFINITY }
                }));
            }
        }
        Errors::new(errors, self.bf16_decoding_error)
    }

    /// Decodes first, so that the server's cache is still empty then. Three and five sequences pad a GPU's graphs.
    #[track_caller]
    pub fn assert_matches(&self, what: &str, server: &Server) {
        let batches = <[_; 2]>::from(self.cases.split_at(3));
        self.decoding_errors(server, batches).assert_small(&format!("{what}, decoding"));
        self.prompt_errors(server).assert_small(&format!("{what}, prompts"));
    }

    /// Asks a server that has seen the prompts for them again, and then for their next turns.
    #[track_caller]
    pub fn assert_matches_from_the_prefix_cache(&self, what: &str, server: &Server) {
        let hits = || server.metric("prefix_cache_hit_tokens_total") as usize;
        let whole_blocks = |case: &Case| (case.prompt_ids.len() - 1) / BLOCK_TOKENS * BLOCK_TOKENS;
        let least_hits = self.cases.iter().map(whole_blocks).sum();
        let next_turns = Vec::from_iter(self.cases.iter().map(|case| case.after(2)));
        for (turn, cases) in [("again", &self.cases), ("a turn later", &next_turns)] {
            let before = hits();
            self.decoding_errors(server, cases.chunks(1)).assert_small(&format!("{what}, {turn}"));
            assert!(hits() - before >= least_hits, "{what}, {turn}: {} of {least_hits} tokens hit", hits() - before);
        }
    }

    /// Sends more short prompts than a small cache holds. Each needs another block after some of its tokens.
    #[track_caller]
    pub fn assert_matches_despite_preemption(&self, what: &str, server: &Server, sequences: usize) {
        let crowd = Vec::from_iter(self.cases[1..4].iter().cycle().take(sequences).cloned());
        self.decoding_errors(server, [&crowd[..]]).assert_small(&format!("{what}, preempted"));
        assert!(server.metric("preemptions_total") > 0.0, "{what}: nothing was preempted");
    }
}

impl Case {
    /// The same case, with its first tokens moved into the prompt.
    fn after(&self, tokens: usize) -> Self {
        let mut case = self.clone();
        case.prompt_ids.extend(case.ids.drain(..tokens));
        case.prompt_logprobs.extend(case.logprobs.drain(..tokens));
        case
    }
}

/// One request for all, so that they reach the scheduler together.
fn complete(server: &Server, cases: &[Case], more: Value) -> Vec<Value> {
    let prompts = Vec::from_iter(cases.iter().map(|case| &case.prompt_ids));
    let request =
        json!({"prompt": prompts, "temperature": 0, "logprobs": 0, "return_token_ids": true, "ignore_eos": true});
    let choices = server.reply(TEXT, crate::with(request, more))["choices"].as_array().unwrap().clone();
    assert_eq!(choices.len(), cases.len());
    choices
}

fn error(logprob: &Value, expected: f32) -> f32 {
    (logprob.as_f64().unwrap() as f32 - expected).abs()
}
