//! Every back end against the reference CPU. The GPU is whichever driver `LD_LIBRARY_PATH` leads to:
//! the simulated one under `make test`, and the real one under `make test-gpu`.

use shardwright_kernels::check::{Heads, against_cpu};
use shardwright_kernels::cpu::Cpu;
use shardwright_kernels::cuda::{Cuda, SmallProducts, gpus};
use shardwright_kernels::{Combine, Device, Element, Error, MatMul, Op, Peers, Precision, Route, Routing, Sum, Tensor};
use shardwright_ops::{Bytes, Dtype, KvCacheDtype, ROUTING_LISTS, Region};

type Open = fn(Dtype, usize, Peers) -> Box<dyn Device>;

fn alone() -> Peers {
    Peers::group(1).remove(0)
}

fn cpu(dtype: Dtype, _head_dim: usize, peers: Peers) -> Box<dyn Device> {
    Box::new(Cpu::new(dtype, 3, peers).unwrap())
}

fn cuda(precision: impl Into<Precision>, head_dim: usize, peers: Peers) -> Cuda {
    Cuda::new(&gpus().expect("run this through `make test`")[0], precision, head_dim, peers).unwrap()
}

fn gpu(dtype: Dtype, head_dim: usize, peers: Peers) -> Box<dyn Device> {
    let mut cuda = cuda(dtype, head_dim, peers);
    cuda.choose_small_products(SmallProducts::Own);
    Box::new(cuda)
}

fn floats(offset: u64, rows: usize, columns: usize) -> Tensor {
    Tensor::new(Region { offset, bytes: 1 << 20 }, rows, columns, Element::F32).unwrap()
}

/// Head size 24 and groups of 17 take the plain attention kernel.
fn equals_the_reference(open: Open, groups: &[usize]) {
    let sizes = [(Dtype::Bf16, &[16, 24, 64, 96, 128, 256][..]), (Dtype::F16, &[2, 64, 128])];
    for (dtype, head_dim) in sizes.into_iter().flat_map(|(dtype, sizes)| sizes.iter().map(move |size| (dtype, *size))) {
        let mut device = open(dtype, head_dim, alone());
        for &group in groups {
            let heads = Heads { kv_heads: if group < 8 { 2 } else { 1 }, group, head_dim };
            let outcome = against_cpu(&mut *device, heads, (head_dim * 100 + group) as u64);
            outcome.unwrap_or_else(|error| panic!("{dtype:?}, {heads:?}: {error}"));
        }
    }
}

#[test]
fn the_vector_kernels_equal_the_reference_on_random_shapes() {
    equals_the_reference(cpu, &[1, 2, 3, 7, 16]);
}

