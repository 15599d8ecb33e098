//! The CUDA back end against the reference CPU. The GPU is whichever driver `LD_LIBRARY_PATH` leads to:
//! the simulated one under `make test`, and the real one under `make test-gpu`.

mod common;
mod pipeline;
mod recurrence;
mod recurrence_on_gpu;

use common::large_offsets::far_blocks_keep_their_own_values;
use common::sliding_window::assert_freed_blocks_are_not_read;
use common::{
    Open, assert_every_rank_gets_the_sum, assert_malformed_ops_are_refused, cpu, equals_the_reference, floats, latent,
    quantized,
};
use shardwright_kernels::check::{Heads, against_cpu};
use shardwright_kernels::cuda::{Cuda, SmallProducts, gpus};
use shardwright_kernels::{
    AttentionMask, Communicator, Device, Element, Mixers, MoeSum, Op, Precision, Queries, Routing, SelectExperts, Sum,
    Tensor, single_rank,
};
use shardwright_ops::{Bytes, Dtype, KvCacheDtype, ROUTING_LISTS, Region};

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

fn assert_attention_equals_the_reference(dtype: Dtype, kv_cache: KvCacheDtype, shapes: &[&[Heads]]) {
    for (seed, shapes) in (0..).zip(shapes) {
        let mixers = Mixers { attention: [0, 1].map(|index| shapes.get(index).copied()), recurrent: None };
        let precision = Precision { kv_cache, ..dtype.into() };
        let mut device = Cuda::new(&gpus().unwrap()[0], precision, mixers, single_rank()).unwrap();
        for heads in mixers.attention().filter(|heads| heads.head_dim % 16 == 0) {
            assert!(device.attention_tile(heads).is_some(), "{heads:?} would take the plain kernel");
        }
        against_cpu(&mut device, mixers, seed).unwrap_or_else(|error| panic!("{precision:?}, {shapes:?}: {error}"));
    }
}

/// The shapes of Gemma 4 and of DeepSeek on eight GPUs.
#[test]
fn large_heads_and_latent_attention_equal_the_reference() {
    let gemma = [Heads::new(2, 2, 256), Heads::new(2, 8, 512)];
    assert_attention_equals_the_reference(Dtype::Bf16, KvCacheDtype::Auto, &[&gemma, &[latent(16, 512, 64)]]);
}

#[test]
fn each_kind_of_attention_gets_work_lists_of_its_own() {
    let shapes = [Heads::new(2, 2, 256), Heads::new(2, 8, 512)];
    let mixers = Mixers { attention: shapes.map(Some), recurrent: None };
    let mut device = Cuda::new(&gpus().unwrap()[0], Dtype::Bf16, mixers, single_rank()).unwrap();
    device.allocate(Bytes::mib(1)).unwrap();
    let (positions, room) = (Vec::from_iter(0..40), Region { offset: 0, bytes: 1 << 20 });
    let queries = Queries { positions: &positions, table_starts: &[0; 40], key_counts: &[], decoding: 0 };
    let mut split = |shapes: &[Heads]| {
        let kinds = Vec::from_iter(shapes.iter().map(|heads| (*heads, AttentionMask::causal(None))));
        queries.split(&mut device, &kinds, room, Region::default()).unwrap()
    };
    let [small, large] = split(&shapes).try_into().unwrap();
    assert_eq!([small, large].map(|each| (each.prefill.items.rows, each.partials.columns)), [(2, 1056), (5, 8320)]);
    assert!(small.prefill.items.span().end <= large.prefill.items.span().start);
    assert!(split(&[]).is_empty() && split(&[shapes[0], Heads::new(1, 1, 24)]).is_empty());
}

/// Among them are groups that take several blocks, slices that are uneven, and latents that take the plain kernel.
#[test]
#[ignore = "slow: `make test-full` runs it"]
fn attention_of_unusual_shapes_equals_the_reference_in_every_format() {
    let shapes: [&[Heads]; 3] = [
        &[latent(128, 512, 64), Heads::new(1, 8, 512)],
        &[latent(3, 32, 16), Heads::new(2, 20, 336)],
        &[latent(5, 272, 32), Heads::new(2, 130, 16)],
    ];
    assert_attention_equals_the_reference(Dtype::F16, KvCacheDtype::Auto, &shapes);
    assert_attention_equals_the_reference(Dtype::Bf16, KvCacheDtype::Fp8, &shapes);
    assert_attention_equals_the_reference(
        Dtype::Bf16,
        KvCacheDtype::Auto,
        &[&[latent(2, 22, 4), Heads::new(1, 2, 300)]],
    );
}

/// A group of 17 decodes with the prefill kernel.
#[test]
fn the_quantised_cuda_kernels_equal_the_reference() {
    for (dtype, head_dim) in [(Dtype::Bf16, 64), (Dtype::F16, 32)] {
        let mut device = cuda(quantized(dtype), head_dim, single_rank());
        for (group, products) in [(4, SmallProducts::Own), (17, SmallProducts::Cublas)] {
            device.choose_small_products(products);
            let outcome = against_cpu(&mut device, Heads::new(1, group, head_dim), (head_dim + group) as u64);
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
            let routing = Routing {
                experts,
                first_local: 0,
                local_experts: experts,
                topk_weights: floats(4 << 20, tokens, chosen),
                lists: lists.unwrap(),
            };
            for tensor in [scores, rows] {
                let values: Vec<f32> = (0..tensor.count()).map(|_| random.f32()).collect();
                device.write(tensor.offset, &Element::F32.encode(&values)).unwrap();
            }
            device.write(scores.offset, &Element::F32.encode(&vec![f32::NAN; experts])).unwrap();
            device.run(Op::SelectExperts(SelectExperts::softmax(scores, true, routing))).unwrap();
            device.run(Op::MoeSum(MoeSum { rows, routing, shared: None, shared_gate: None, output })).unwrap();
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
