//! Quantised checkpoints give what their makers' libraries give, and 16-bit ones can be quantised while they load.

use serde_json::{Value, json};
use shardwright_hub_standin::StandIn;
use shardwright_tests::checkpoint::{Dtype, RawTensor};
use shardwright_tests::checks::quantized::{
    KINDS_OF_LAYER, TOLERANCE, agreement, assert_equals_its_twin, assert_matches_its_makers,
    assert_narrower_formats_save_memory_and_change_little,
};
use shardwright_tests::quantized::{NAMES, quantizable, quantized};
use shardwright_tests::reference::cases;
use shardwright_tests::server::serve;
use shardwright_tests::shrunk::shrunk;
use shardwright_tests::{binary, twins};
use tempfile::TempDir;

use crate::assert_mentions;

/// Three shards split the heads within a group, and two split the MLP's groups unevenly.
#[test]
fn every_format_matches_its_makers_on_the_cpu() {
    for name in NAMES {
        for shards in 1..=3 {
            assert_matches_its_makers(name, &format!("--shards {shards}"));
        }
    }
}

/// Beside FP4 weights, the CPU rounds the inputs to 8 bits.
#[test]
fn every_kind_of_layer_equals_its_twin_at_16_bits() {
    for (name, shards) in KINDS_OF_LAYER {
        assert_equals_its_twin(name, twins::in_fp8_blocks(name), &format!("--shards {shards}"), 0.012);
        assert_equals_its_twin(name, twins::in_nvfp4(name), &format!("--shards {shards}"), 0.1);
    }
}

#[test]
fn the_comparison_notices_zero_points_that_are_off_by_one() {
    let mut model = quantized("gptq");
    model.config["quantization_config"]["checkpoint_format"] = json!("gptq_v2");
    assert!(agreement(&model, "", &cases("quantized/gptq")).mean_error() > 2.0 * TOLERANCE);
}

#[test]
fn symmetric_gptq_is_read_whether_or_not_one_was_taken_off_its_zero_points() {
    let [less_one, plain] = [0x77, 0x88].map(|zeros| {
        let mut model = quantized("gptq");
        model.config["quantization_config"]["sym"] = json!(true);
        model.raw.iter_mut().filter(|(name, _)| name.ends_with("qzeros")).for_each(|(_, raw)| raw.bytes.fill(zeros));
        let request = json!({"prompt": [5, 6, 7, 8], "echo": true, "logprobs": 0, "max_tokens": 1, "temperature": 0});
        serve(model.in_folder().path(), "").ready().complete(request)["logprobs"]["token_logprobs"].take()
    });
    assert!(plain[3].is_f64() && plain == less_one, "{plain} and {less_one}");
}

#[test]
fn the_comparison_notices_swapped_nibbles_and_a_global_scale_that_is_shared() {
    let mut swapped = quantized("ct-mxfp4");
    let codes = swapped.raw.iter_mut().filter(|(name, _)| name.ends_with("down_proj.weight_packed"));
    codes.for_each(|(_, codes)| codes.bytes.iter_mut().for_each(|byte| *byte = byte.rotate_left(4)));
    let mut shared = quantized("modelopt-nvfp4");
    let first = shared.raw["model.layers.0.mlp.experts.0.up_proj.weight_scale_2"].clone();
    let scales = shared.raw.iter_mut().filter(|(name, _)| name.ends_with("up_proj.weight_scale_2"));
    scales.for_each(|(_, scale)| *scale = first.clone());
    for (name, model) in [("ct-mxfp4", swapped), ("modelopt-nvfp4", shared)] {
        let error = agreement(&model, "", &cases(&format!("quantized/{name}"))).mean_error();
        assert!(error > 2.0 * TOLERANCE, "{name}: {error}");
    }
}

/// A head that the config does not name is loaded at 16 bits, from whichever of the formats it has.
#[test]
fn a_matrix_that_is_planned_at_16_bits_is_dequantised() {
    let mut model = quantized("modelopt-mixed");
    model.config["quantization_config"]["quantized_layers"].as_object_mut().unwrap().remove("lm_head");
    let found = agreement(&model, "--shards 2", &cases("quantized/modelopt-mixed"));
    assert!(found.wrong_tokens == 0 && found.mean_error() < TOLERANCE, "{found:?}");
}

