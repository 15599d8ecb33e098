//! The dense products of a pass: where their operands and results lie.

use shardwright_kernels::Element::F32;
use shardwright_kernels::{Device, Element, MatMul, Result, Tensor};
use shardwright_planner::{LayerWeights, Matrix, ModelConfig, Plan, RankLayout};

use super::inputs::Shape;

pub struct Linear<'a> {
    model: &'a ModelConfig,
    layout: &'a RankLayout,
    shape: Shape,
    operand: Element,
    /// This rank's share of a sublayer's output: tokens × hidden.
    pub partial: Tensor,
}

impl<'a> Linear<'a> {
    pub fn new(device: &dyn Device, plan: &'a Plan, rank: usize, shape: Shape) -> Result<Self> {
        let (model, layout) = (plan.model(), &plan.ranks()[rank]);
        let partial =
            Tensor::new(layout.workspace.partial, shape.tokens, model.hidden as usize, shape.summed(device, plan))?;
        Ok(Self { model, layout, shape, operand: device.activation_dtype(), partial })
    }

    /// The normalised residual times this rank's rows of `matrix`.
    pub fn column_parallel(&self, matrix: Matrix, rows: usize) -> Result<MatMul> {
        let (weights, workspace) = (matrix.tensor(self.model.dtype)?, &self.layout.workspace);
        let input = Tensor::new(workspace.normed, rows, weights.columns, self.operand)?;
        Ok(self.product(input, weights, Tensor::new(workspace.projected, rows, weights.rows, F32)?))
    }

    /// The output of attention or of the activation times this rank's columns of `matrix`.
    pub fn row_parallel(&self, matrix: Matrix) -> Result<MatMul> {
        let weights = matrix.tensor(self.model.dtype)?;
        let input = Tensor::new(self.layout.workspace.mixed, self.shape.tokens, weights.columns, self.operand)?;
        Ok(self.product(input, weights, self.partial))
    }

    /// None in a step that draws no token.
    pub fn head(&self) -> Result<Option<MatMul>> {
        (self.shape.draws > 0).then(|| self.column_parallel(self.layout.weights.head, self.shape.draws)).transpose()
    }

    /// The products of the first `layers`, by kind.
    ///
    /// A router's is left out: it must be computed in the same way on every rank, or they might choose differently.
    pub fn by_kind(&self, layers: u64) -> Result<Vec<(&'static str, Vec<MatMul>)>> {
        let (weights, tokens) = (&self.layout.weights, self.shape.tokens);
        let in_each = |product: &dyn Fn(LayerWeights) -> Result<MatMul>| {
            (0..layers).map(|layer| product(weights.layer(layer))).collect::<Result<Vec<_>>>()
        };
        let mut kinds = vec![
            ("qkv", in_each(&|layer| self.column_parallel(layer.qkv, tokens))?),
            ("attentionOutput", in_each(&|layer| self.row_parallel(layer.attention_output))?),
        ];
        if self.model.experts.is_none() {
            kinds.push(("gateUp", in_each(&|layer| self.column_parallel(layer.gate_up, tokens))?));
            kinds.push(("down", in_each(&|layer| self.row_parallel(layer.down))?));
        }
        Ok(kinds)
    }

    fn product(&self, input: Tensor, weights: Tensor, output: Tensor) -> MatMul {
        MatMul { input, weights, dequantized: weights.dequantize_buffer(self.layout.workspace.widened), output }
    }
}
