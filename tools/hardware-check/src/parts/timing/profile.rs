//! Where a step's time goes: each op alone, each product by cuBLAS too, and a whole layer.

use anyhow::{Context, Result};
use shardwright_kernels::Op;
use shardwright_kernels::cuda::SmallProducts;

use super::layers::Layers;
use super::ops::MLP_NORM;
use crate::figures::{CUBLAS, OWN_KERNEL, SHARDWRIGHT};
use crate::model::Format;
use crate::parts::rig::Rig;
use crate::step::Step;
use crate::workload::{LAYER, PRODUCTS, Workload};

pub fn time_each_op(rig: Rig) -> Result<()> {
    let Workload { shape, steps, .. } = rig.workload();
    for model in Format::PROFILED.map(|format| shape.held_in(format)) {
        let mut layers = Layers::new(rig, model, &steps)?;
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
    for (name, alike) in kinds.iter().filter(|(name, _)| *name != MLP_NORM) {
        time_alone(layers, name, alike)?;
    }
    let all = Vec::from_iter(kinds.iter().map(|(_, alike)| alike.as_slice()));
    let products = Vec::from_iter(all.iter().copied().filter(|alike| matches!(alike[0], Op::MatMul(_))));
    layers.time(PRODUCTS, SHARDWRIGHT, &products)?;
    time_pinned(layers, PRODUCTS, SmallProducts::Cublas, &products)?;
    layers.time(LAYER, SHARDWRIGHT, &all)?;

    let (head, top) = (layers.head(), layers.top()?);
    time_alone(layers, "head", &head)?;
    layers.time_sampling("sampling", 1.0, 1.0)?;
    time_alone(layers, "top 50", &[top])
}

fn time_alone(layers: &mut Layers, name: &str, alike: &[Op]) -> Result<()> {
    if let [Op::MatMul(_), ..] = alike {
        time_pinned(layers, name, SmallProducts::Cublas, &[alike])?;
        if layers.tune(alike)? {
            time_pinned(layers, name, SmallProducts::Own, &[alike])?;
        }
    }
    layers.time(name, SHARDWRIGHT, &[alike]).context(name.to_owned())
}

fn time_pinned(layers: &mut Layers, name: &str, choice: SmallProducts, kinds: &[&[Op]]) -> Result<()> {
    let by = if choice == SmallProducts::Own { OWN_KERNEL } else { CUBLAS };
    layers.cuda.choose_small_products(choice);
    let outcome = layers.time(name, by, kinds).with_context(|| format!("{name} by {by}"));
    layers.cuda.choose_small_products(SmallProducts::Fastest);
    outcome
}
