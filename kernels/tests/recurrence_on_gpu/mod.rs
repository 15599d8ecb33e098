//! The CUDA kernels of recurrent layers, against the reference CPU and against their definitions.

use shardwright_kernels::Recurrence::{GatedDeltaNet, Mamba2};
use shardwright_kernels::check::against_cpu;
use shardwright_kernels::cuda::{Cuda, gpus};
use shardwright_kernels::{Error, Mixers, RecurrentHeads, single_rank};
use shardwright_ops::Dtype;

use crate::recurrence::{Inputs, MIXED_STEPS, Step, conv_error, heads, norm_error, scan_error};

/// The chunked scan rounds the operands of several products in a row to bf16, which keeps 8 bits.
const CHUNKED: f64 = 1.2e-2;
/// With nearly equal keys, each update undoes the one before, and their rounding errors add up over a chunk.
const CHUNKED_WITH_EQUAL_KEYS: f64 = 4e-2;

fn mixers(heads: RecurrentHeads) -> Mixers {
    Mixers { recurrent: Some(heads), ..Mixers::from(16) }
}

fn cuda(dtype: Dtype, heads: RecurrentHeads) -> Cuda {
    Cuda::new(&gpus().expect("run this through `make test`")[0], dtype, mixers(heads), single_rank()).unwrap()
}

fn assert_follows_the_definitions(dtype: Dtype, heads: RecurrentHeads) {
    let mut cuda = cuda(dtype, heads);
    let (conv, norm) = (conv_error(&mut cuda, heads, MIXED_STEPS, 0), norm_error(&mut cuda, heads, 5));
    assert!(conv < 1e-5 && norm < 4e-3, "{heads:?}: {conv}, {norm}");
    // f16 keeps three more bits.
    let finer = if dtype == Dtype::F16 && heads.recurrence == GatedDeltaNet { 8.0 } else { 1.0 };
    for inputs in [Inputs::Plain, Inputs::StrongDecays, Inputs::NearlyEqualKeys, Inputs::Large] {
        let error = scan_error(&mut cuda, heads, MIXED_STEPS, inputs, 0);
        let bound = if inputs == Inputs::NearlyEqualKeys { CHUNKED_WITH_EQUAL_KEYS } else { CHUNKED };
        assert!(error < bound / finer, "{dtype:?}, {heads:?}, {inputs:?}: {error}");
    }
    against_cpu(&mut cuda, mixers(heads), 1).unwrap_or_else(|error| panic!("{dtype:?}, {heads:?}: {error}"));
}

#[test]
fn gated_delta_net_follows_its_definition() {
    assert_follows_the_definitions(Dtype::Bf16, heads(GatedDeltaNet, 2, 3, [128, 128]));
}

#[test]
fn mamba_2_follows_its_definition_in_an_f16_model() {
    assert_follows_the_definitions(Dtype::F16, heads(Mamba2, 2, 5, [128, 64]));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn recurrent_layers_of_other_sizes_follow_their_definitions() {
    for (dtype, recurrence, dims, conv_width) in [
        (Dtype::F16, GatedDeltaNet, [16, 16], 2),
        (Dtype::F16, GatedDeltaNet, [256, 256], 3),
        (Dtype::Bf16, GatedDeltaNet, [48, 96], 4),
        (Dtype::Bf16, Mamba2, [256, 80], 2),
        (Dtype::Bf16, Mamba2, [16, 32], 3),
    ] {
        assert_follows_the_definitions(dtype, RecurrentHeads { conv_width, ..heads(recurrence, 2, 2, dims) });
    }
}

/// Those of Qwen3.5-27B and Nemotron 3 Nano. With so many heads, decoding takes wider blocks.
#[test]
#[ignore = "slow: `make test-full` runs it"]
fn recurrent_layers_of_published_sizes_follow_their_definitions() {
    let steps: &[Step] = &[&[(0, 0..512)], &[(0, 512..513)], &[(1, 0..1), (0, 513..514), (2, 0..1), (3, 0..1)]];
    for heads in [heads(GatedDeltaNet, 16, 3, [128, 128]), heads(Mamba2, 8, 8, [128, 64])] {
        let mut cuda = cuda(Dtype::Bf16, heads);
        let (conv, norm) = (conv_error(&mut cuda, heads, steps, 0), norm_error(&mut cuda, heads, 2));
        let scan = scan_error(&mut cuda, heads, steps, Inputs::Plain, 0);
        assert!(conv < 1e-5 && norm < 4e-3 && scan < CHUNKED, "{heads:?}: {conv}, {norm}, {scan}");
    }
}

/// A warmup that failed by chance would keep a sound GPU from serving.
#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_recurrent_cases_of_the_warmup_pass_with_many_seeds() {
    for heads in
        [heads(GatedDeltaNet, 2, 2, [16, 16]), heads(GatedDeltaNet, 2, 2, [128, 128]), heads(Mamba2, 2, 2, [256, 80])]
    {
        let mut cuda = cuda(Dtype::Bf16, heads);
        for seed in 2..10 {
            against_cpu(&mut cuda, mixers(heads), seed).unwrap_or_else(|error| panic!("{heads:?}: {error}"));
        }
    }
}

/// Slot 0 starts before element 2³² of the states, and the others after it.
#[test]
fn recurrent_states_hold_past_32_bit_offsets() {
    let (heads, steps): (_, &[Step]) =
        (heads(GatedDeltaNet, 2, 3, [128, 128]), &[&[(1, 0..1), (2, 0..3)], &[(2, 3..4), (1, 1..3)]]);
    let mut cuda = cuda(Dtype::Bf16, heads);
    assert!(conv_error(&mut cuda, heads, steps, (1 << 32) / heads.conv_state()) < 1e-5);
    assert!(scan_error(&mut cuda, heads, steps, Inputs::Plain, (1 << 32) / heads.scan_state()) < CHUNKED);
}

#[test]
fn a_scan_of_other_sizes_than_were_compiled_is_refused() {
    let mut cuda = cuda(Dtype::Bf16, heads(GatedDeltaNet, 2, 3, [128, 128]));
    let outcome = against_cpu(&mut cuda, mixers(heads(GatedDeltaNet, 1, 1, [128, 64])), 1);
    assert!(matches!(outcome, Err(Error::InvalidOp(cause)) if cause.contains("compiled for")));
}
