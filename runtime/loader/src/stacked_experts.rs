//! Turns the tensors that hold all experts of a layer into views of each expert's. Nothing is read.

use anyhow::{Result, bail, ensure};
use shardwright_planner::MAX_EXPERTS;
use shardwright_planner::layout::StackedExperts;

use crate::stored_tensor::{MISMATCH, RemainingTensors, StoredTensor};

/// Each stacked matrix, and those of an expert that it holds.
const MATRICES: [(&str, &[&str]); 3] =
    [("gate_up_proj", &["gate_proj", "up_proj"]), ("up_proj", &["up_proj"]), ("down_proj", &["down_proj"])];
/// What may follow a stacked matrix's name, and the name of that tensor in one expert's module.
const PARTS: [(&str, &str); 7] = [
    ("", "weight"),
    ("_scale_inv", "weight_scale_inv"),
    ("_bias", "bias"),
    ("_blocks", "weight_packed"),
    ("_scales", "weight_scale"),
    ("_packed", "weight_packed"),
    ("_scale", "weight_scale"),
];

pub fn split(RemainingTensors(stored): &mut RemainingTensors, layout: StackedExperts, hidden: u64) -> Result<()> {
    let stacked = Vec::from_iter(stored.extract_if(.., |name, _| parse(name).is_some()));
    // Transformers saves Qwen3-VL's experts untransposed. At most one of a layer's two matrices is square.
    let shows_transposition = |(name, tensor): &(String, StoredTensor)| match tensor.shape[..] {
        [_, rows, _] if name.ends_with("down_proj") => rows != hidden,
        [_, _, columns] => name.ends_with("up_proj") && columns != hidden,
        _ => false,
    };
    let is_transposed = layout != StackedExperts::Plain && stacked.iter().any(shows_transposition);

    for (name, tensor) in &stacked {
        let (module, matrices, part) = parse(name).expect("these were chosen by their names");
        ensure!(!tensor.shape.contains(&0), "{MISMATCH}: tensor {} is empty", tensor.name);
        let tensor = match (part, &tensor.shape[..]) {
            ("bias", [_, _]) => tensor.clone(),
            (_, [_, _, _]) if part != "bias" && is_transposed => tensor.transposed(),
            (_, [_, _, _]) if part != "bias" => tensor.clone(),
            // MXFP4 has an axis for the 16 bytes that share a scale.
            ("weight_packed", [_, _, _, _]) => tensor.with_last_axes_merged()?,
            (_, shape) => bail!("{MISMATCH}: tensor {} has shape {shape:?}, which stacks no experts", tensor.name),
        };
        let (experts, outputs, count) = (tensor.shape[0], tensor.shape[1], matrices.len() as u64);
        ensure!(experts <= MAX_EXPERTS, "{MISMATCH}: tensor {} stacks {experts} experts", tensor.name);
        // The gate and the up projection may share one scale.
        let is_shared = outputs == 1 && part == "weight_scale_inv";
        ensure!(
            is_shared || outputs.is_multiple_of(count),
            "{MISMATCH}: tensor {} has {outputs} outputs, which do not split between the gate and the up projection",
            tensor.name
        );
        for (expert, whole) in (0..experts).map(|expert| (expert, tensor.at(expert))) {
            for (index, matrix) in (0..).zip(matrices) {
                let view = match layout {
                    _ if is_shared => whole.clone(),
                    StackedExperts::Interleaved => whole.every(count, index, outputs / count),
                    _ => whole.every(1, index * (outputs / count), outputs / count),
                };
                if let Some(other) = stored.insert(format!("{module}.{expert}.{matrix}.{part}"), view) {
                    bail!("tensors {} and {} both hold an expert's weights", other.name, tensor.name);
                }
            }
        }
    }
    Ok(())
}

/// The module of the experts, the matrices that the tensor has for each, and which part of those it is.
fn parse(name: &str) -> Option<(&str, &'static [&'static str], &'static str)> {
    let (module, last) = name.rsplit_once('.').filter(|(module, _)| module.ends_with(".experts"))?;
    let (ending, matrices) = MATRICES.iter().find_map(|(own, matrices)| Some((last.strip_prefix(own)?, *matrices)))?;
    let (_, part) = PARTS.iter().find(|(own, _)| *own == ending)?;
    Some((module, matrices, part))
}
