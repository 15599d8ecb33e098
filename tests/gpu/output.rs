//! The CUDA back end, on the simulated driver, gives what transformers gives and keeps to its memory.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::{Dtype, TinyModel};
use shardwright_tests::checks::prompts::{assert_cached_prompts_match, assert_prompt_logprobs_match};
use shardwright_tests::gpusim;
use shardwright_tests::reference::{Agreement, cases};
use shardwright_tests::server::{eventually, serve};
use tempfile::TempDir;

use crate::{TEXT, TOLERANCE, assert_mentions, with};

const SMALL_STEPS: &str = "--device cuda --max-batch-tokens 48 --max-batch-sequences 8";

#[test]
fn a_small_model_gives_the_same_on_one_four_and_eight_gpus_with_either_matrix_kernel() {
    let folder = TinyModel::default().in_folder();
    for (shards, matmul) in [(1, "own"), (1, "cublas"), (4, "own"), (8, "auto")] {
        let flags = format!("{SMALL_STEPS} --shards {shards} --matmul {matmul}");
        let server = serve(folder.path(), &flags).on("8xA10G").ready();
        Agreement::batched(&server, &cases("tiny")).assert_within(TOLERANCE, 50);
        let busy = || server.gpu_report().iter().filter(|gpu| gpu["launches"] != 0).count();
        eventually("a report of just these GPUs", || (busy() == shards).then_some(()));
    }
}

#[test]
fn f16_on_an_uneven_split_with_the_copy_collective_gives_the_same() {
    let folder = TinyModel { dtype: Dtype::F16, ..TinyModel::llama3() }.with("torch_dtype", "float16").in_folder();
    let flags = format!("{SMALL_STEPS} --max-batch-tokens 128 --shards 3 --collective copy");
    let server = serve(folder.path(), &flags).on("3xH100").ready();
    // By itself, the longest prompt fills a step, whose sums are 16-bit.
    Agreement::alone(&server, &cases("tiny-llama3")[7..]).assert_within(TOLERANCE, 1);
    Agreement::batched(&server, &cases("tiny-llama3")).assert_within(TOLERANCE, 50);
    assert_eq!(server.get("/info").1["collective"], "copy");
}

/// The weights stay within f16, and the first edit leaves the model's function as it was.
#[test]
fn f16_survives_activations_and_partial_sums_beyond_its_range() {
    let mut model = TinyModel { dtype: Dtype::F16, ..TinyModel::default() }.with("torch_dtype", "float16");
    for (matrix, factor) in [("up", 32768.0), ("down", 1.0 / 32768.0)] {
        model.values(&format!("model.layers.0.mlp.{matrix}_proj.weight")).iter_mut().for_each(|value| *value *= factor);
    }
    let folder = model.in_folder();
    let server = serve(folder.path(), SMALL_STEPS).on("1xA10G").ready();
    Agreement::batched(&server, &cases("tiny")).assert_within(TOLERANCE, 50);

    // The second half of the last MLP is the first with its sign turned. The ranks' shares are huge, and cancel.
    let mut model = TinyModel { dtype: Dtype::F16, ..TinyModel::default() }.with("torch_dtype", "float16");
    for matrix in ["gate", "up"] {
        let values = model.values(&format!("model.layers.1.mlp.{matrix}_proj.weight"));
        values.copy_within(..values.len() / 2, values.len() / 2);
    }
    for row in model.values("model.layers.1.mlp.down_proj.weight").chunks_mut(200) {
        (0..100)
            .for_each(|column| (row[column], row[column + 100]) = (row[column] * 262_144.0, row[column] * -262_144.0));
    }
    let (folder, request) = (model.in_folder(), json!({"prompt": Vec::from_iter(3..67), "max_tokens": 1}));
    // Logits that are not finite would fail the warmup or the request.
    let server = serve(folder.path(), "--shards 2 --max-batch-tokens 64").on("2xA10G").ready();
    assert_eq!(server.complete(request)["finish_reason"], "length");
}

