//! Profiles a step: times each op alone, each product with cuBLAS too, and a whole layer.

use anyhow::{Context, Result};
use shardwright_kernels::Op;
use shardwright_kernels::cuda::SmallProducts;

use super::layers::Layers;
use super::ops::MLP_NORM;
use crate::figures::{CUBLAS, OWN_KERNEL, SHARDWRIGHT};
use crate::model::Format;
use crate::parts::harness::Harness;
use crate::step::Step;
use crate::workload::{LAYER, PRODUCTS, Workload};

pub fn time_each_op(harness: Harness) -> Result<()> {
    let Workload { shape, steps, timed_layers, .. } = harness.workload();
    for model in Format::PROFILED.map(|format| shape.with_format(format)) {
        let mut layers = Layers::new(harness, model.sample(timed_layers)?, &steps)?;
        for step in &steps {
            println!("{model}, {step}");
            time_step(&mut layers, step).with_context(|| format!("{model}, {step}"))?;
        }
    }
    Ok(())
}

fn time_step(layers: &mut Layers, step: &Step) -> Result<()> {
    layers.begin(step)?;
    let kinds = layers.by_name();
    for (name, per_layer) in kinds.iter().filter(|(name, _)| *name != MLP_NORM) {
        time_alone(layers, name, per_layer)?;
    }
    let all = Vec::from_iter(kinds.iter().map(|(_, per_layer)| per_layer.as_slice()));
    let products = Vec::from_iter(all.iter().copied().filter(|per_layer| matches!(per_layer[0], Op::MatMul(_))));
    layers.time(PRODUCTS, SHARDWRIGHT, &products)?;
    time_pinned(layers, PRODUCTS, SmallProducts::Cublas, &products)?;
    layers.time(LAYER, SHARDWRIGHT, &all)?;

    let (head, top) = (layers.head(), layers.top()?);
    time_alone(layers, "head", &head)?;
    layers.time_sampling("sampling", 1.0, 1.0)?;
    time_alone(layers, "top 50", &[top])
}

fn time_alone(layers: &mut Layers, name: &str, per_layer: &[Op]) -> Result<()> {
    if let [Op::MatMul(_), ..] = per_layer {
        time_pinned(layers, name, SmallProducts::Cublas, &[per_layer])?;
        if layers.tune(per_layer)? {
            time_pinned(layers, name, SmallProducts::Own, &[per_layer])?;
        }
    }
    layers.time(name, SHARDWRIGHT, &[per_layer]).context(name.to_owned())
}

fn time_pinned(layers: &mut Layers, name: &str, choice: SmallProducts, kinds: &[&[Op]]) -> Result<()> {
    let by = if choice == SmallProducts::Own { OWN_KERNEL } else { CUBLAS };
    layers.cuda.choose_small_products(choice);
    let outcome = layers.time(name, by, kinds).with_context(|| format!("{name} by {by}"));
    layers.cuda.choose_small_products(SmallProducts::Fastest);
    outcome
}
