//! Quantised checkpoints give on GPUs what their makers' libraries give.

mod fp8;
mod reads;
mod tiles;

use shardwright_tests::checks::quantized::{
    KINDS_OF_LAYER, assert_equals_its_twin, assert_matches_its_makers,
    assert_narrower_formats_save_memory_and_change_little,
};
use shardwright_tests::quantized::NAMES;
use shardwright_tests::twins;

/// Steps that take every kernel, and cuBLAS.
const ON_GPUS: &str = "--device cuda --max-batch-tokens 80 --max-batch-sequences 4";

#[test]
fn each_code_matches_its_makers_on_gpus() {
    for (name, flags) in [
        ("gptq", "--shards 2"),
        ("ct-w8a16", "--matmul cublas"),
        ("fp8-blocks", "--matmul own"),
        ("modelopt-mixed", "--shards 2 --matmul own"),
        ("mxfp4", "--matmul own"),
    ] {
        assert_matches_its_makers(name, &format!("{ON_GPUS} {flags}"));
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_format_matches_its_makers_on_gpus() {
    for name in NAMES {
        for flags in ["--shards 2 --matmul own", "--shards 3 --matmul cublas"] {
            assert_matches_its_makers(name, &format!("{ON_GPUS} {flags}"));
        }
    }
}

/// A GPU rounds activations otherwise than the CPU, and these tokens are unlikely ones, whose errors are larger.
#[test]
fn narrower_formats_save_memory_and_change_the_output_little() {
    assert_narrower_formats_save_memory_and_change_little(&format!("{ON_GPUS} --shards 2"), 0.08);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_kind_of_layer_in_nvfp4_equals_its_twin_at_16_bits() {
    for (name, shards) in KINDS_OF_LAYER {
        assert_equals_its_twin(name, twins::in_nvfp4(name), &format!("{ON_GPUS} --shards {shards}"), 0.012);
    }
}
