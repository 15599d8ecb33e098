//! Which decode batches get a CUDA graph, and the memory that the driver takes for those.

use shardwright_ops::Bytes;

use crate::config::ModelConfig;
use crate::layout::Stage;
use crate::request::Limits;
use crate::spec::{LayerSpec, Mixer};
use crate::task::Task;

/// Decode steps are padded to one of these batch sizes, or to the largest batch.
const GRAPH_SIZES: [u64; 13] = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512];
/// A generous figure for one launch in one graph.
const LAUNCH: Bytes = Bytes(16 << 10);
const LAUNCHES_OF_A_LAYER: u64 = 12;
const LAUNCHES_OF_ROUTING: u64 = 4;
/// No other addition to a layer takes more.
const LAUNCHES_OF_AN_ADDITION: u64 = 6;
/// Shrink and expand.
const LAUNCHES_OF_LORA: u64 = 2;
/// What a draft head's input and output take, or what the model takes to give it hidden states.
const LAUNCHES_OF_A_DRAFT_HEAD: u64 = 8;

/// A draft token is one more row of a decode step, so the same graphs verify drafts.
pub fn sizes(model: &ModelConfig, on_gpu: bool, rows: u64) -> Vec<u64> {
    let has_graphs = on_gpu && model.task == Task::Generate;
    let mut sizes: Vec<u64> = GRAPH_SIZES.iter().filter(|_| has_graphs).map(|size| rows.min(*size)).collect();
    sizes.dedup();
    sizes
}

/// For the stage that needs the most.
pub fn memory(model: &ModelConfig, limits: &Limits, stages: &[Stage]) -> Bytes {
    let of_draft = model.draft.as_deref().map_or(0, |draft| {
        // A head adds launches to three graphs: its own, and the model's with and without adapters.
        launches(draft, &[Stage::whole(draft)]) + draft.draft_head().map_or(0, |_| 3 * LAUNCHES_OF_A_DRAFT_HEAD)
    });
    let rows = model.step_rows(limits.most_batch_sequences, limits.most_batch_tokens);
    LAUNCH * (launches(model, stages) + of_draft) * sizes(model, limits.on_gpu, rows).len() as u64
}

/// In the graphs of one size. The embedding, the head and sampling count as one more layer.
fn launches(model: &ModelConfig, stages: &[Stage]) -> u64 {
    let plain = |has_experts: bool| LAUNCHES_OF_A_LAYER + if has_experts { LAUNCHES_OF_ROUTING } else { 0 };
    let of_layer = |layer: &LayerSpec| {
        let moe = layer.ffn.moe();
        let additions = [
            matches!(layer.mixer, Mixer::Latent(_)),
            layer.attention().is_some_and(|attention| attention.normalizes_across_heads),
            layer.per_layer_input.is_some(),
            moe.is_some_and(|moe| moe.shared.is_some()),
            moe.is_some_and(|moe| moe.norms.is_some() || moe.latent.is_some()),
        ];
        // Cross-attention takes fewer launches than a whole layer.
        plain(moe.is_some()) * (1 + u64::from(layer.cross.is_some()))
            + LAUNCHES_OF_AN_ADDITION * additions.map(u64::from).iter().sum::<u64>()
    };
    // Each size has a second graph for steps with adapters, so that the others lose no time.
    let with_lora = |launches: u64, products: &dyn Fn() -> usize| {
        launches + model.lora.map_or(0, |_| launches + LAUNCHES_OF_LORA * products() as u64)
    };
    let of_stage = |stage: &Stage| {
        let layers = model.spec.layers().within(stage.decoder_layers());
        layers.map(|(_, layer)| with_lora(of_layer(layer), &|| layer.linear_layers().len())).sum()
    };
    stages.iter().map(of_stage).fold(0, u64::max) + with_lora(plain(model.experts.is_some()), &|| 2)
}
