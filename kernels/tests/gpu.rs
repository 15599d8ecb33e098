//! The CUDA back end against the reference CPU. The GPU is whichever driver `LD_LIBRARY_PATH` leads to:
//! the simulated one under `make test`, and the real one under `make test-gpu`.

mod common;

use common::large_offsets::far_blocks_keep_their_own_values;
use common::sliding_window::assert_freed_blocks_are_not_read;
use common::{
    Open, assert_every_rank_gets_the_sum, assert_malformed_ops_are_refused, cpu, equals_the_reference, floats,
    quantized,
};
use shardwright_kernels::check::{Heads, against_cpu};
use shardwright_kernels::cuda::{Cuda, SmallProducts, gpus};
use shardwright_kernels::{
    Communicator, Device, Element, MoeSum, Op, Precision, Routing, Sum, Tensor, TopkSoftmax, single_rank,
};
use shardwright_ops::{Bytes, Dtype, ROUTING_LISTS, Region};

fn cuda(precision: impl Into<Precision>, head_dim: usize, communicator: Box<dyn Communicator>) -> Cuda {
    Cuda::new(&gpus().expect("run this through `make test`")[0], precision, head_dim, communicator).unwrap()
}

fn gpu(dtype: Dtype, head_dim: usize, communicator: Box<dyn Communicator>) -> Box<dyn Device> {
    let mut cuda = cuda(dtype, head_dim, communicator);
    cuda.choose_small_products(SmallProducts::Own);
    Box::new(cuda)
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

/// A group of 17 takes the plain attention kernel.
#[test]
fn the_quantised_cuda_kernels_equal_the_reference() {
    for (dtype, head_dim) in [(Dtype::Bf16, 64), (Dtype::F16, 32)] {
        let mut device = cuda(quantized(dtype), head_dim, single_rank());
        for (group, products) in [(4, SmallProducts::Own), (17, SmallProducts::Cublas)] {
            device.choose_small_products(products);
            let outcome = against_cpu(&mut device, Heads { kv_heads: 1, group, head_dim }, (head_dim + group) as u64);
            outcome.unwrap_or_else(|error| panic!("{dtype:?}, {products:?}: {error}"));
        }
    }
}

#[test]
fn uploads_that_outrun_the_pinned_buffers_arrive_whole() {
    let mut device = gpu(Dtype::Bf16, 16, single_rank());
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
    let mut cuda = cuda(Dtype::Bf16, 16, single_rank());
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

/// The sizes are beyond those of the warmup's cases, and the first token's scores are NaN.
#[test]
fn routing_holds_for_many_experts_and_many_tokens_and_keeps_a_nan_to_its_token() {
    for (tokens, experts, chosen) in [(3, 1024, 256), (2100, 8, 2)] {
        let [expected, got] = [cpu as Open, gpu].map(|open| {
            let mut device = open(Dtype::Bf16, 16, single_rank());
            device.allocate(Bytes::mib(5)).unwrap();
            let (choices, mut random) = (tokens * chosen, fastrand::Rng::with_seed(1));
            let (scores, rows, output) =
                (floats(0, tokens, experts), floats(1 << 20, choices, 1), floats(2 << 20, tokens, 1));
            let lists =
                Tensor::new(Region { offset: 3 << 20, bytes: 1 << 20 }, ROUTING_LISTS as usize, choices, Element::U32);
            let routing = Routing { experts, topk_weights: floats(4 << 20, tokens, chosen), lists: lists.unwrap() };
            for tensor in [scores, rows] {
                let values: Vec<f32> = (0..tensor.count()).map(|_| random.f32()).collect();
                device.write(tensor.offset, &Element::F32.encode(&values)).unwrap();
            }
            device.write(scores.offset, &Element::F32.encode(&vec![f32::NAN; experts])).unwrap();
            device.run(Op::TopkSoftmax(TopkSoftmax { scores, renormalises: true, routing })).unwrap();
            device.run(Op::MoeSum(MoeSum { rows, routing, output })).unwrap();
            device.read_floats(output).unwrap()
        });
        assert!(expected[0].is_nan() && got[0].is_nan());
        assert!(got.iter().zip(&expected).skip(1).all(|(got, expected)| (got - expected).abs() < 1e-5));
    }
}

/// Here the ranks share one GPU, which NCCL does not allow.
#[test]
fn the_copy_collective_gives_every_rank_the_sum() {
    assert_every_rank_gets_the_sum(gpu);
}

#[test]
fn a_malformed_op_is_refused_before_it_runs() {
    assert_malformed_ops_are_refused(gpu);
}

#[test]
fn the_kv_cache_holds_past_32_bit_offsets_by_the_flash_kernels_and_by_the_plain_one() {
    let mut cuda = Cuda::new(&gpus().unwrap()[0], Dtype::Bf16, 128, single_rank()).unwrap();
    for head_dim in [128, 24] {
        far_blocks_keep_their_own_values(&mut cuda, head_dim);
    }
}

/// Head size 32 takes the flash kernels, and 24 the plain one.
#[test]
fn attention_reads_no_block_before_the_sliding_window() {
    for head_dim in [32, 24] {
        assert_freed_blocks_are_not_read(&mut *gpu(Dtype::Bf16, head_dim, single_rank()), head_dim);
    }
}
