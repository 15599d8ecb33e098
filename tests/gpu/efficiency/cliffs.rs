//! Loads on which a step could take several times as long as its work calls for.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::families::family;
use shardwright_tests::server::serve;
use tempfile::TempDir;

use super::counted::{Counted, tokens};
use crate::with;

#[test]
fn attention_takes_as_long_as_the_step_s_keys_and_not_its_longest_sequence() {
    // Products by cuBLAS count for nothing, so attention is as much of the step as it can be.
    let gpu = Counted::start(
        TinyModel::default(),
        "1xH100",
        "--max-batch-tokens 128 --max-batch-sequences 16 --matmul cublas",
    );
    gpu.request(&[tokens(0, 2400)], json!({}));

    let [short, long] = [240, 2400].map(|cached| {
        let hits = gpu.server.metric("prefix_cache_hit_tokens_total");
        let turn = gpu.request(&[[tokens(0, cached), tokens(1, 24)].concat()], json!({}));
        assert_eq!(gpu.server.metric("prefix_cache_hit_tokens_total") - hits, cached as f64);
        turn.of(0, "/criticalPath") as f64
    });
    println!("a turn of 24 tokens on 2,400 cached ones, against 240: {:.2}", long / short);
    assert!(long < 1.5 * short, "{long} against {short}");

    // Each prompt has one token that is not cached, so this is one decode step. Both have the same keys in all.
    let [even, mixed] = [vec![161; 16], [vec![2321], vec![17; 15]].concat()].map(|lengths| {
        let step = gpu.request(&Vec::from_iter(lengths.into_iter().map(|length| tokens(0, length))), json!({}));
        assert_eq!(step.of(0, "/graphLaunches"), 1);
        ["/criticalPath", "/kernels/flash_decode/criticalPath"].map(|counter| step.of(0, counter) as f64)
    });
    let [step, attention] = [0, 1].map(|at| mixed[at] / even[at]);
    println!("one long sequence among short ones, against equal ones: {step:.2}, and in attention {attention:.2}");
    assert!(step < 1.25 && attention < 1.25, "{mixed:?} against {even:?}");
}

#[test]
fn a_large_step_sums_two_bytes_a_value_and_a_small_one_four() {
    let (hidden, all_reduces) = (96, 1 + 2 * 2);
    for model in [TinyModel::default(), TinyModel::default().with("torch_dtype", "float16"), family("mixtral")] {
        let gpus = Counted::start(model, "2xA10G", "--shards 2 --max-batch-tokens 256 --max-batch-sequences 1");
        for (count, bytes) in [(256, 2), (16, 4)] {
            let step = gpus.request(&[tokens(count, count as usize)], json!({}));
            assert_eq!(step.of(0, "/kernels/ncclAllReduce/launches"), all_reduces);
            assert_eq!(step.of(0, "/kernels/ncclAllReduce/globalReadBytes"), all_reduces * count * hidden * bytes);
        }
    }
}

#[test]
fn the_next_step_is_queued_before_tokens_are_read_even_with_top_p() {
    for shards in [1, 2] {
        let flags = format!("--shards {shards} --max-batch-tokens 16 --max-batch-sequences 2");
        let gpus = Counted::start(TinyModel::default(), "2xH100", &flags);
        let run =
            |sampling: Value| gpus.request(&[tokens(0, 4), tokens(1, 4)], with(json!({"max_tokens": 30}), sampling));
        for sampling in [json!({"temperature": 0}), json!({"temperature": 1.5, "top_p": 0.6})] {
            // The first request of a shape waits while the libraries load.
            let steps = [(); 2].map(|()| run(sampling.clone()));
            assert_eq!((steps[1].of(0, "/streamDrains"), steps[1].of(0, "/graphLaunches")), (1, 29), "{sampling}");
        }
        // Each of these prompts' steps is launched kernel by kernel, so it waits until the last has been read.
        let chunks = [0, 1].map(|seed| gpus.request(&[tokens(2 + seed, 48)], json!({})));
        assert_eq!(chunks[1].of(0, "/streamDrains"), 3);
        // Here the host has to see each step's logits.
        let penalised = run(json!({"repetition_penalty": 1.2, "top_p": 0.9}));
        assert!(penalised.of(0, "/streamDrains") >= 30);
        // It also sees when top-p has settled, and the pass has spent no rounds on logits that are yet to change.
        assert!(penalised.of(0, "/kernels/sample/launches") < 30 * 4);
    }
}

#[test]
fn graphs_and_launch_overlap_can_be_turned_off() {
    let gpu = Counted::start(TinyModel::default(), "1xH100", "--max-batch-tokens 4 --enforce-eager");
    let steps = gpu.request(&[tokens(0, 4)], json!({"max_tokens": 5}));
    assert!(gpu.counts()[0]["graphLaunches"] == 0 && steps.of(0, "/directLaunches") > 0);

    // A kernel that does not wait for its turn is sound only if launches do not overlap.
    let (model, sources) = (TinyModel::default().in_folder(), TempDir::new().unwrap());
    let sum = include_str!("../../../kernels/src/cuda/kernels/sum.cu");
    std::fs::write(sources.path().join("sum.cu"), sum.replace("pdl_launch_and_wait();", "")).unwrap();
    let edited =
        || serve(model.path(), "--max-batch-tokens 4").on("1xH100").env("SHARDWRIGHT_KERNEL_SOURCES", sources.path());
    crate::assert_mentions(&edited().refusal(), &["kernels check", "LAUNCH_FAILED"]);
    edited().env("SHARDWRIGHT_DISABLE_LAUNCH_OVERLAP", "1").ready();
}
