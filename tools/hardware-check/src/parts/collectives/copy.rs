//! Checks the shared-memory all-reduce, which unlike NCCL lets ranks share a GPU.

use anyhow::{Context, Result};
use shardwright_kernels::Element::{F32, Half};
use shardwright_kernels::{Device, Op, Sum, Tensor};
use shardwright_planner::Dtype;

use super::ranks::{expect, known, known_sum, on_each_rank, open, repeated, slot};
use crate::parts::harness::Harness;
use crate::workload::Size;

pub fn ranks_on_one_gpu(harness: Harness) -> Result<()> {
    // Small tensors are exchanged whole, and large ones in segments. An odd count makes the segments unequal.
    let (group_sizes, counts): (&[usize], &[usize]) = match harness.size {
        Size::Full => (&[2, 3, 8], &[1, 4096, 300_001, 2048 * 4096]),
        Size::Small => (&[3], &[1, 70_001]),
    };
    for &ranks in group_sizes {
        on_each_rank(ranks, |rank, communicator| {
            let mut cuda = open(harness, communicator)?;
            for (element, &count) in counts.iter().flat_map(|count| [(F32, count), (Half(Dtype::Bf16), count)]) {
                let (values, output) =
                    (Tensor::new(slot(0), 1, count, element)?, Tensor::new(slot(2), 1, count, element)?);
                cuda.write(values.offset, &repeated(known(rank, ranks, count), element, count))?;
                let parts = cuda.all_reduce(values, slot(1))?;
                cuda.run(Op::Sum(Sum { parts, output }))?;
                expect(&mut cuda, output, &repeated(known_sum(ranks, count), element, count))
                    .with_context(|| format!("the sum of {count} of {element:?}"))?;
            }
            Ok(())
        })?;
        println!("{ranks} ranks: each has the right sums of {counts:?} elements, in f32 and bf16");
    }
    Ok(())
}
