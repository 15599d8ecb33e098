//! Speculative decoding on GPUs.

use serde_json::json;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::shrunk::Reference;
use shardwright_tests::checks::sliding;
use shardwright_tests::checks::speculation::{Counts, Pair, assert_same_reply, request};
use shardwright_tests::families::family;
use shardwright_tests::reference::{Agreement, cases};
use shardwright_tests::server::Server;
use shardwright_tests::shrunk::shrunk;

use crate::TOLERANCE;

/// A step has 8 rows, in graphs of 1, 2, 4 and 8.
const SMALL: &str = "--device cuda --max-batch-tokens 64 --max-batch-sequences 2 --num-speculative-tokens 3";

/// What the first GPU counts while `work` runs.
fn counted<const N: usize>(server: &Server, counters: [&str; N], work: impl FnOnce()) -> [u64; N] {
    let before = server.fresh_gpu_report();
    work();
    let after = server.fresh_gpu_report();
    counters
        .map(|name| [&after, &before].map(|report| report[0].pointer(name).map_or(0, |it| it.as_u64().unwrap())))
        .map(|[after, before]| after - before)
}

#[test]
fn a_draft_model_of_another_shape_leaves_the_output_as_transformers_has_it() {
    let pair = Pair::of(TinyModel::default());
    let server = pair.by("draft", &format!("{SMALL} --shards 2")).on("2xA10G").ready();
    Agreement::batched(&server, &cases("tiny")).assert_within(TOLERANCE, 50);
    Counts::of(&server).assert_some_accepted_and_some_rejected("two GPUs");

    // Its heads have another size, and it is a hybrid, so the kernels must have been compiled for both.
    let pair = Pair { draft: shrunk("qwen3.5").in_folder(), ..pair };
    let server = pair.by("draft", SMALL).on("1xA10G").ready();
    Agreement::alone(&server, &cases("tiny")[..2]).assert_within(TOLERANCE, 10);
    assert!(Counts::of(&server).draft_tokens > 10);
}

#[test]
fn a_hybrid_goes_on_from_the_state_of_its_last_accepted_token() {
    let pair = Pair::of(shrunk("qwen3.5"));
    let server = pair.by("draft", SMALL).on("1xA10G").ready();
    Reference::of("qwen3.5").assert_matches("qwen3.5", &server);
    Counts::of(&server).assert_some_accepted_and_some_rejected("qwen3.5");
}

#[test]
fn a_step_that_verifies_is_one_graph_whose_attention_is_split_and_reads_the_keys_once() {
    let model = TinyModel::default().with("max_position_embeddings", 1024);
    let pair = Pair { model: model.in_folder(), draft: model.in_folder() };
    let flags = "--device cuda --max-batch-tokens 128 --max-batch-sequences 1 --matmul cublas";
    let [plain, server] = [pair.plain(flags), pair.by("ngram", &format!("{flags} --num-speculative-tokens 3"))];
    let counters = [
        "/graphLaunches",
        "/directLaunches",
        "/kernels/flash_decode/globalReadBytes",
        "/kernels/flash_merge/globalReadBytes",
    ];
    // All but the prompt's last token is cached, so every step decodes. The lookup is always right.
    let repeat = |server: Server| {
        let more = |tokens| json!({"prompt": vec![40; 641], "logit_bias": {"40": 100}, "max_tokens": tokens});
        server.complete(request(0, more(1)));
        counted(&server, counters, || drop(server.complete(request(0, more(8)))))
    };
    let [[steps, others, keys, _], [verified, verified_others, verified_keys, merged]] =
        [plain, server].map(|it| repeat(it.on("1xH100").ready()));
    // The bias takes a few launches in each step, outside the graph.
    assert_eq!((steps, verified, verified_others), (8, 2, others / 4));
    assert!(merged > 0 && verified_keys < keys * 3 / 8, "{verified_keys} bytes against {keys}, and {merged} merged");
}

#[test]
fn a_step_with_nothing_to_draft_is_still_queued_before_the_last_is_read() {
    let pair = Pair::of(TinyModel::default());
    let server = pair.by("ngram", SMALL).on("1xH100").ready();
    let sampled = json!({"prompt": [5, 6], "max_tokens": 6, "temperature": 2, "seed": 1, "ignore_eos": true});
    let [drains] = counted(&server, ["/streamDrains"], || drop(server.complete(sampled)));
    assert_eq!((Counts::of(&server).drafts, drains), (0, 1));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_kind_of_cache_and_of_sampling_matches() {
    for name in sliding::MODELS {
        let pair = Pair::of(family(name));
        let server =
            pair.by("draft", "--device cuda --max-batch-tokens 64 --max-batch-sequences 8").on("1xA10G").ready();
        sliding::assert_all_match(name, &server);
        // Beams have left few rows for drafts.
        Agreement::alone(&server, &cases(&format!("sliding/{name}"))).assert_within(0.2, 48);
        Counts::of(&server).assert_some_accepted_and_some_rejected(name);
    }
    for (name, flags) in [
        ("nemotron-h", "--shards 2"),
        ("deepseek-v3", "--shards 2 --collective copy"),
        ("gemma4-e2b", "--enforce-eager"),
    ] {
        let pair = Pair::of(shrunk(name));
        let server = pair.by("draft", &format!("{SMALL} {flags}")).on("2xA10G").ready();
        Reference::of(name).assert_matches(name, &server);
        Counts::of(&server).assert_some_accepted_and_some_rejected(name);
    }
    let pair = Pair::of(TinyModel::default());
    let plain =
        pair.plain("--device cuda --max-batch-tokens 64 --max-batch-sequences 2 --shards 2").on("2xA10G").ready();
    // Also as the engine chooses the lengths by itself.
    let adaptive = pair.plain(&format!("{SMALL} --shards 2 --speculation ngram"));
    for server in [pair.by("draft", &format!("{SMALL} --shards 2")), adaptive].map(|it| it.on("2xA10G").ready()) {
        for more in [
            json!({"temperature": 1, "top_p": 0.8, "n": 2}),
            json!({"temperature": 1, "top_k": 5, "frequency_penalty": 0.5}),
            json!({"temperature": 1, "guided_regex": "(ab|ac){8}x", "ignore_eos": false}),
        ] {
            assert_same_reply(&plain, &server, &request(20, more), TOLERANCE.into());
        }
    }
}
