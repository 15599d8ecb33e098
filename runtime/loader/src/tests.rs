//! Every way to name and stack a model's tensors loads the same weights.

use std::collections::BTreeMap;

use anyhow::Result;
use shardwright_kernels::Element;
use shardwright_planner::layout::{StackedExperts, TensorSlice};
use shardwright_planner::{Dtype, Hardware, ModelConfig, Request, plan};
use shardwright_tests::checkpoint::{Tensor, TinyModel};
use shardwright_tests::families::family;

use crate::stored_tensor::RemainingTensors;
use crate::weight_file::WeightFile;
use crate::{Checkpoint, stacked_experts};

const FILE: &str = "model.safetensors";

/// The bytes of each slice of three ranks.
fn loaded(model: &TinyModel, edit: impl Fn(&mut TensorSlice)) -> Result<Vec<Vec<u8>>> {
    let (folder, request) = (model.in_folder(), Request { shards: Some(3), ..Request::default() });
    let plan = plan(&ModelConfig::parse(&model.config.to_string())?, &request, &Hardware::Cpu)?;
    let all = Vec::from_iter(plan.ranks().iter().map(|rank| &rank.weights));
    let checkpoint = Checkpoint::open(vec![WeightFile::open(&folder.path().join(FILE))?], &all)?;
    let read = |mut slice| {
        let mut bytes = Vec::new();
        edit(&mut slice);
        checkpoint.read(&slice, |_, chunk| {
            bytes.extend(chunk);
            Ok(())
        })?;
        Ok(bytes)
    };
    plan.ranks().iter().flat_map(|rank| rank.weights.slices()).map(read).collect()
}

fn renamed(model: &TinyModel, rename: impl Fn(&str) -> String) -> TinyModel {
    let tensors = model.tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect();
    TinyModel { tensors, ..model.clone() }
}

#[test]
fn each_prefix_of_a_text_model_is_taken_off() {
    let model = TinyModel::default();
    let expected = loaded(&model, |_| ()).unwrap();
    for (base, head) in [
        ("model.language_model.", "lm_head"),
        ("language_model.model.", "language_model.lm_head"),
        ("language_model.", "lm_head"),
        ("backbone.", "lm_head"),
    ] {
        let other = renamed(&model, |name| name.replace("model.", base).replace("lm_head", head));
        assert!(loaded(&other, |_| ()).unwrap() == expected, "{base}");
    }
    let of_kimi = renamed(&model, |name| format!("language_model.{}", name.replace("layers", "blocks")));
    assert!(loaded(&of_kimi, |_| ()).unwrap() == expected);

    let mut twice = model.clone();
    twice.tensors.insert("backbone.norm.weight".to_owned(), model.tensors["model.norm.weight"].clone());
    assert!(loaded(&twice, |_| ()).unwrap_err().to_string().contains("backbone.norm.weight and model.norm.weight"));
}

#[test]
fn gemma_3_loads_under_both_of_its_prefixes() {
    let text = family("gemma3");
    let config = serde_json::json!({"model_type": "gemma3", "text_config": text.config});
    let whole = TinyModel { config, ..text.clone() };
    for base in ["language_model.model.", "model.language_model."] {
        let other = renamed(&whole, |name| name.replace("model.", base));
        assert!(loaded(&other, |_| ()).unwrap() == loaded(&text, |_| ()).unwrap(), "{base}");
    }
}

#[test]
fn a_slice_can_be_transposed_or_kept_in_f32() {
    let (model, half) = (TinyModel::default(), Element::Half(Dtype::Bf16));
    // The embedding's first rows.
    let (hidden, values) = (96, &model.tensors["model.embed_tokens.weight"].values);
    let wide = loaded(&model, |slice| slice.element = Element::F32).unwrap().remove(0);
    assert_eq!(bytemuck::pod_collect_to_vec::<u8, f32>(&wide), values[..wide.len() / 4]);
    let transposed = half.decode(&loaded(&model, |slice| slice.is_transposed = true).unwrap()[0]);
    let rows = transposed.len() / hidden;
    assert!(transposed.iter().enumerate().all(|(at, value)| *value == values[at % rows * hidden + at / rows]));
}

