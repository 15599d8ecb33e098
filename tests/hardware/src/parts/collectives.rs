//! The two all-reduces, as far as one GPU can try them.

use anyhow::{Context, Result, anyhow, ensure};
use shardwright_kernels::cuda::{Cuda, GpuInfo, NcclId};
use shardwright_kernels::{Device, Element, Op, Peers, Sum, Tensor};
use shardwright_planner::{Bytes, Dtype, Region};

use super::alone;
use crate::Size;

/// Room for the largest sum, and for the spare elements of its exchange.
const SLOT: Bytes = Bytes::mib(40);
const HEAD_SIZE: usize = 128;
const REPLAYS: usize = 3;

/// Few values are exchanged whole, and many in segments; an odd count makes those unequal.
fn counts(size: Size) -> &'static [usize] {
    if size == Size::Full { &[1, 4096, 300_001, 2048 * 4096] } else { &[1, 70_001] }
}

/// By the copy collective, since NCCL does not let ranks share a GPU.
pub fn ranks_on_one_gpu(gpu: &GpuInfo, size: Size) -> Result<()> {
    let group_sizes: &[usize] = if size == Size::Full { &[2, 3, 8] } else { &[3] };
    for &ranks in group_sizes {
        let failures: Vec<String> = std::thread::scope(|scope| {
            let start = |(rank, peers)| scope.spawn(move || sum_as_rank(gpu, size, rank, ranks, peers));
            let threads: Vec<_> = Peers::group(ranks).into_iter().enumerate().map(start).collect();
            let outcomes = threads.into_iter().map(|thread| thread.join().unwrap_or(Err(anyhow!("it panicked"))));
            outcomes.zip(0..).filter_map(|(outcome, rank)| Some(format!("rank {rank}: {:#}", outcome.err()?))).collect()
        });
        ensure!(failures.is_empty(), "with {ranks} ranks, {}", failures.join("; "));
        println!("{ranks} ranks: each has the right sums of {:?} elements", counts(size));
    }
    Ok(())
}

fn sum_as_rank(gpu: &GpuInfo, size: Size, rank: usize, ranks: usize, peers: Peers) -> Result<()> {
    let mut device = open(gpu, peers)?;
    for &count in counts(size) {
        let (values, output) = (floats(0, count)?, floats(2, count)?);
        device.write(values.offset, &Element::F32.encode(&known(count, rank + 1)))?;
        let parts = device.all_reduce(values, slot(1))?;
        device.run(Op::Sum(Sum { parts, output }))?;
        expect(&mut device, output, &known(count, ranks * (ranks + 1) / 2))?;
    }
    Ok(())
}

/// One rank's sum changes nothing. So the graph has a kernel on either side of it, and each replay gets new input.
pub fn nccl_in_a_graph(gpu: &GpuInfo, size: Size) -> Result<()> {
    let mut device = open(gpu, alone())?;
    device.join(NcclId::new()?)?;
    for (key, &count) in (0..).zip(counts(size)) {
        let (input, middle, output) = (floats(0, count)?, floats(1, count)?, floats(2, count)?);
        let step = |device: &mut dyn Device| {
            device.run(Op::Sum(Sum { parts: input, output: middle }))?;
            let parts = device.all_reduce(middle, slot(3))?;
            device.run(Op::Sum(Sum { parts, output }))
        };
        // NCCL allocates at first use, which it may not do during a capture.
        step(&mut device)?;
        device.capture(key, step).context("cannot record the graph")?;
        for replay in 1..=REPLAYS {
            let values = known(count, replay);
            device.write(input.offset, &Element::F32.encode(&values))?;
            device.replay(key)?;
            expect(&mut device, output, &values).with_context(|| format!("replay {replay}"))?;
        }
        println!("{count} elements: {REPLAYS} replays gave the right sums");
    }
    Ok(())
}

fn open(gpu: &GpuInfo, peers: Peers) -> Result<Cuda> {
    let mut device = Cuda::new(gpu, Dtype::Bf16, HEAD_SIZE, peers)?;
    device.allocate(SLOT * 4)?;
    Ok(device)
}

fn slot(index: u64) -> Region {
    Region { offset: index * SLOT.0, bytes: SLOT.0 }
}

fn floats(index: u64, count: usize) -> Result<Tensor> {
    Ok(Tensor::new(slot(index), 1, count, Element::F32)?)
}

/// Small whole numbers, whose sum is exact in any order.
fn known(count: usize, factor: usize) -> Vec<f32> {
    (1..=251).cycle().take(count).map(|value| (value * factor) as f32).collect()
}

fn expect(device: &mut dyn Device, tensor: Tensor, expected: &[f32]) -> Result<()> {
    let found = device.read_floats(tensor)?;
    let fault = found.iter().zip(expected).enumerate().find(|(_, (got, expected))| got != expected);
    fault.map_or(Ok(()), |(index, (got, wanted))| Err(anyhow!("element {index} is {got}, and should be {wanted}")))
}
