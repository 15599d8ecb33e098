//! What a decode step reads of quantised weights.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::quantized::quantized;
use shardwright_tests::server::serve;

const HIDDEN: u64 = 1024;
const MLP: u64 = 4096;
const HEAD_DIM: u64 = 128;
const VOCAB: u64 = 312;

/// The bytes that all kernels ask for in one decode step of a layer that has the proportions of Llama 3 8B's.
fn bytes_of_a_step(settings: &Value) -> u64 {
    let shape = [
        ("hidden_size", HIDDEN),
        ("intermediate_size", MLP),
        ("num_attention_heads", HIDDEN / HEAD_DIM),
        ("num_key_value_heads", 2),
        ("head_dim", HEAD_DIM),
        ("num_hidden_layers", 1),
    ];
    let model = shape.into_iter().fold(TinyModel::default(), |model, (field, value)| model.with(field, value));
    let folder = model.with("quantization_config", settings.clone()).in_folder();
    let [shorter, longer] = [2, 3].map(|tokens| {
        let flags = "--device cuda --random-weights --matmul own --max-context 16 --max-batch-sequences 1";
        let mut server = serve(folder.path(), &format!("{flags} --max-batch-tokens 16")).on("1xA10G").ready();
        server.complete(json!({"prompt": [5], "max_tokens": tokens, "ignore_eos": true}));
        server.terminate();
        assert_eq!(server.wait(), 0);
        let kernels = server.gpu_report()[0]["kernels"].take();
        kernels.as_object().unwrap().values().filter_map(|kernel| kernel["globalReadBytes"].as_u64()).sum::<u64>()
    });
    longer - shorter
}

/// The sizes are those in a checkpoint, and the reads include the activations.
#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_decode_step_reads_little_more_than_the_checkpoint_holds() {
    let of = |name| quantized(name).config["quantization_config"].take();
    let mut int4 = of("ct-experts");
    int4["ignore"].take();
    let formats = [("FP8", of("fp8-square-blocks"), 8.0), ("NVFP4", of("ct-nvfp4"), 4.5)];
    for (name, settings, bits) in formats.into_iter().chain([("MXFP4", of("ct-mxfp4"), 4.25), ("int4", int4, 4.5)]) {
        let weights = HIDDEN * (2 * HIDDEN + 4 * HEAD_DIM + 3 * MLP);
        let ratio = bytes_of_a_step(&settings) as f64 / (weights as f64 * bits / 8.0 + (2 * VOCAB * HIDDEN) as f64);
        println!("{name}: {ratio:.4} of the weights");
        assert!((1.0..=1.1).contains(&ratio), "{name}: {ratio}");
    }
}
