//! Times each load that is easy to serve slowly, and the ordinary one beside it.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use shardwright_kernels::Op;

use super::layers::Layers;
use super::ops::MLP_NORM;
use crate::figures::{self, SHARDWRIGHT};
use crate::model::Format;
use crate::parts::rig::Rig;
use crate::workload::{Case, GREEDY, MLP, NUCLEUS, PRODUCTS, TOP_P};

pub fn time_the_cliffs(rig: Rig) -> Result<()> {
    let mut waiting: Vec<Case> = Vec::new();
    for case in rig.workload().cliffs.into_iter().flat_map(|cliff| [cliff.easy, cliff.hard]) {
        if !waiting.iter().any(|known| known.key() == case.key()) {
            waiting.push(case);
        }
    }
    let mut refusals = Vec::new();
    // Model by model, as each fills the GPU.
    while let Some(model) = waiting.first().map(|case| case.model) {
        let cases = Vec::from_iter(waiting.extract_if(.., |case| case.model == model));
        let mut layers = Layers::new(rig, model, &Vec::from_iter(cases.iter().map(|case| case.step.clone())))?;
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

/// For each of a layer's products.
fn why_not_fp8(layers: &Layers) -> Vec<Option<String>> {
    let product = |(_, alike): (_, Vec<Op>)| if let Op::MatMul(product) = alike[0] { Some(product) } else { None };
    let products = layers.by_name().into_iter().filter_map(product);
    products.map(|product| layers.cuda.why_not_fp8(product).map(str::to_owned)).collect()
}

fn time(layers: &mut Layers, case: &Case) -> Result<()> {
    layers.begin(&case.step)?;
    let mut kinds = layers.by_name();
    match case.op {
        GREEDY => return layers.time_sampling(GREEDY, 0.0, 1.0),
        NUCLEUS => return layers.time_sampling(NUCLEUS, 1.0, TOP_P),
        PRODUCTS => kinds.retain(|(_, alike)| matches!(alike[0], Op::MatMul(_))),
        MLP => kinds = kinds.into_iter().skip_while(|(name, _)| *name != MLP_NORM).skip(1).collect(),
        op => kinds.retain(|(name, _)| *name == op),
    }
    // In order, so that each has its input. The report's details show which of them is slow.
    for (name, alike) in &kinds {
        layers.tune(alike)?;
        layers.time(name, SHARDWRIGHT, &[alike])?;
    }
    if kinds.len() > 1 {
        layers.time(case.op, SHARDWRIGHT, &Vec::from_iter(kinds.iter().map(|(_, alike)| alike.as_slice())))?;
    }
    Ok(())
}
