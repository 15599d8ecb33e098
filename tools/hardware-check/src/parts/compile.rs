//! Compiles every kernel variant that the run needs, in parallel, into the disk cache.

use std::time::Instant;

use anyhow::{Result, bail};
use shardwright_kernels::Precision;
use shardwright_kernels::cuda::{Cuda, Variant};
use shardwright_planner::Dtype;

use super::harness::Harness;
use super::kernels::{describe, quantized, variants};
use super::parallel;
use crate::check::Check;
use crate::figures;
use crate::findings::NOT_RUN;
use crate::workload::Size;

pub fn compile_variants(harness: Harness, checks: &[Check]) -> Result<()> {
    let (precision, head_dim) = (Precision::from(Dtype::Bf16), harness.workload().shape.head_dim as usize);
    let sizes = Variant { compute: harness.gpu.compute, precision, head_dim }.tile_sizes();
    figures::note("Tile sizes", &Vec::from_iter(sizes.iter().map(|(name, size)| format!("{name}={size}"))).join(","))?;

    let loaded_by = |check: &Check| match check {
        Check::Gpu | Check::Sdpa | Check::Pytorch => Vec::new(),
        Check::Compile | Check::Kernels => variants(harness.size),
        Check::Memcheck | Check::Racecheck => variants(Size::Small),
        Check::Cliffs | Check::Profile => vec![(precision, head_dim), (quantized(Dtype::Bf16), head_dim)],
        Check::Ranks | Check::Nccl | Check::Bandwidth | Check::Serving | Check::Sharded | Check::Transformers => {
            vec![(precision, head_dim)]
        }
    };
    let mut wanted = Vec::new();
    for variant in checks.iter().flat_map(loaded_by) {
        if !wanted.contains(&variant) {
            wanted.push(variant);
        }
    }
    if wanted.is_empty() {
        println!("{NOT_RUN}none of these checks loads a kernel");
    }
    // The quantised variants take longest, so they start first.
    wanted.sort_by_key(|(precision, _)| !precision.packed_weights);

    let outcomes = parallel::map(&wanted, |&(precision, head_dim)| {
        let (start, name) = (Instant::now(), describe(precision, head_dim));
        let outcome = Cuda::prepare(harness.gpu, precision, head_dim).map_err(|error| format!("{name}: {error}"));
        outcome.inspect(|()| println!("{name}: {:.1?}", start.elapsed()))
    });
    let failures = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
    let Some(first) = failures.first() else { return Ok(()) };
    // An edit usually breaks all variants in the same way, so only the first error is printed in full.
    println!("{first}");
    failures.iter().skip(1).filter_map(|failure| failure.lines().next()).for_each(|line| println!("{line}"));
    let cause = first.lines().find(|line| line.contains("error")).unwrap_or(first);
    bail!("{} of {} variants do not compile: {cause}", failures.len(), wanted.len())
}
