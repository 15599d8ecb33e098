//! The `cliffs` check: times each hard load beside a comparable easy one.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use shardwright_kernels::Op;

use super::layers::Layers;
use super::ops::MLP_NORM;
use crate::figures::{self, SHARDWRIGHT};
use crate::model::Format;
use crate::parts::harness::Harness;
use crate::workload::{Case, GREEDY, MLP, NUCLEUS, PRODUCTS, TOP_P};

pub fn time_hard_loads(harness: Harness) -> Result<()> {
    let mut waiting: Vec<Case> = Vec::new();
    for case in harness.workload().hard_loads.into_iter().flat_map(|hard_load| [hard_load.easy, hard_load.hard]) {
        if !waiting.iter().any(|known| known.key() == case.key()) {
            waiting.push(case);
        }
    }
    let mut refusals = Vec::new();
    // One model at a time, because each fills the GPU.
    while let Some(model) = waiting.first().map(|case| case.model) {
        let cases = Vec::from_iter(waiting.extract_if(.., |case| case.model == model));
        let steps = Vec::from_iter(cases.iter().map(|case| case.step.clone()));
        let mut layers = Layers::new(harness, model.sample(harness.workload().timed_layers)?, &steps)?;
        for case in &cases {
            let title = format!("{model}, {}: {}", case.step, case.op);
            println!("{title}");
            time(&mut layers, case).context(title)?;
            if matches!(model.format, Format::Fp8ByRow | Format::Fp8ByBlock) {
                refusals.extend(why_not_fp8(&layers));
            }
        }
    }
    let (taken, all) = (refusals.iter().filter(|refusal| refusal.is_none()).count(), refusals.len());
    let reasons = Vec::from_iter(BTreeSet::from_iter(refusals.into_iter().flatten())).join("; ");
    let why = if reasons.is_empty() { "" } else { ". The others keep 16-bit inputs: " };
    figures::note("FP8 products", &format!("{taken} of {all} shapes go through cuBLASLt{why}{reasons}"))
}

/// For each of a layer's products: why it does not run in FP8, or `None` if it does.
fn why_not_fp8(layers: &Layers) -> Vec<Option<String>> {
    let product =
        |(_, per_layer): (_, Vec<Op>)| if let Op::MatMul(product) = per_layer[0] { Some(product) } else { None };
    let products = layers.by_name().into_iter().filter_map(product);
    products.map(|product| layers.cuda.why_not_fp8(product).map(str::to_owned)).collect()
}

fn time(layers: &mut Layers, case: &Case) -> Result<()> {
    layers.begin(&case.step)?;
    let mut kinds = layers.by_name();
    match case.op {
        GREEDY => return layers.time_sampling(GREEDY, 0.0, 1.0),
        NUCLEUS => return layers.time_sampling(NUCLEUS, 1.0, TOP_P),
        PRODUCTS => kinds.retain(|(_, per_layer)| matches!(per_layer[0], Op::MatMul(_))),
        MLP => kinds = kinds.into_iter().skip_while(|(name, _)| *name != MLP_NORM).skip(1).collect(),
        op => kinds.retain(|(name, _)| *name == op),
    }
    // Run the ops in order, so that each has its input. Each is timed, so the report shows which is slow.
    for (name, per_layer) in &kinds {
        layers.tune(per_layer)?;
        layers.time(name, SHARDWRIGHT, &[per_layer])?;
    }
    if kinds.len() > 1 {
        layers.time(case.op, SHARDWRIGHT, &Vec::from_iter(kinds.iter().map(|(_, per_layer)| per_layer.as_slice())))?;
    }
    Ok(())
}
