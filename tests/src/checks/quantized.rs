//! Quantised checkpoints against the libraries that write them,
//! and quantisation while loading against 16 bits.

use serde_json::json;

use crate::checkpoint::TinyModel;
use crate::quantized::{quantizable, quantized};
use crate::reference::{Agreement, Case, cases};
use crate::server::{Server, serve};

/// The largest mean error allowed in the log-probabilities.
pub const TOLERANCE: f32 = 0.03;

fn with_server<T>(model: &TinyModel, flags: &str, ask: impl FnOnce(&Server) -> T) -> T {
    let folder = model.in_folder();
    let launch = serve(folder.path(), flags);
    ask(&if flags.contains("cuda") { launch.on("3xA10G") } else { launch }.ready())
}

pub fn agreement(model: &TinyModel, flags: &str, cases: &[Case]) -> Agreement {
    with_server(model, flags, |server| Agreement::batched(server, cases))
}

#[track_caller]
pub fn assert_matches_its_makers(name: &str, flags: &str) {
    let found = agreement(&quantized(name), flags, &cases(&format!("quantized/{name}")));
    println!("{name} {flags}: mean error {:.4}", found.mean_error());
    assert!(found.wrong_tokens == 0 && found.compared == 48 && found.mean_error() < TOLERANCE, "{name}: {found:?}");
}

/// The log-probabilities of a fixed prompt, and the bytes of the first rank's weights and of one cached token.
fn score(model: &TinyModel, flags: &str) -> (Vec<f32>, [f64; 2]) {
    with_server(model, flags, |server| {
        let prompt: Vec<u32> = (0..70).map(|index| 3 + index * 37 % 250).collect();
        let choice = server.complete(json!({"prompt": prompt, "max_tokens": 0, "echo": true, "logprobs": 0}));
        let logprobs: Vec<Option<f32>> = serde_json::from_value(choice["logprobs"]["token_logprobs"].clone()).unwrap();
        let plan = server.get("/info").1["plan"].take();
        let [weights, cache] = ["weightBytes", "kvCacheBytes"].map(|part| plan["ranks"][0][part].as_f64().unwrap());
        (logprobs.into_iter().flatten().collect(), [weights, cache / plan["kvCacheTokens"].as_f64().unwrap()])
    })
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!([a.len(), b.len()], [69; 2]);
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32
}

/// A family for each kind of layer, with a shard count. On three shards, Qwen3.5 splits its `out_proj` within a block.
pub const KINDS_OF_LAYER: [(&str, u32); 5] =
    [("qwen3.5", 3), ("qwen3-next", 2), ("nemotron-h", 2), ("deepseek-v3", 2), ("gemma4-e2b", 2)];

/// Compares the scores of a prompt by their median error, which a router's near tie does not move.
#[track_caller]
pub fn assert_equals_its_twin(name: &str, twins: [TinyModel; 2], flags: &str, most_error: f32) {
    let [quantized, exact] = twins.map(|model| score(&model, flags).0);
    let mut errors = Vec::from_iter(quantized.iter().zip(exact).map(|(a, b)| (a - b).abs()));
    errors.sort_by(f32::total_cmp);
    let median = errors[errors.len() / 2];
    println!("{name} {flags}: median error {median:.4}");
    assert!(median < most_error, "{name}: {median}");
}

/// Each setting stays near the 16-bit output, and gives the same with the flags of `placement` as on one CPU shard.
pub fn assert_narrower_formats_save_memory_and_change_little(placement: &str, most_difference: f32) {
    // With sliding windows, the bytes of a cached token are an average, which moves a little with the cache's size.
    let settings = [
        ("gemma3", "--quantization int8", [0.54, 1.01], 0.08),
        ("mixtral", "--quantization int4", [0.33, 1.0], 0.5),
        ("qwen2", "--kv-cache-dtype fp8", [1.0, 0.51], 0.15),
    ];
    for (family, setting, most_memory, most_change) in settings {
        let model = quantizable(family);
        let ((exact, all_bytes), (narrow, bytes)) = (score(&model, ""), score(&model, setting));
        let change = distance(&exact, &narrow);
        println!("{setting}: {bytes:?} of {all_bytes:?} bytes, and a change of {change:.4}");
        assert!((0..2).all(|part| bytes[part] <= most_memory[part] * all_bytes[part]));
        assert!(change > 0.0 && change < most_change);
        let difference = distance(&narrow, &score(&model, &format!("{setting} {placement}")).0);
        println!("{placement}: {difference:.4}");
        assert!(difference < most_difference);
    }
}