#[test]
fn the_cuda_kernels_equal_the_reference_on_random_shapes() {
    equals_the_reference(gpu, &[1, 3, 16]);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_cuda_kernels_equal_the_reference_for_every_group() {
    equals_the_reference(gpu, &Vec::from_iter(1..=17));
}

fn quantized(dtype: Dtype) -> Precision {
    Precision { dtype, packed_weights: true, kv_cache: KvCacheDtype::Fp8 }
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

/// A group of 17 takes the plain attention kernel.
#[test]
fn the_quantised_cuda_kernels_equal_the_reference() {
    for (dtype, head_dim) in [(Dtype::Bf16, 64), (Dtype::F16, 32)] {
        let mut device = cuda(quantized(dtype), head_dim, alone());
        for (group, products) in [(4, SmallProducts::Own), (17, SmallProducts::Cublas)] {
            device.choose_small_products(products);
            let outcome = against_cpu(&mut device, Heads { kv_heads: 1, group, head_dim }, (head_dim + group) as u64);
            outcome.unwrap_or_else(|error| panic!("{dtype:?}, {products:?}: {error}"));
        }
    }
}

/// Here the ranks share one GPU, which NCCL does not allow.
#[test]
fn the_copy_collective_gives_every_rank_the_sum() {
    let sum_and_check = |device: &mut dyn Device, rank: usize, count: usize, room: usize| {
        let own: Vec<f32> = (0..count).map(|index| (index * (rank + 1)) as f32 + 0.5).collect();
        device.write(0, &Element::F32.encode(&own)).unwrap();
        let parts = device.all_reduce(floats(0, 1, count), Region { offset: 8192, bytes: 4 * room as u64 }).unwrap();
        let parts = device.read_floats(parts).unwrap();
        assert!(
            (0..count).all(|index| parts.iter().skip(index).step_by(count).sum::<f32>() == (index * 6) as f32 + 1.5)
        );
    };
    for open in [cpu as Open, gpu] {
        std::thread::scope(|scope| {
            for (rank, peers) in Peers::group(3).into_iter().enumerate() {
                scope.spawn(move || {
                    let mut device = open(Dtype::Bf16, 16, peers);
                    device.allocate(Bytes::mib(1)).unwrap();
                    // With room for every rank's values there is one round, and otherwise two.
                    for (count, room) in [(1, 4), (2, 5), (1000, 1003), (7, 21), (1000, 3000), (7, 10)] {
                        sum_and_check(&mut *device, rank, count, room);
                    }
                });
            }
        });
    }
}

#[test]
fn uploads_that_outrun_the_pinned_buffers_arrive_whole() {
    let mut device = gpu(Dtype::Bf16, 16, alone());
    let mut random = fastrand::Rng::with_seed(1);
    let mut data = vec![0; 40 << 20];
    random.fill(&mut data);
    device.allocate(Bytes(data.len() as u64)).unwrap();
    for (index, chunk) in data.chunks(3_000_001).enumerate() {
        device.write(index as u64 * 3_000_001, chunk).unwrap();
    }
    let mut back = vec![0; data.len()];
    device.read(0, &mut back).unwrap();
    assert!(back == data);
}

#[test]
fn a_graph_runs_only_when_replayed_and_sees_new_inputs() {
    let mut cuda = cuda(Dtype::Bf16, 16, alone());
    cuda.allocate(Bytes(4096)).unwrap();
    let (parts, output) = (floats(0, 2, 1), floats(256, 1, 1));
    cuda.write(0, &Element::F32.encode(&[1.0, 2.0])).unwrap();
    cuda.capture(4, |device| device.run(Op::Sum(Sum { parts, output }))).unwrap();
    let sum = |cuda: &mut Cuda| (cuda as &mut dyn Device).read_floats(output).unwrap()[0];
    assert_eq!((sum(&mut cuda), cuda.captured_at_least(3), cuda.captured_at_least(5)), (0.0, Some(4), None));
    cuda.write(0, &Element::F32.encode(&[3.0, 4.0])).unwrap();
    cuda.replay(4).unwrap();
    assert_eq!(sum(&mut cuda), 7.0);

    cuda.allocate(Bytes(4096)).unwrap();
    assert!(cuda.replay(4).is_err());
}

#[test]
fn a_rank_does_not_wait_for_a_peer_that_has_stopped() {
    let mut device = cpu(Dtype::Bf16, 16, Peers::group(2).remove(0));
    device.allocate(Bytes::mib(1)).unwrap();
    let outcome = device.all_reduce(floats(0, 1, 8), Region { offset: 256, bytes: 256 });
    assert!(matches!(outcome, Err(Error::PeerStopped)));
}

#[test]
fn a_malformed_op_is_refused_before_it_runs() {
    for open in [cpu as Open, gpu] {
        let mut device = open(Dtype::Bf16, 16, alone());
        device.allocate(Bytes(4096)).unwrap();
        let malformed = [
            Op::Sum(Sum { parts: floats(0, 2, 8), output: floats(32, 1, 8) }),
            Op::Sum(Sum { parts: floats(0, 2, 8), output: floats(4080, 1, 8) }),
            Op::Sum(Sum { parts: floats(0, 2, 8), output: floats(256, 1, 9) }),
            Op::MatMul(MatMul::new(floats(0, 2, 8), floats(256, 4, 8), floats(512, 2, 4))),
        ];
        for op in malformed {
            assert!(matches!(device.run(op), Err(Error::InvalidOp(_))), "{op:?}");
        }
        assert!(device.write(4090, &[0; 8]).is_err());
    }
}

/// The sizes are beyond those of the warmup's cases, and the first token's scores are NaN.
#[test]
fn routing_holds_for_many_experts_and_many_tokens_and_keeps_a_nan_to_its_token() {
    for (tokens, experts, chosen) in [(3, 1024, 256), (2100, 8, 2)] {
        let [expected, got] = [cpu as Open, gpu].map(|open| {
            let mut device = open(Dtype::Bf16, 16, alone());
            device.allocate(Bytes::mib(5)).unwrap();
            let (choices, mut random) = (tokens * chosen, fastrand::Rng::with_seed(1));
            let (scores, rows, output) =
                (floats(0, tokens, experts), floats(1 << 20, choices, 1), floats(2 << 20, tokens, 1));
            let lists =
                Tensor::new(Region { offset: 3 << 20, bytes: 1 << 20 }, ROUTING_LISTS as usize, choices, Element::U32);
            let routing = Routing { experts, shares: floats(4 << 20, tokens, chosen), lists: lists.unwrap() };
            for tensor in [scores, rows] {
                let values: Vec<f32> = (0..tensor.count()).map(|_| random.f32()).collect();
                device.write(tensor.offset, &Element::F32.encode(&values)).unwrap();
            }
            device.write(scores.offset, &Element::F32.encode(&vec![f32::NAN; experts])).unwrap();
            device.run(Op::Route(Route { scores, renormalises: true, routing })).unwrap();
            device.run(Op::Combine(Combine { rows, routing, output })).unwrap();
            device.read_floats(output).unwrap()
        });
        assert!(expected[0].is_nan() && got[0].is_nan());
        assert!(got.iter().zip(&expected).skip(1).all(|(got, expected)| (got - expected).abs() < 1e-5));
    }
}
