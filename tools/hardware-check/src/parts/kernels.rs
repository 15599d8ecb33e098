//! Compares every kernel with the CPU op, in bf16 and f16, at each head size and GQA group size.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use shardwright_kernels::Precision;
use shardwright_kernels::check::{Heads, against_cpu};
use shardwright_kernels::cuda::SmallProducts::{self, Cublas, Own};
use shardwright_planner::Dtype::{Bf16, F16};
use shardwright_planner::{Dtype, KvCacheDtype};

use super::harness::{Harness, single_rank};
use super::parallel;
use crate::workload::Size;

const HEAD_SIZES: [usize; 4] = [64, 96, 128, 256];
/// One more than the tensor-core attention supports, so that the fallback kernel is checked too.
const LARGEST_GROUP: usize = 17;

/// One compiled variant of the kernels. Each case is a GQA group size, and the kernel for small products.
struct Sweep {
    precision: Precision,
    head_dim: usize,
    cases: Vec<(usize, SmallProducts)>,
}

fn sweeps(size: Size) -> Vec<Sweep> {
    let sweep = |precision, head_dim, cases: &[_]| Sweep { precision, head_dim, cases: cases.to_vec() };
    match size {
        Size::Full => {
            let cases = Vec::from_iter((1..=LARGEST_GROUP).flat_map(|group| [Own, Cublas].map(|by| (group, by))));
            let plain = [Bf16, F16].into_iter().flat_map(|dtype| HEAD_SIZES.map(|head_dim| (dtype.into(), head_dim)));
            let all = plain.chain([(quantized(Bf16), 128), (quantized(F16), 96)]);
            all.map(|(precision, head_dim)| sweep(precision, head_dim, &cases)).collect()
        }
        Size::Small => vec![
            sweep(Bf16.into(), 64, &[(16, Own), (LARGEST_GROUP, Cublas)]),
            sweep(quantized(F16), 96, &[(3, Cublas)]),
            sweep(Bf16.into(), 128, &[(4, Own)]),
            sweep(F16.into(), 256, &[(1, Own)]),
        ],
    }
}

pub fn variants(size: Size) -> Vec<(Precision, usize)> {
    sweeps(size).iter().map(|sweep| (sweep.precision, sweep.head_dim)).collect()
}

pub fn quantized(dtype: Dtype) -> Precision {
    Precision { dtype, packed_weights: true, kv_cache: KvCacheDtype::Fp8 }
}

pub fn describe(precision: Precision, head_dim: usize) -> String {
    let quantized = if precision.packed_weights { " with quantised weights and cache" } else { "" };
    format!("{}{quantized}, head size {head_dim}", precision.dtype.name())
}

/// The sweeps run in parallel, because the CPU ops take most of the time.
pub fn against_the_cpu(harness: Harness) -> Result<()> {
    let all = Vec::from_iter(0..sweeps(harness.size).len());
    let outcomes = parallel::map(&all, |index| one_sweep(harness, *index).inspect_err(|error| println!("{error:#}")));
    let failed = Vec::from_iter(all.iter().zip(outcomes).filter_map(|(index, outcome)| Some((*index, outcome.err()?))));
    let Some((_, first)) = failed.first() else { return Ok(()) };

    // A CUDA fault in one sweep fails the others in its process. Rerun them separately to find the culprit.
    println!("\nThose that failed, each in a process of its own:");
    let by_itself = Vec::from_iter(failed.iter().filter_map(|(index, _)| in_a_new_process(*index).err()));
    match by_itself.first() {
        Some(first) => bail!("{} of {} sweeps fail; {first:#}", by_itself.len(), all.len()),
        None => bail!("{} of {} sweeps fail, but only side by side; {first:#}", failed.len(), all.len()),
    }
}

pub fn one_sweep(harness: Harness, index: usize) -> Result<()> {
    let Sweep { precision, head_dim, cases } = sweeps(harness.size).into_iter().nth(index).context("no such sweep")?;
    let (start, name) = (Instant::now(), describe(precision, head_dim));
    let mut device = harness.open(precision, head_dim, single_rank()).with_context(|| name.clone())?;
    for (seed, &(group, products)) in (index * 2 * LARGEST_GROUP..).zip(&cases) {
        device.choose_small_products(products);
        let heads = Heads { kv_heads: 1 + seed % 2, group, head_dim };
        against_cpu(&mut device, heads, seed as u64)
            .with_context(|| format!("{name}: {heads:?}, small products by {products:?}"))?;
    }
    println!("{name}: all {} cases agree, in {:.1?}", cases.len(), start.elapsed());
    Ok(())
}

fn in_a_new_process(index: usize) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command.args(std::env::args_os().skip(1)).arg(format!("--sweep={index}")).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    // Strip `error: `, because the report quotes the first line with that prefix, which must be the overall result.
    let cause = errors.lines().find_map(|line| line.strip_prefix("error: ")).unwrap_or(errors.trim());
    println!("{}{cause}", String::from_utf8_lossy(&output.stdout));
    ensure!(output.status.success(), "{cause} ({})", output.status);
    Ok(())
}
