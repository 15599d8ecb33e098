//! Large products of FP8 checkpoints go through cuBLASLt where that is right and fast, and say why where they do not.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::quantized::TOLERANCE;
use shardwright_tests::gpusim;
use shardwright_tests::quantized::quantized;
use shardwright_tests::reference::{Agreement, cases};
use shardwright_tests::server::{Launch, Server, serve};

use crate::assert_mentions;

const SETTING: &str = "SHARDWRIGHT_FP8_PRODUCTS";
/// For the mean error of the log-probabilities, as inputs keep three bits of mantissa.
const ROUNDED_TOLERANCE: f32 = 0.1;
const STEPS: &str = "--max-batch-tokens 80";

/// `ct-fp8`, whose weights have a scale for each row, with dynamic scales for its activations.
fn dynamic(strategy: &str) -> TinyModel {
    let mut model = quantized("ct-fp8");
    model.config["quantization_config"]["config_groups"]["group_0"]["input_activations"] =
        json!({"type": "float", "num_bits": 8, "dynamic": true, "strategy": strategy, "group_size": 128});
    model
}

fn launch(model: &std::path::Path, gpus: &str, flags: &str) -> Launch {
    let flags = format!("--device cuda --max-context 128 --max-batch-sequences 1 {flags}");
    serve(model, &flags).on(gpus).env(SETTING, "always")
}

/// Of the first rank, for batches that are large enough.
fn choices(server: &Server) -> Vec<Value> {
    let all = server.get("/info").1["matmul"][0].take();
    let large: Vec<Value> =
        all.as_array().unwrap().iter().filter(|choice| choice["tokens"].as_u64() > Some(32)).cloned().collect();
    assert!(!large.is_empty());
    large
}

fn finish(mut server: Server) -> Value {
    server.terminate();
    assert_eq!(server.wait(), 0);
    server.gpu_report().swap_remove(0)
}