#[test]
fn tile_sizes_can_be_changed_without_a_rebuild_and_a_wrong_one_is_named() {
    let folder = TinyModel::default().in_folder();
    let with_sizes = |sizes| serve(folder.path(), SMALL_STEPS).on("1xA10G").env("SHARDWRIGHT_TILE_SIZES", sizes);
    let server = with_sizes("PREFILL_KEYS=64, prefill_warps=2,DECODE_STAGES=4").ready();
    Agreement::batched(&server, &cases("tiny")).assert_within(TOLERANCE, 50);
    assert_mentions(&with_sizes("PREFILL_KEYS=24").refusal(), &["KEYS must be a multiple of 16"]);
    assert_mentions(&with_sizes("PREFIL_KEYS=64").refusal(), &["PREFIL_KEYS is none of", "PREFILL_KEYS"]);
    assert_mentions(&with_sizes("PREFILL_KEYS").refusal(), &["SHARDWRIGHT_TILE_SIZES", "NAME=SIZE"]);
}

/// Ends that the host could not foresee leave a queued step with rows that nobody wants.
#[test]
fn requests_that_stop_early_do_not_disturb_the_others_or_the_prefix_cache() {
    let folder = TinyModel::default().with("torch_dtype", "float16").in_folder();
    let gpus = serve(folder.path(), &format!("{SMALL_STEPS} --shards 2 --matmul cublas")).on("2xH100").ready();
    let request = json!({
        "prompt": Vec::from_iter(3..18), "n": 12, "seed": 1, "top_p": 0.9, "max_tokens": 24, "return_token_ids": true,
        "stop_token_ids": Vec::from_iter(0..30),
    });
    // Asking for alternatives makes the host read each step before it begins the next.
    let both_ways = |request: Value| {
        let unqueued = with(request.clone(), json!({"logprobs": 1, "cache_salt": "other"}));
        let [queued, unqueued] = [request, unqueued].map(|request| gpus.reply(TEXT, request)["choices"].take());
        let [queued, unqueued] = [queued, unqueued].map(|choices| choices.as_array().unwrap().clone());
        assert!(queued.iter().zip(unqueued).all(|(queued, unqueued)| queued["token_ids"] == unqueued["token_ids"]));
        queued
    };
    let choices = both_ways(request);
    assert!(["stop", "length"].iter().all(|reason| choices.iter().any(|choice| choice["finish_reason"] == *reason)));

    let prompts = choices.iter().map(|choice| {
        Vec::from_iter(
            (3..18).map(Into::into).chain(choice["token_ids"].as_array().unwrap().clone()).chain([json!(40)]),
        )
    });
    let again = json!({"prompt": Vec::from_iter(prompts), "temperature": 0, "max_tokens": 2, "return_token_ids": true});
    both_ways(again);
    assert!(gpus.metric("prefix_cache_hit_tokens_total") >= 12.0 * 16.0);
    gpus.await_metric("kv_cache_usage_ratio", 0.0);
}