/// Replaces the tensors of each layer's experts by stacked ones.
fn stacked(model: &TinyModel, layout: StackedExperts) -> TinyModel {
    let mut model = model.clone();
    let own: BTreeMap<_, _> = model.tensors.extract_if(.., |name, _| name.contains("experts")).collect();
    for module in own.keys().filter_map(|name| name.strip_suffix(".0.down_proj.weight")) {
        let experts = own.keys().filter(|name| name.starts_with(module) && name.ends_with("down_proj.weight")).count();
        for (name, matrices) in [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])] {
            let of = |expert: usize, matrix: usize| &own[&format!("{module}.{expert}.{}.weight", matrices[matrix])];
            let (rows, inputs, count) = (of(0, 0).shape[0], of(0, 0).shape[1], matrices.len());
            let outputs = rows * count;
            let value = |at: usize| {
                let (expert, at) = (at / (outputs * inputs), at % (outputs * inputs));
                let (matrix, row, column) = match layout {
                    StackedExperts::Plain => (at / inputs / rows, at / inputs % rows, at % inputs),
                    StackedExperts::Transposed => (at % outputs / rows, at % rows, at / outputs),
                    StackedExperts::Interleaved => (at % count, at % outputs / count, at / outputs),
                };
                of(expert, matrix).values[row * inputs + column]
            };
            let shape = if layout == StackedExperts::Plain { [outputs, inputs] } else { [inputs, outputs] };
            let values = (0..experts * outputs * inputs).map(value).collect();
            model
                .tensors
                .insert(format!("{module}.{name}"), Tensor { shape: vec![experts, shape[0], shape[1]], values });
        }
    }
    model
}

#[test]
fn stacked_experts_load_as_separate_ones_do() {
    let model = family("qwen3-moe");
    assert!(loaded(&stacked(&model, StackedExperts::Plain), |_| ()).unwrap() == loaded(&model, |_| ()).unwrap());
    let refusal = loaded(&stacked(&model, StackedExperts::Transposed), |_| ()).unwrap_err().to_string();
    assert!(refusal.contains("experts.gate_up_proj has shape"), "{refusal}");
}

#[test]
fn each_layout_of_stacked_experts_gives_the_same_rectangles() {
    use StackedExperts::{Interleaved, Plain, Transposed};
    let model = family("qwen3-moe");
    let rectangles = |model: &TinyModel, layout| {
        let folder = model.in_folder();
        let mut tensors = RemainingTensors::list(vec![WeightFile::open(&folder.path().join(FILE)).unwrap()]).unwrap();
        stacked_experts::split(&mut tensors, layout, 96).unwrap();
        let experts = tensors.0.into_iter().filter(|(name, _)| name.contains("experts"));
        Vec::from_iter(experts.map(|(name, tensor)| (name, tensor.shape.clone(), tensor.read(3..70, 8..81).unwrap())))
    };
    let expected = rectangles(&model, Plain);
    assert!(!expected.is_empty());
    for (stored, of_family) in [(Transposed, Transposed), (Plain, Transposed), (Interleaved, Interleaved)] {
        assert!(rectangles(&stacked(&model, stored), of_family) == expected, "{stored:?} as {of_family:?}");
    }
}

#[test]
fn a_ranks_columns_are_read_in_large_runs() {
    const ROWS: usize = 3000;
    const COLUMNS: usize = 16384;
    let (folder, bytes) = (tempfile::tempdir().unwrap(), Vec::from_iter((0..251).cycle().take(ROWS * COLUMNS)));
    let view = safetensors::tensor::TensorView::new(safetensors::Dtype::U8, vec![ROWS, COLUMNS], &bytes).unwrap();
    safetensors::serialize_to_file([("matrix", view)], None, &folder.path().join(FILE)).unwrap();
    let mut tensors = RemainingTensors::list(vec![WeightFile::open(&folder.path().join(FILE)).unwrap()]).unwrap();
    let reads_so_far = || {
        let counters = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        counters.lines().find_map(|line| line.strip_prefix("syscr: ")?.parse::<u64>().ok()).unwrap()
    };

    let before = reads_so_far();
    let read = tensors.take("matrix").unwrap().read(1..ROWS as u64, 2048..4096).unwrap();
    let reads = reads_so_far() - before;
    assert!(read == Vec::from_iter(bytes.chunks(COLUMNS).skip(1).map(|row| &row[2048..4096])).concat());
    assert!(reads < 20, "{reads} reads");
}
