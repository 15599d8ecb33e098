//! The `families` check: times the ops that a Llama does not have, or has in another form.

use anyhow::{Context, Result};
use shardwright_kernels::Element::F32;
use shardwright_kernels::{Device, Op, SelectExperts};

use super::layers::Layers;
use super::ops;
use crate::figures::SHARDWRIGHT;
use crate::parts::harness::Harness;
use crate::step::Step;
use crate::workload::Workload;

pub fn time_families(harness: Harness) -> Result<()> {
    let Workload { families, family_steps, .. } = harness.workload();
    for family in families {
        let sample = family.sample()?;
        let name = sample.name.clone();
        let mut layers = Layers::new(harness, sample, &family_steps).with_context(|| name.clone())?;
        for step in &family_steps {
            println!("{name}, {step}");
            time_step(&mut layers, step).with_context(|| format!("{name}, {step}"))?;
        }
    }
    Ok(())
}

/// Runs the pass in order, so that each op has its input. Ops of one name are timed together, where the first comes.
fn time_step(layers: &mut Layers, step: &Step) -> Result<()> {
    layers.begin(step)?;
    let pass = ops::described(layers.pass());
    for (index, (name, op)) in pass.iter().enumerate() {
        if let Op::SelectExperts(router) = op {
            spread_evenly(&mut layers.cuda, router)?;
        }
        match name.as_ref().filter(|_| pass[..index].iter().all(|(earlier, _)| earlier != name)) {
            Some(new) => {
                let alike = Vec::from_iter(pass.iter().filter(|(other, _)| other == name).map(|(_, op)| *op));
                layers.tune(&alike)?;
                layers.time(new, SHARDWRIGHT, &[&alike]).with_context(|| new.clone())?;
            }
            None => layers.cuda.run(*op)?,
        }
    }
    Ok(())
}

/// Random weights would send most tokens to the same few experts, and training does not. So the logits are drawn
/// afresh, and the biases cleared.
fn spread_evenly(device: &mut dyn Device, router: &SelectExperts) -> Result<()> {
    for bias in router.logit_bias.into_iter().chain(router.correction_bias) {
        device.write(bias.offset, &vec![0; bias.bytes()])?;
    }
    let mut random = fastrand::Rng::with_seed(1);
    let logits = Vec::from_iter((0..router.scores.count()).map(|_| random.f32()));
    Ok(device.write(router.scores.offset, &F32.encode(&logits))?)
}
