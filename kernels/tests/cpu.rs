//! The CPU's vector kernels against the plain reference.

mod common;

use common::large_offsets::far_blocks_keep_their_own_values;
use common::sliding_window::assert_freed_blocks_are_not_read;
use common::{
    assert_every_rank_gets_the_sum, assert_malformed_ops_are_refused, cpu, equals_the_reference, floats, quantized,
};
use shardwright_kernels::check::{Heads, against_cpu};
use shardwright_kernels::cpu::Cpu;
use shardwright_kernels::{Error, SharedMemoryCommunicator, single_rank};
use shardwright_ops::{Bytes, Dtype, Region};

#[test]
fn the_vector_kernels_equal_the_reference_on_random_shapes() {
    equals_the_reference(cpu, &[1, 2, 3, 7, 16]);
}

#[test]
fn every_instruction_set_equals_the_reference_in_every_format() {
    for precision in [Dtype::Bf16.into(), Dtype::F16.into(), quantized(Dtype::Bf16)] {
        for mut cpu in Cpu::of_each_kind(precision, 3).unwrap() {
            for seed in 0..8 {
                let outcome = against_cpu(&mut cpu, Heads { kv_heads: 2, group: 3, head_dim: 48 }, seed);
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
