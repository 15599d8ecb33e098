//! Times our small-batch matrix kernel against cuBLAS, on this GPU and this model's shapes.

use anyhow::Result;
use serde::Serialize;
use shardwright_kernels::cuda::Timing;
use shardwright_kernels::{Device, Element, MatMul, Tensor};
use shardwright_planner::{LayerWeights, Matrix, Region};

use super::Rank;

/// Enough layers' weights to overflow any L2 cache.
const TIMED_LAYERS: u64 = 8;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Choice {
    matrix: &'static str,
    tokens: u64,
    own_seconds: f64,
    cublas_seconds: f64,
    chosen: &'static str,
}

impl Rank {
    /// The GPU keeps the faster for each shape. Nothing is timed on the CPU, or if the choice is pinned.
    pub fn tune_small_products(&mut self) -> Result<Vec<Choice>> {
        let Some(cuda) = self.backend.cuda() else { return Ok(Vec::new()) };
        let (layout, model) = (&self.plan.ranks()[self.index], self.plan.model());
        let layers = |pick: fn(LayerWeights) -> Matrix| {
            (0..model.layers.min(TIMED_LAYERS)).map(|layer| pick(layout.weights.layer(layer))).collect()
        };
        let (opening, closing) =
            ((layout.workspace.normed, layout.workspace.projected), (layout.workspace.mixed, layout.workspace.partial));
        let kinds: [(_, Vec<Matrix>, (Region, Region)); 5] = [
            ("qkv", layers(|layer| layer.qkv), opening),
            ("attentionOutput", layers(|layer| layer.attention_output), closing),
            ("gateUp", layers(|layer| layer.gate_up), opening),
            ("down", layers(|layer| layer.down), closing),
            ("head", vec![layout.weights.head], opening),
        ];

        let (mut choices, operand) = (Vec::new(), cuda.operand());
        for tokens in self.plan.graph_sizes() {
            for (name, matrices, (from, to)) in &kinds {
                let product = |matrix: &Matrix| {
                    let weights = Tensor::weights(*matrix, model.dtype)?;
                    let input = Tensor::new(*from, tokens as usize, weights.columns, operand)?;
                    Ok(MatMul { input, weights, output: Tensor::new(*to, input.rows, weights.rows, Element::F32)? })
                };
                if let Some(Timing { own, cublas }) =
                    cuda.tune(&matrices.iter().map(product).collect::<Result<Vec<_>>>()?)?
                {
                    let (own_seconds, cublas_seconds) = (own.as_secs_f64(), cublas.as_secs_f64());
                    let chosen = if own < cublas { "own" } else { "cublas" };
                    choices.push(Choice { matrix: name, tokens, own_seconds, cublas_seconds, chosen });
                }
                self.pulse.beat();
            }
        }
        Ok(choices)
    }
}
