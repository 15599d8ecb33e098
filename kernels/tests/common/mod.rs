//! Checks that every back end must pass.

pub mod large_offsets;
pub mod sliding_window;

use shardwright_kernels::check::{Heads, against_cpu};
use shardwright_kernels::cpu::Cpu;
use shardwright_kernels::{
    Communicator, Device, Element, Error, MatMul, Op, Precision, SharedMemoryCommunicator, Sum, Tensor, single_rank,
};
use shardwright_ops::{Bytes, Dtype, Encodings, KvCacheDtype, Region};

pub type Open = fn(Dtype, usize, Box<dyn Communicator>) -> Box<dyn Device>;

pub fn cpu(dtype: Dtype, _head_dim: usize, communicator: Box<dyn Communicator>) -> Box<dyn Device> {
    Box::new(Cpu::new(dtype, 3, communicator).unwrap())
}

pub fn floats(offset: u64, rows: usize, columns: usize) -> Tensor {
    Tensor::new(Region { offset, bytes: 1 << 20 }, rows, columns, Element::F32).unwrap()
}

/// Head sizes 2 and 24 take the plain attention kernel.
pub fn equals_the_reference(open: Open, groups: &[usize]) {
    let sizes = [(Dtype::Bf16, &[16, 24, 64, 96, 128, 256][..]), (Dtype::F16, &[2, 64, 128])];
    for (dtype, head_dim) in sizes.into_iter().flat_map(|(dtype, sizes)| sizes.iter().map(move |size| (dtype, *size))) {
        let mut device = open(dtype, head_dim, single_rank());
        for &group in groups {
            let heads = Heads::new(if group < 8 { 2 } else { 1 }, group, head_dim);
            let outcome = against_cpu(&mut *device, heads, (head_dim * 100 + group) as u64);
            outcome.unwrap_or_else(|error| panic!("{dtype:?}, {heads:?}: {error}"));
        }
    }
}

pub fn latent(heads: usize, latent_dim: usize, rope_dim: usize) -> Heads {
    Heads { latent_dim: Some(latent_dim), ..Heads::new(1, heads, latent_dim + rope_dim) }
}

pub fn quantized(dtype: Dtype) -> Precision {
    Precision { dtype, packed_weights: Encodings::ALL, kv_cache: KvCacheDtype::Fp8 }
}

pub fn assert_every_rank_gets_the_sum(open: Open) {
    let sum_and_check = |device: &mut dyn Device, rank: usize, count: usize, room: usize| {
        let own: Vec<f32> = (0..count).map(|index| (index * (rank + 1)) as f32 + 0.5).collect();
        device.write(0, &Element::F32.encode(&own)).unwrap();
        let (values, exchange) = (floats(0, 1, count), Region { offset: 8192, bytes: 4 * room as u64 });
        let parts = device.all_reduce(values, exchange).unwrap();
        assert_eq!(parts, device.all_reduce_output(values, exchange));
        let parts = device.read_floats(parts).unwrap();
        assert!(
            (0..count).all(|index| parts.iter().skip(index).step_by(count).sum::<f32>() == (index * 6) as f32 + 1.5)
        );
    };
    std::thread::scope(|scope| {
        for (rank, communicator) in SharedMemoryCommunicator::group(3).into_iter().enumerate() {
            scope.spawn(move || {
                let mut device = open(Dtype::Bf16, 16, Box::new(communicator));
                device.allocate(Bytes::mib(1)).unwrap();
                // With room for every rank's values there is one round, and otherwise two.
                for (count, room) in [(1, 4), (2, 5), (1000, 1003), (7, 21), (1000, 3000), (7, 10)] {
                    sum_and_check(&mut *device, rank, count, room);
                }
            });
        }
    });
}

pub fn assert_malformed_ops_are_refused(open: Open) {
    let mut device = open(Dtype::Bf16, 16, single_rank());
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
