//! On GPUs, adapters that PEFT wrote give what PEFT gives, inside the decode graphs.

use serde_json::json;
use shardwright_tests::checks::lora::{
    Folders, OF_TINY, TOLERANCE, assert_decodes_within, assert_embedder_matches, assert_encoder_decoder_matches,
    assert_matches, assert_reranker_matches, cases,
};
use shardwright_tests::group::nodes;
use shardwright_tests::server::Server;

use crate::{TEXT, with};

const FLAGS: &str = "--device cuda --max-batch-sequences 8 --max-batch-tokens 64 --max-context 64";
/// With bf16, rounding alone takes an unlikely token of these peaked models past the tolerance.
const F16: &str = "--dtype float16";

fn start(names: &[&str], gpus: &str, flags: &str) -> Server {
    Folders::new(names).serve(&format!("{FLAGS} {flags}")).on(gpus).ready()
}

#[test]
fn they_take_turns_on_two_gpus() {
    let names = ["all", "patterns", "down", "head"];
    assert_matches("two GPUs", &start(&names, "2xA10G", &format!("{F16} --shards 2 --max-loras 3")), &names);
}

#[test]
fn a_padded_decode_step_is_one_graph_and_the_base_s_has_no_op_of_lora() {
    let server = start(&["all"], "1xH100", "--memory-fraction 0.03");
    let cases = cases("all");
    // Three sequences pad a graph of four with a copy, which writes to the cache of the shortest.
    let request =
        with(cases[0].request("all"), json!({"prompt": Vec::from_iter(cases.iter().map(|case| &case.prompt_ids))}));
    let choices = server.reply(TEXT, request.clone())["choices"].take();
    let errors = Vec::from_iter(cases.iter().enumerate().map(|(index, case)| case.error_of(&choices[index])));
    println!("bf16 on one GPU, decoding: {errors:?}");
    assert!(errors.iter().all(|error| *error <= TOLERANCE), "{errors:?}");

    let counts = |model: &str, tokens: u32| {
        let before = server.fresh_gpu_report();
        server.reply(TEXT, json!({"model": model, "prompt": [5], "max_tokens": tokens, "ignore_eos": true}));
        let after = server.fresh_gpu_report();
        ["graphLaunches", "launches"].map(|name| after[0][name].as_u64().unwrap() - before[0][name].as_u64().unwrap())
    };
    let ([base_graphs, base_kernels], [graphs, kernels]) = (counts("base", 3), counts("all", 3));
    // Two launches for each of four products in two layers, and for the head.
    assert_eq!((base_graphs, graphs, kernels - base_kernels), (3, 3, 3 * 2 * 9));
}

#[test]
fn an_encoder_decoder_matches() {
    let server = Folders::new(&["bart"]).serve("--device cuda --max-batch-sequences 4").on("1xA10G").ready();
    assert_encoder_decoder_matches("bart", &server, "bart");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_layer_and_option_matches() {
    assert_matches("three GPUs", &start(&OF_TINY, "3xA10G", &format!("{F16} --shards 3 --collective copy")), &OF_TINY);
    let folders = Folders::new(&OF_TINY);
    let group =
        nodes(folders.base(), 2, &format!("{} {FLAGS} {F16} --max-loras 2", folders.flags())).ready_on("1xA10G");
    assert_matches("two stages", &group, &OF_TINY);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_kind_of_model_matches() {
    for name in ["tied-head", "phi3", "qwen3.5", "qwen3-next", "deepseek-v3", "awq"] {
        assert_matches(name, &start(&[name], "2xA10G", &format!("{F16} --shards 2")), &[name]);
    }
    // Mamba-2 scans a prompt in bf16 whatever the dtype. Gemma cannot be served in f16, so it has the tolerance that it
    // has without an adapter.
    for (name, dtype, tolerance) in
        [("nemotron-h-latent", F16, TOLERANCE), ("gemma4-e2b", "", crate::TOLERANCE), ("fp8-static", "", TOLERANCE)]
    {
        assert_decodes_within(name, &start(&[name], "2xA10G", &format!("--shards 2 {dtype}")), &[name], tolerance);
    }
    let start =
        |name| Folders::new(&[name]).serve("--device cuda --shards 2 --max-batch-tokens 256").on("2xA10G").ready();
    assert_encoder_decoder_matches("flan-t5", &start("flan-t5"), "flan-t5");
    assert_embedder_matches("embedder", &start("embedder"), &["embedder"]);
    assert_reranker_matches("reranker", &start("reranker"));
}