/// Only the two longest prompts are large enough. Returns the counts of each kernel.
fn assert_near_the_reference(model: &TinyModel, name: &str, gpus: &str, flags: &str) -> Value {
    let folder = model.in_folder();
    let server = launch(folder.path(), gpus, flags).ready();
    // Its heads are 32 wide, so the groups of attention's output are too.
    let has_groups = name == "fp8-blocks" || model.config.to_string().contains(r#""strategy":"group""#);
    for choice in choices(&server) {
        assert_eq!(choice["chosen"] == "fp8", !(has_groups && choice["matrix"] == "attentionOutput"), "{choice}");
    }
    let found = Agreement::alone(&server, &cases(&format!("quantized/{name}"))[4..]);
    println!("{name} on {gpus} {flags}: mean error {:.4}, {found:?}", found.mean_error());
    assert!(found.wrong_tokens == 0 && found.compared == 16 && found.mean_error() < ROUNDED_TOLERANCE, "{found:?}");
    let kernels = finish(server)["kernels"].take();
    for kernel in ["quantize_fp8", "unpack_fp8"] {
        assert_eq!(kernels[kernel]["bankConflicts"], 0);
    }
    kernels
}

#[test]
fn static_scales_match_the_reference_on_two_shards() {
    let flags = format!("{STEPS} --shards 2");
    let kernels = assert_near_the_reference(&quantized("fp8-tensor"), "fp8-tensor", "2xL40S", &flags);
    assert!(kernels["rescale_fp8"].is_null());
}

/// An f16 model's row-parallel products get a smaller input than its static scales were made for.
#[test]
#[ignore = "slow: `make test-full` runs it"]
fn static_scales_in_f16_and_dynamic_ones_for_a_tensor_match_the_reference() {
    let mut model = quantized("fp8-tensor");
    assert_near_the_reference(&model.clone().with("torch_dtype", "float16"), "fp8-tensor", "1xL40S", STEPS);
    model.config["quantization_config"]["activation_scheme"] = json!("dynamic");
    assert_near_the_reference(&model, "fp8-tensor", "1xL40S", STEPS);
}

#[test]
fn scales_for_each_token_and_row_take_a_second_pass_except_on_hopper() {
    for (gpus, rescales) in [("1xH100", false), ("1xL40S", true)] {
        let kernels = assert_near_the_reference(&dynamic("token"), "ct-fp8", gpus, STEPS);
        assert_eq!(kernels["rescale_fp8"].is_object(), rescales);
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn scales_for_groups_match_the_reference() {
    assert_near_the_reference(&quantized("fp8-blocks"), "fp8-blocks", "1xH100", STEPS);
    assert_near_the_reference(&dynamic("group"), "ct-fp8", "1xH100", STEPS);
}

/// At this size the workspace holds neither operand whole, and tokens are left over from cuBLASLt's fours. The warmup
/// compares each product with the 16-bit one.
#[test]
#[ignore = "slow: `make test-full` runs it"]
fn blocks_and_stacked_tensors_are_multiplied_in_parts() {
    for name in ["fp8-square-blocks", "fp8-tensor"] {
        let folder = quantized(name).in_folder();
        let server = launch(folder.path(), "1xH100", "--max-batch-tokens 723").ready();
        for choice in choices(&server).iter().filter(|choice| choice["matrix"] != "attentionOutput") {
            assert_eq!(choice["chosen"], "fp8", "{choice}");
        }
    }
}

#[test]
fn the_reserve_allows_for_the_further_launches_in_the_graphs() {
    let folder = quantized("fp8-tensor").in_folder();
    let [with, without] = ["always", "never"].map(|setting| {
        let flags = "--device cuda --max-context 64 --max-batch-tokens 40 --max-batch-sequences 40 --matmul cublas";
        let server = serve(folder.path(), flags).on("1xL40S").env(SETTING, setting).ready();
        server.get("/info").1["gpus"][0]["graphBytes"].as_u64().unwrap()
    });
    assert!(with > without, "{with} against {without}");
}

#[test]
fn a_prefill_step_copies_the_codes_once_widens_none_and_allocates_nothing() {
    let model = quantized("fp8-tensor");
    let (folder, size) = (model.in_folder(), |name: &str| model.config[name].as_u64().unwrap());
    let heads = size("num_attention_heads") + size("num_key_value_heads");
    let codes = 2 * size("hidden_size") * (2 * heads * size("head_dim") + 3 * size("intermediate_size"));
    let [idle, busy] = [false, true].map(|is_asked| {
        let server = launch(folder.path(), "1xL40S", &format!("{STEPS} --matmul cublas")).ready();
        if is_asked {
            server.complete(json!({"prompt": Vec::from_iter(0..80), "max_tokens": 1}));
        }
        finish(server)
    });
    let added = |kernel: &str, counter: &str| {
        let count = |report: &Value| report["kernels"][kernel][counter].as_u64().unwrap();
        count(&busy) - count(&idle)
    };
    let (layers, tensors) = (2, 7);
    assert_eq!([added("cublasLtMatmul", "launches"), added("widen_fp8", "launches")], [layers * tensors, 0]);
    let copied = added("unpack_fp8", "globalWriteBytes");
    assert!((codes..codes * 11 / 10).contains(&copied), "{copied} bytes for {codes} weights");
    assert_eq!(busy["allocations"], idle["allocations"]);
}

#[test]
fn a_wrong_fp8_product_is_not_chosen() {
    let folder = quantized("fp8-tensor").in_folder();
    let launch = launch(folder.path(), "1xL40S", "--max-batch-tokens 48");
    assert_declines(&launch.env("GPUSIM_FAULT", "wrong-fp8:0").ready(), "fp8-tensor", "is wrong");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn where_fp8_is_impossible_or_unwanted_activations_keep_16_bits_and_the_server_says_why() {
    let mut unscaled = quantized("fp8-tensor");
    unscaled.raw.remove("model.layers.1.mlp.up_proj.input_scale").unwrap();
    let tensor = || quantized("fp8-tensor");
    for (model, name, gpus, setting, flags, why) in [
        (tensor(), "fp8-tensor", "1xA10G", "always", "", "sm_86 has no FP8"),
        (tensor(), "fp8-tensor", "1xL40S", "never", "", "is never"),
        (tensor(), "fp8-tensor", "1xL40S", "auto", "--matmul own", "--matmul is pinned"),
        (unscaled, "fp8-tensor", "1xL40S", "always", "", "up_proj.weight has no input_scale"),
        (quantized("ct-fp8"), "ct-fp8", "1xL40S", "always", "", "only its weights"),
        (quantized("fp8-blocks"), "fp8-blocks", "1xL40S", "always", "", "only on sm_90"),
    ] {
        let folder = model.in_folder();
        let flags = format!("--max-batch-tokens 48 {flags}");
        assert_declines(&launch(folder.path(), gpus, &flags).env(SETTING, setting).ready(), name, why);
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_slower_fp8_product_is_not_chosen() {
    let folder = dynamic("token").in_folder();
    let launch = launch(folder.path(), "1xL40S", "--max-batch-tokens 48");
    let server = launch.env(SETTING, "auto").env("GPUSIM_FAULT", "slow-fp8:0").ready();
    assert_declines(&server, "ct-fp8", "it is slower");
    for choice in choices(&server) {
        assert!(choice["fp8Seconds"].as_f64().unwrap() > choice["withoutFp8Seconds"].as_f64().unwrap());
    }
}

#[test]
fn a_missing_cublaslt_stops_no_model() {
    let libraries = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(gpusim()).unwrap().map(Result::unwrap) {
        if !entry.file_name().to_string_lossy().starts_with("libcublasLt") {
            std::os::unix::fs::symlink(entry.path(), libraries.path().join(entry.file_name())).unwrap();
        }
    }
    let start = |model: &std::path::Path| {
        launch(model, "1xL40S", "--max-batch-tokens 48").env("LD_LIBRARY_PATH", libraries.path()).ready()
    };
    assert_declines(&start(quantized("fp8-tensor").in_folder().path()), "fp8-tensor", "cannot load libcublasLt");
    assert!(!start(TinyModel::default().in_folder().path()).log().contains("libcublasLt"));
}

/// The ranks sum a step this large at 16 bits. The warmup compares each product with the 16-bit one.
#[test]
#[ignore = "slow: `make test-full` runs it"]
fn fp8_products_write_16_bits_too() {
    for (model, gpus) in [(dynamic("token").with("torch_dtype", "float16"), "2xL40S"), (dynamic("token"), "2xH100")] {
        let folder = model.in_folder();
        let server = launch(folder.path(), gpus, "--max-batch-tokens 256 --shards 2").ready();
        assert!(choices(&server).iter().all(|choice| choice["chosen"] == "fp8"), "{}", server.log());
    }
}

#[track_caller]
fn assert_declines(server: &Server, name: &str, why: &str) {
    for choice in choices(server) {
        assert!(choice["chosen"] == "own" || choice["chosen"] == "cublas", "{choice}");
        assert_mentions(choice["whyNotFp8"].as_str().unwrap(), &[why]);
    }
    assert_mentions(&server.log(), &[why]);
    let found = Agreement::alone(server, &cases(&format!("quantized/{name}"))[4..5]);
    assert!(found.wrong_tokens == 0 && found.mean_error() < TOLERANCE, "{why}: {found:?}");
}

#[test]
fn an_unknown_setting_is_refused() {
    let folder = quantized("fp8-tensor").in_folder();
    assert_mentions(&launch(folder.path(), "1xL40S", STEPS).env(SETTING, "yes").refusal(), &[SETTING, "always"]);
}
