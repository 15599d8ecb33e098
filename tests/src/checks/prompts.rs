//! The prefix cache and a prompt's log-probabilities, on two shards, against the output of transformers.

use serde_json::{Value, json};

use crate::checkpoint::TinyModel;
use crate::reference::{Agreement, cases};
use crate::server::{Server, serve};
use crate::{TEXT, TOLERANCE};

fn start(device: &str, flags: &str) -> Server {
    let folder = TinyModel::default().in_folder();
    let launch = serve(folder.path(), &format!("--device {device} --shards 2 --max-batch-tokens 48 {flags}"));
    if device == "cuda" { launch.on("2xA10G") } else { launch }.ready()
}

pub fn assert_cached_prompts_match(device: &str) {
    let server = start(device, "");
    for _ in 0..2 {
        Agreement::batched(&server, &cases("tiny")).assert_within(TOLERANCE, 50);
    }
    assert!(server.metric("prefix_cache_hit_tokens_total") > 200.0);
}

pub fn assert_prompt_logprobs_match(device: &str) {
    let (server, cases) = (start(device, "--max-batch-sequences 13"), cases("tiny"));
    let prompts: Vec<_> = cases.iter().map(|case| [&case.prompt_ids[..], &case.ids].concat()).collect();
    let reply = server.reply(TEXT, json!({"prompt": prompts, "echo": true, "logprobs": 1, "max_tokens": 0}));
    for (case, choice) in cases.iter().zip(reply["choices"].as_array().unwrap()) {
        let logprobs = choice["logprobs"]["token_logprobs"].as_array().unwrap();
        let scores: Vec<f64> = logprobs.iter().filter_map(Value::as_f64).skip(case.prompt_ids.len() - 1).collect();
        assert_eq!(scores.len(), case.ids.len());
        let errors = scores.iter().zip(&case.logprobs).map(|(got, expected)| (*got as f32 - expected).abs());
        assert!(errors.fold(0.0, f32::max) < TOLERANCE, "{scores:?}");
    }
    assert_eq!(reply["usage"]["completion_tokens"], 0);
}
