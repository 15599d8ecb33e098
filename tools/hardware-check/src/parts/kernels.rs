//! Compares every kernel with the CPU op, in bf16 and f16, at each head size and GQA group size, and at the
//! shapes of the families that have ops of their own.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use shardwright_kernels::check::{Heads, against_cpu};
use shardwright_kernels::cuda::SmallProducts::{self, Cublas, Own};
use shardwright_kernels::{Encodings, Mixers, Precision, Recurrence, RecurrentHeads};
use shardwright_planner::Dtype::{Bf16, F16};
use shardwright_planner::{Dtype, KvCacheDtype, Request};

use super::harness::{Harness, single_rank};
use super::parallel;
use crate::model::Sample;
use crate::workload::{Size, Workload};

const HEAD_SIZES: [usize; 4] = [64, 96, 128, 256];
/// One more than the tensor-core attention supports, so that the fallback kernel is checked too.
const LARGEST_GROUP: usize = 17;

/// What the kernels are compiled for.
pub type Variant = (Precision, Mixers);

/// One compiled variant of the kernels. Each case has its own head counts, and names the kernel for small products.
struct Sweep {
    precision: Precision,
    cases: Vec<(Mixers, SmallProducts)>,
}

impl Sweep {
    fn of_groups(precision: Precision, head_dim: usize, groups: &[(usize, SmallProducts)]) -> Self {
        let case =
            |(index, &(group, products)): (usize, _)| (Heads::new(1 + index % 2, group, head_dim).into(), products);
        Self { precision, cases: groups.iter().enumerate().map(case).collect() }
    }

    fn variant(&self) -> Variant {
        (self.precision, self.cases[0].0)
    }
}

fn sweeps(harness: Harness, size: Size) -> Result<Vec<Sweep>> {
    let (mut sweeps, products) = match size {
        Size::Full => {
            let cases = Vec::from_iter((1..=LARGEST_GROUP).flat_map(|group| [Own, Cublas].map(|by| (group, by))));
            let plain = [Bf16, F16].into_iter().flat_map(|dtype| HEAD_SIZES.map(|head_dim| (dtype.into(), head_dim)));
            let all = plain.chain([(quantized(Bf16), 128), (quantized(F16), 96)]);
            let sweeps = all.map(|(precision, head_dim)| Sweep::of_groups(precision, head_dim, &cases));
            (sweeps.collect(), [Own, Cublas].repeat(3))
        }
        Size::Small => (small_sweeps(), vec![Own]),
    };
    let of_family = |(precision, mixers)| Sweep { precision, cases: products.iter().map(|by| (mixers, *by)).collect() };
    sweeps.extend(family_variants(harness, size)?.into_iter().map(of_family));
    Ok(sweeps)
}

/// Compiling takes most of their time, so Mamba-2 and latent attention share a variant with something else.
fn small_sweeps() -> Vec<Sweep> {
    let recurrence = Recurrence::Mamba2;
    let mamba = RecurrentHeads { recurrence, key_heads: 1, group: 2, key_dim: 32, value_dim: 16, conv_width: 4 };
    let with_mamba = Mixers { recurrent: Some(mamba), ..Heads::new(1, 3, 96).into() };
    let latent = Heads { latent_dim: Some(512), ..Heads::new(1, 4, 576) };
    let with_latent = Mixers { attention: [Some(Heads::new(1, 1, 256)), Some(latent)], recurrent: None };
    vec![
        Sweep::of_groups(Bf16.into(), 64, &[(16, Own), (LARGEST_GROUP, Cublas)]),
        Sweep { precision: quantized(F16), cases: vec![(with_mamba, Cublas)] },
        Sweep { precision: F16.into(), cases: vec![(with_latent, Own)] },
    ]
}

pub fn variants(harness: Harness, size: Size) -> Result<Vec<Variant>> {
    Ok(sweeps(harness, size)?.iter().map(Sweep::variant).collect())
}

pub fn family_variants(harness: Harness, size: Size) -> Result<Vec<Variant>> {
    Workload::of(size).families.iter().map(|family| variant_of(harness, family.sample()?)).collect()
}

pub fn variant_of(harness: Harness, sample: Sample) -> Result<Variant> {
    let plan = harness.plan(&sample.config, &Request { max_context_tokens: Some(1024), ..sample.request })?;
    Ok((plan.ranks()[0].precision(), plan.ranks()[0].mixers()))
}

fn quantized(dtype: Dtype) -> Precision {
    Precision { dtype, packed_weights: Encodings::ALL, kv_cache: KvCacheDtype::Fp8 }
}

pub fn describe((precision, mixers): Variant) -> String {
    let quantized = if precision.packed_weights.is_empty() { "" } else { " with quantised weights" };
    let cache = if precision.kv_cache == KvCacheDtype::Fp8 { " and cache" } else { "" };
    let sizes = Vec::from_iter(mixers.attention().map(|heads| heads.head_dim.to_string())).join(" and ");
    let recurrence = mixers.recurrent.map(|heads| format!(", {:?}", heads.recurrence)).unwrap_or_default();
    format!("{}{quantized}{cache}, head size {sizes}{recurrence}", precision.dtype.name())
}

/// The sweeps run in parallel, because the CPU ops take most of the time.
pub fn against_the_cpu(harness: Harness) -> Result<()> {
    let all = Vec::from_iter(0..sweeps(harness, harness.size)?.len());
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
    let sweep = sweeps(harness, harness.size)?.into_iter().nth(index).context("no such sweep")?;
    let (start, name, cases) = (Instant::now(), describe(sweep.variant()), &sweep.cases);
    let mut device = harness.open(sweep.precision, cases[0].0, single_rank()).with_context(|| name.clone())?;
    for (seed, &(mixers, products)) in (index * 2 * LARGEST_GROUP..).zip(cases) {
        device.choose_small_products(products);
        let heads = Vec::from_iter(mixers.attention());
        against_cpu(&mut device, mixers, seed as u64)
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
