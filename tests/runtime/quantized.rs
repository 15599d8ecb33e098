//! Quantised checkpoints give what their makers' libraries give, and 16-bit ones can be quantised while they load.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::Dtype;
use shardwright_tests::checks::quantized::{
    TOLERANCE, agreement, assert_matches_its_makers, assert_narrower_formats_save_memory_and_change_little,
};
use shardwright_tests::quantized::{NAMES, quantizable, quantized};
use shardwright_tests::reference::cases;
use shardwright_tests::server::serve;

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

#[test]
fn the_comparison_notices_zero_points_that_are_off_by_one() {
    let mut model = quantized("gptq");
    model.config["quantization_config"]["checkpoint_format"] = json!("gptq_v2");
    assert!(agreement(&model, "", &cases("quantized/gptq")).mean_error() > 2.0 * TOLERANCE);
}

#[test]
fn narrower_formats_save_memory_and_change_the_output_little() {
    assert_narrower_formats_save_memory_and_change_little("--shards 3", 0.01);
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
        (configured("awq", "group_size", json!(64)), ["q_proj.scales", "has shape"]),
        (configured("gptq", "bits", json!(8)), ["q_proj.qweight", "has shape"]),
        (of_floats, ["down_proj.qzeros", "not I32"]),
        (unquantized, ["q_proj.weight", "not quantised"]),
    ] {
        assert_mentions(&serve(model.in_folder().path(), "").refusal(), &phrases);
    }
}
