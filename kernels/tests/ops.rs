//! Every back end against the reference CPU. The GPU is whichever driver `LD_LIBRARY_PATH` leads to:
//! the simulated one under `make test`, and the real one under `make test-gpu`.

use shardwright_kernels::check::{Heads, against_cpu};
use shardwright_kernels::cpu::Cpu;
use shardwright_kernels::cuda::{Cuda, gpus};
use shardwright_kernels::{Device, Element, Error, MatMul, Op, Peers, Sum, Tensor};
use shardwright_planner::{Bytes, Dtype, Region};

const DTYPES: [Dtype; 2] = [Dtype::Bf16, Dtype::F16];

fn alone() -> Peers {
    Peers::group(1).remove(0)
}

fn cpu(dtype: Dtype, peers: Peers) -> Box<dyn Device> {
    Box::new(Cpu::new(dtype, 3, peers).unwrap())
}

fn gpu(dtype: Dtype, peers: Peers) -> Box<dyn Device> {
    Box::new(Cuda::new(&gpus().expect("run this through `make test`")[0], dtype, peers).unwrap())
}

fn floats(offset: u64, rows: usize, columns: usize) -> Tensor {
    Tensor::new(Region { offset, bytes: 1 << 20 }, rows, columns, Element::F32).unwrap()
}

fn equals_the_reference(open: fn(Dtype, Peers) -> Box<dyn Device>) {
    for dtype in DTYPES {
        let mut device = open(dtype, alone());
        for (seed, head_dim) in (0..40).zip([2, 16, 24, 64, 80, 96, 128, 256].into_iter().cycle()) {
            let heads = Heads { kv_heads: 1 + seed % 3, group: 1 + seed % 7, head_dim };
            against_cpu(&mut *device, heads, seed as u64)
                .unwrap_or_else(|error| panic!("{dtype:?}, {heads:?}: {error}"));
        }
    }
}

#[test]
fn the_vector_kernels_equal_the_reference_on_random_shapes() {
    equals_the_reference(cpu);
}

#[test]
fn the_cuda_kernels_equal_the_reference_on_random_shapes() {
    equals_the_reference(gpu);
}

/// Here the ranks share one GPU, which NCCL does not allow.
#[test]
fn the_copy_collective_gives_every_rank_the_sum() {
    for open in [cpu, gpu] {
        std::thread::scope(|scope| {
            for (rank, peers) in Peers::group(3).into_iter().enumerate() {
                scope.spawn(move || {
                    let mut device = open(Dtype::Bf16, peers);
                    device.allocate(Bytes::mib(1)).unwrap();
                    for count in [1, 2, 1000, 7] {
                        let own: Vec<f32> = (0..count).map(|index| (index * (rank + 1)) as f32 + 0.5).collect();
                        device.write(0, &Element::F32.encode(&own)).unwrap();
                        device
                            .all_reduce(floats(0, 1, count), Region { offset: 8192, bytes: 4 * (count as u64 + 3) })
                            .unwrap();
                        let sums: Vec<f32> = (0..count).map(|index| (index * 6) as f32 + 1.5).collect();
                        assert_eq!(device.read_floats(floats(0, 1, count)).unwrap(), sums);
                    }
                });
            }
        });
    }
}

#[test]
fn a_rank_does_not_wait_for_a_peer_that_has_stopped() {
    let mut device = cpu(Dtype::Bf16, Peers::group(2).remove(0));
    device.allocate(Bytes::mib(1)).unwrap();
    let outcome = device.all_reduce(floats(0, 1, 8), Region { offset: 256, bytes: 256 });
    assert!(matches!(outcome, Err(Error::PeerStopped)));
}

#[test]
fn a_malformed_op_is_refused_before_it_runs() {
    for open in [cpu, gpu] {
        let mut device = open(Dtype::Bf16, alone());
        device.allocate(Bytes(4096)).unwrap();
        let malformed = [
            Op::Sum(Sum { parts: floats(0, 2, 8), output: floats(32, 1, 8) }),
            Op::Sum(Sum { parts: floats(0, 2, 8), output: floats(4080, 1, 8) }),
            Op::Sum(Sum { parts: floats(0, 2, 8), output: floats(256, 1, 9) }),
            Op::MatMul(MatMul { input: floats(0, 2, 8), weights: floats(256, 4, 8), output: floats(512, 2, 4) }),
        ];
        for op in malformed {
            assert!(matches!(device.run(op), Err(Error::InvalidOp(_))), "{op:?}");
        }
        assert!(device.write(4090, &[0; 8]).is_err());
    }
}
