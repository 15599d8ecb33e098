//! Compiles every kernel variant that the run needs, in parallel, into the disk cache.

use std::time::Instant;

use anyhow::{Result, bail};
use shardwright_kernels::Precision;
use shardwright_kernels::cuda::{Cuda, Variant};
use shardwright_planner::Dtype;

use super::harness::Harness;
use super::kernels::{describe, family_variants, variant_of, variants};
use super::parallel;
use crate::check::Check;
use crate::figures;
use crate::findings::NOT_RUN;
use crate::model::{Format, Model};
use crate::workload::{Size, Workload};

pub fn compile_variants(harness: Harness, checks: &[Check]) -> Result<()> {
    let (precision, mixers) = (Precision::from(Dtype::Bf16), (harness.workload().shape.head_dim as usize).into());
    let sizes = Variant { compute: harness.gpu.compute, precision, mixers }.tile_sizes();
    figures::note("Tile sizes", &Vec::from_iter(sizes.iter().map(|(name, size)| format!("{name}={size}"))).join(","))?;

    let Workload { shape, hard_loads, timed_layers, .. } = harness.workload();
    let of_model = |model: Model| variant_of(harness, model.sample(timed_layers)?);
    let mut wanted = Vec::new();
    for check in checks {
        let loaded = match check {
            Check::Gpu | Check::Sdpa | Check::Pytorch => Vec::new(),
            Check::Compile | Check::Kernels => variants(harness, harness.size)?,
            Check::Memcheck | Check::Racecheck => variants(harness, Size::Small)?,
            Check::Families => family_variants(harness, harness.size)?,
            Check::Cliffs => {
                let models = hard_loads.iter().flat_map(|load| [load.hard.model, load.easy.model]);
                models.map(of_model).collect::<Result<_>>()?
            }
            Check::Profile => {
                Format::PROFILED.into_iter().map(|it| of_model(shape.with_format(it))).collect::<Result<_>>()?
            }
            Check::Ranks
            | Check::Nccl
            | Check::Pipeline
            | Check::Bandwidth
            | Check::Serving
            | Check::Sharded
            | Check::Speculation
            | Check::Transformers => {
                vec![(precision, mixers)]
            }
        };
        for variant in loaded {
            if !wanted.contains(&variant) {
                wanted.push(variant);
            }
        }
    }
    if wanted.is_empty() {
        println!("{NOT_RUN}none of these checks loads a kernel");
    }
    // The quantised variants take longest, so they start first.
    wanted.sort_by_key(|(precision, _)| precision.packed_weights.is_empty());

    let outcomes = parallel::map(&wanted, |&(precision, mixers)| {
        let (start, name) = (Instant::now(), describe((precision, mixers)));
        let outcome = Cuda::prepare(harness.gpu, precision, mixers).map_err(|error| format!("{name}: {error}"));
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