#[test]
fn packed_experts_may_be_stacked() {
    let mut model = quantized("ct-experts");
    let of_experts = Vec::from_iter(model.raw.extract_if(.., |name, _| name.contains(".experts.")));
    let experts = model.config["num_experts"].as_u64().unwrap() as usize;
    // The names are sorted, so each expert's gate comes before its up projection.
    for (name, own) in of_experts.into_iter().filter(|(name, _)| !name.ends_with("shape")) {
        let (layer, part) = (name.split_once(".experts.").unwrap().0, name.rsplit_once('_').unwrap().1);
        let (matrix, count) = if name.contains("down_proj") { ("down_proj", 1) } else { ("gate_up_proj", 2) };
        let empty = RawTensor { shape: vec![experts, count * own.shape[0], own.shape[1]], bytes: Vec::new(), ..own };
        model.raw.entry(format!("{layer}.experts.{matrix}_{part}")).or_insert(empty).bytes.extend(own.bytes);
    }
    let found = agreement(&model, "--shards 2", &cases("quantized/ct-experts"));
    assert!(found.wrong_tokens == 0 && found.mean_error() < TOLERANCE, "{found:?}");
}

#[test]
fn the_settings_of_modelopt_are_found_wherever_the_model_is() {
    let (folder, cache) = (quantized("modelopt-nvfp4").in_folder(), TempDir::new().unwrap());
    let config = folder.path().join("config.json");
    let with_infinity = std::fs::read_to_string(&config).unwrap().replacen('{', r#"{"limit": [0, Infinity],"#, 1);
    std::fs::write(&config, with_infinity).unwrap();
    let mut hub = StandIn::start().unwrap();
    let (commit, endpoint) = (hub.publish("test/fp4", folder.path()).unwrap(), hub.endpoint());

    for model in [folder.path().to_str().unwrap(), config.to_str().unwrap(), "test/fp4"] {
        let mut plan = std::process::Command::new(binary("shardwright"));
        plan.args(["plan", model, "--gpu-type", "L4", "--gpus-per-node", "1", "--quantization", "modelopt_fp4"]);
        let output = plan.env("HF_ENDPOINT", &endpoint).env("HF_HOME", cache.path()).output().unwrap();
        assert_mentions(&String::from_utf8_lossy(&[output.stdout, output.stderr].concat()), &["parameters, nvfp4)"]);
    }
    // The second start has only the cache.
    for _ in 0..2 {
        let launch = serve("test/fp4", &format!("--revision {commit}")).env("HF_ENDPOINT", &endpoint);
        assert_eq!(launch.env("HF_HOME", cache.path()).ready().get("/info").1["plan"]["weights"], "nvfp4");
        hub.stop();
    }
}

#[test]
fn narrower_formats_save_memory_and_change_the_output_little() {
    assert_narrower_formats_save_memory_and_change_little("--shards 3", 0.01);
}

#[test]
fn a_matrix_whose_parts_do_not_fill_panels_is_refused() {
    let folder = shrunk("nemotron-h-latent").with("moe_latent_size", 40).in_folder();
    let refusal = serve(folder.path(), "--quantization int8 --random-weights").refusal();
    assert_mentions(&refusal, &["down_proj.weight", "runs of 40 rows"]);
}

#[test]
fn a_checkpoint_that_belies_its_config_is_refused_by_tensor() {
    let module = "model.layers.1.mlp.down_proj";
    let damaged = |name: &str, part: &str, bytes: &[u8]| {
        let mut model = quantized(name);
        model.raw.get_mut(&format!("{module}.{part}")).unwrap().bytes[..bytes.len()].copy_from_slice(bytes);
        model
    };
    let configured = |name: &str, field: &str, value: Value| {
        let mut model = quantized(name);
        model.config["quantization_config"][field] = value;
        model
    };
    let mut of_floats = quantized("gptq");
    of_floats.raw.get_mut(&format!("{module}.qzeros")).unwrap().dtype = Dtype::F32;
    let unquantized =
        quantizable("qwen2").with("quantization_config", quantized("awq").config["quantization_config"].take());
    for (model, phrases) in [
        (damaged("gptq", "g_idx", &[2]), ["down_proj.g_idx", "desc_act"]),
        (damaged("gptq", "bias", &[1]), ["down_proj.bias", "no place"]),
        (damaged("awq", "scales", &[0, 0x7e]), ["down_proj.scales", "NaN"]),
        (damaged("ct-fp8", "weight", &[0xff]), ["down_proj.weight", "NaN"]),
        (damaged("ct-nvfp4", "weight_scale", &[0x7f]), ["down_proj.weight_scale", "NaN"]),
        (damaged("ct-nvfp4", "weight_global_scale", &[0; 4]), ["down_proj.weight_global_scale", "no usable scale"]),
        (configured("ct-nvfp4", "format", json!("float-quantized")), ["num_bits", "not supported"]),
        (configured("fbgemm-fp8", "modules_to_not_convert", json!([])), ["q_proj.weight", "not quantised"]),
        (configured("awq", "group_size", json!(64)), ["q_proj.scales", "has shape"]),
        (configured("gptq", "bits", json!(8)), ["q_proj.qweight", "has shape"]),
        (of_floats, ["down_proj.qzeros", "not I32"]),
        (unquantized, ["q_proj.weight", "not quantised"]),
    ] {
        assert_mentions(&serve(model.in_folder().path(), "").refusal(), &phrases);
    }
}
