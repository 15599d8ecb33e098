//! The CPU's vector kernels against the plain reference.

mod common;
mod recurrence;

use common::large_offsets::far_blocks_keep_their_own_values;
use common::sliding_window::assert_freed_blocks_are_not_read;
use common::{
    assert_every_rank_gets_the_sum, assert_malformed_ops_are_refused, cpu, equals_the_reference, floats, latent,
    quantized,
};
use recurrence::{Inputs, MIXED_STEPS, conv_error, norm_error, scan_error};
use shardwright_kernels::Recurrence::{GatedDeltaNet, Mamba2};
use shardwright_kernels::check::{Heads, against_cpu};
use shardwright_kernels::cpu::Cpu;
use shardwright_kernels::{Error, Mixers, RecurrentHeads, SharedMemoryCommunicator, single_rank};
use shardwright_ops::{Bytes, Dtype, Region};

#[test]
fn the_vector_kernels_equal_the_reference_on_random_shapes() {
    equals_the_reference(cpu, &[1, 2, 3, 7, 16]);
}

#[test]
fn every_instruction_set_equals_the_reference_in_every_format() {
    for precision in [Dtype::Bf16.into(), Dtype::F16.into(), quantized(Dtype::Bf16)] {
        for mut cpu in Cpu::of_each_kind(precision, 3).unwrap() {
            for seed in 0..12 {
                let outcome = against_cpu(&mut cpu, [Heads::new(2, 3, 48), latent(7, 80, 16)][seed as usize % 2], seed);
                outcome.unwrap_or_else(|error| panic!("{}, {precision:?}: {error}", cpu.instructions()));
            }
        }
    }
}

#[test]
fn a_rank_does_not_wait_for_a_peer_that_has_stopped() {
    let mut device = cpu(Dtype::Bf16, 16, Box::new(SharedMemoryCommunicator::group(2).remove(0)));
    device.allocate(Bytes::mib(1)).unwrap();
    let outcome = device.all_reduce(floats(0, 1, 8), Region { offset: 256, bytes: 256 });
    assert!(matches!(outcome, Err(Error::PeerStopped)));
}

#[test]
fn the_copy_collective_gives_every_rank_the_sum() {
    assert_every_rank_gets_the_sum(cpu);
}

#[test]
fn a_malformed_op_is_refused_before_it_runs() {
    assert_malformed_ops_are_refused(cpu);
}

#[test]
fn the_kv_cache_holds_past_32_bit_offsets() {
    far_blocks_keep_their_own_values(&mut Cpu::new(Dtype::Bf16, 1, single_rank()).unwrap(), 128);
}

#[test]
fn attention_reads_no_block_before_the_sliding_window() {
    for head_dim in [32, 24] {
        assert_freed_blocks_are_not_read(&mut *cpu(Dtype::Bf16, head_dim, single_rank()), head_dim);
    }
}

#[test]
fn the_recurrent_ops_follow_their_definitions_with_every_instruction_set() {
    for mut cpu in Cpu::of_each_kind(Dtype::Bf16.into(), 3).unwrap() {
        for (recurrence, dims, conv_width) in [
            (GatedDeltaNet, [128, 128], 4),
            (GatedDeltaNet, [16, 48], 2),
            (Mamba2, [128, 64], 4),
            (Mamba2, [48, 16], 3),
        ] {
            let heads = RecurrentHeads { conv_width, ..recurrence::heads(recurrence, 2, 2, dims) };
            let errors = [conv_error(&mut cpu, heads, MIXED_STEPS, 0), norm_error(&mut cpu, heads, 5)];
            assert!(errors.iter().all(|error| *error < 1e-5), "{heads:?}: {errors:?}");
            for inputs in [Inputs::Plain, Inputs::StrongDecays, Inputs::NearlyEqualKeys, Inputs::Large] {
                let error = scan_error(&mut cpu, heads, MIXED_STEPS, inputs, 0);
                assert!(error < 1e-4, "{}, {heads:?}, {inputs:?}: {error}", cpu.instructions());
            }
            against_cpu(&mut cpu, Mixers { recurrent: Some(heads), ..Mixers::default() }, 1).unwrap();
        }
    }
}
