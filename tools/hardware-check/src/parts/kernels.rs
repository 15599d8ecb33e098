//! Every kernel against the CPU op, in both formats, at each head size and group.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use shardwright_kernels::Precision;
use shardwright_kernels::check::{Heads, against_cpu};
use shardwright_kernels::cuda::SmallProducts::{self, Cublas, Own};
use shardwright_planner::Dtype::{Bf16, F16};
use shardwright_planner::{Dtype, KvCacheDtype};

use super::parallel;
use super::rig::{Rig, alone};
use crate::workload::Size;

const HEAD_SIZES: [usize; 4] = [64, 96, 128, 256];
/// One more than the tensor-core attention takes, so that the plain kernel is checked too.
const LARGEST_GROUP: usize = 17;

/// One compilation of the kernels, and its cases: a group, and what multiplies small batches.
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

/// The sweeps run side by side, as the CPU ops take most of the time.
pub fn against_the_cpu(rig: Rig) -> Result<()> {
    let all = Vec::from_iter(0..sweeps(rig.size).len());
    let outcomes = parallel::map(&all, |index| one_sweep(rig, *index).inspect_err(|error| println!("{error:#}")));
    let failed = Vec::from_iter(all.iter().zip(outcomes).filter_map(|(index, outcome)| Some((*index, outcome.err()?))));
    let Some((_, first)) = failed.first() else { return Ok(()) };

    // A fault in one sweep fails all later work of the process. Which fail by themselves says much about why.
    println!("\nThose that failed, each in a process of its own:");
    let by_itself = Vec::from_iter(failed.iter().filter_map(|(index, _)| in_a_new_process(*index).err()));
    match by_itself.first() {
        Some(first) => bail!("{} of {} sweeps fail; {first:#}", by_itself.len(), all.len()),
        None => bail!("{} of {} sweeps fail, but only side by side; {first:#}", failed.len(), all.len()),
    }
}

pub fn one_sweep(rig: Rig, index: usize) -> Result<()> {
    let Sweep { precision, head_dim, cases } = sweeps(rig.size).into_iter().nth(index).context("no such sweep")?;
    let (start, name) = (Instant::now(), describe(precision, head_dim));
    let mut device = rig.open(precision, head_dim, alone()).with_context(|| name.clone())?;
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
    // The report quotes the first line that starts so, which must be the verdict on all sweeps.
    let cause = errors.lines().find_map(|line| line.strip_prefix("error: ")).unwrap_or(errors.trim());
    println!("{}{cause}", String::from_utf8_lossy(&output.stdout));
    ensure!(output.status.success(), "{cause} ({})", output.status);
    Ok(())
}