#[test]
fn the_gpu_draws_what_the_cpu_draws() {
    let folder = TinyModel::default().with("torch_dtype", "float16").in_folder();
    let gpus =
        serve(folder.path(), &format!("{SMALL_STEPS} --num-shard 3 --cuda-memory-fraction 0.5")).on("3xL4").ready();
    let cpu = serve(folder.path(), "--device cpu").ready();
    assert_eq!(gpus.get("/info").1["plan"]["shards"], 3);
    let kinds = [
        json!({"temperature": 1.3, "top_p": 0.7}),
        json!({"temperature": 2, "top_k": 4, "min_p": 0.2, "top_p": 0.9}),
        json!({"repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {"300": 4}}),
        json!({"temperature": 1.3, "top_p": 0.5, "presence_penalty": 0.5}),
        json!({"guided_regex": "[a-z]{3}[0-9 ]{20}"}),
    ];
    for kind in kinds {
        let request = with(json!({"prompt": "go", "seed": 5, "ignore_eos": true, "return_token_ids": true}), kind);
        assert_eq!(gpus.complete(request.clone()), cpu.complete(request));
    }
}

#[test]
fn the_peak_stays_within_the_fraction_and_nothing_is_allocated_after_ready() {
    const A10G_BYTES: f64 = 22.06 * (1 << 30) as f64;
    let folder = TinyModel::default().in_folder();
    for (fraction, shards) in [(0.15, 2), (0.9, 1), (1.0, 2)] {
        let flags = format!("{SMALL_STEPS} --shards {shards} --memory-fraction {fraction}");
        // A server that is stopped as soon as it is ready gives the driver's exact count at that point.
        let [idle, used] = [0, 8].map(|requests| {
            let mut server = serve(folder.path(), &flags).on(&format!("{shards}xA10G")).ready();
            Agreement::batched(&server, &cases("tiny")[..requests]);
            server.terminate();
            assert_eq!(server.wait(), 0);
            server.gpu_report()
        });
        for (idle, used) in idle.iter().zip(&used) {
            assert!(used["launches"].as_u64() > idle["launches"].as_u64());
            assert_eq!((&used["allocations"], &used["peakBytes"]), (&idle["allocations"], &idle["peakBytes"]));
            let share = used["peakBytes"].as_f64().unwrap() / A10G_BYTES;
            assert!(fraction - 0.01 < share && share <= fraction, "{share} of the GPU at fraction {fraction}");
        }
    }
}

#[test]
fn the_libraries_are_found_by_the_sonames_of_cuda_13() {
    let (folder, libraries) = (TinyModel::default().in_folder(), TempDir::new().unwrap());
    for file in std::fs::read_dir(gpusim()).unwrap().map(Result::unwrap) {
        let name = file.file_name().into_string().unwrap();
        let name = name.strip_suffix(".so.12").map_or(name.clone(), |stem| format!("{stem}.so.13"));
        if !name.ends_with(".so") {
            std::os::unix::fs::symlink(file.path(), libraries.path().join(name)).unwrap();
        }
    }
    let launch = serve(folder.path(), &format!("{SMALL_STEPS} --shards 2 --collective nccl")).on("2xA10G");
    let server = launch.env("LD_LIBRARY_PATH", libraries.path()).ready();
    Agreement::batched(&server, &cases("tiny")[..4]).assert_within(TOLERANCE, 10);
}

#[test]
fn auto_takes_a_gpu_if_there_is_one_and_says_when_there_is_none() {
    let folder = TinyModel::default().in_folder();
    let info = serve(folder.path(), "--max-batch-tokens 8").on("4xA10G").ready().get("/info").1;
    assert_eq!((&info["device"], &info["plan"]["shards"]), (&json!("cuda"), &json!(1)));
    let checks: Vec<_> = info["warmup"].as_array().unwrap().iter().map(|passed| passed["check"].clone()).collect();
    assert_eq!(checks, ["kernels", "all-reduce", "largest step", "outputs", "memory"]);

    assert_mentions(&serve(folder.path(), "").with_driver().ready().log(), &["using the CPU, as there is no GPU"]);
}

#[test]
fn the_warmup_times_both_matrix_kernels_and_keeps_the_faster() {
    let folder = TinyModel::default().in_folder();
    let choices = serve(folder.path(), SMALL_STEPS).on("1xA10G").ready().get("/info").1["matmul"][0].take();
    assert_eq!(choices.as_array().unwrap().len(), 5 * [1, 2, 4, 8].len());
    for choice in choices.as_array().unwrap() {
        let own_is_faster = choice["ownSeconds"].as_f64() < choice["cublasSeconds"].as_f64();
        assert_eq!(choice["chosen"], if own_is_faster { "own" } else { "cublas" });
    }
}

#[test]
fn output_from_the_prefix_cache_matches_the_reference() {
    assert_cached_prompts_match("cuda");
}

#[test]
fn a_prompt_s_log_probabilities_match_the_reference() {
    assert_prompt_logprobs_match("cuda");
}

/// The noise is the same with and without `typical_p`, so one that keeps nearly everything changes no token.
#[test]
fn typical_sampling_finds_the_same_nucleus_as_top_p() {
    let server = serve(TinyModel::default().in_folder().path(), "--device cuda --shards 2").on("2xA10G").ready();
    let generate = |more| {
        let parameters = with(json!({"max_new_tokens": 12, "temperature": 2.0, "top_p": 0.6, "seed": 1}), more);
        server.reply("/generate", json!({"inputs": "go", "parameters": parameters}))["generated_text"].take()
    };
    let plain = generate(json!({}));
    assert_eq!(generate(json!({"typical_p": 0.9999})), plain);
    assert_ne!(generate(json!({"typical_p": 0.1})), plain);
}
