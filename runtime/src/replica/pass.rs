//! The model's forward pass, written once for every device.
//!
//! It only issues ops, and depends only on the step's shape, so a GPU can record it and replay it.

use shardwright_kernels::Element::{F32, Half};
use shardwright_kernels::{Activate, Attend, Device, Embed, KvCache, MatMul, Norm, Op, Result, Rotate, Tensor};
use shardwright_planner::{LayerWeights, Matrix, ModelConfig, Plan, RankLayout, Region};

use super::inputs::{Inputs, Shape, sampling};

pub struct Pass<'a> {
    device: &'a mut dyn Device,
    model: &'a ModelConfig,
    layout: &'a RankLayout,
    kv_blocks: usize,
    shape: Shape,
    inputs: Inputs,
    residual: Tensor,
    residual_is_empty: bool,
}

impl<'a> Pass<'a> {
    pub fn new(device: &'a mut dyn Device, plan: &'a Plan, rank: usize, shape: Shape) -> Result<Self> {
        let (model, layout, kv_blocks) = (plan.model(), &plan.ranks()[rank], plan.kv_blocks() as usize);
        let inputs = Inputs::place(layout, shape)?;
        let residual = Tensor::new(layout.workspace.residual, shape.tokens, model.hidden as usize, F32)?;
        Ok(Self { device, model, layout, kv_blocks, shape, inputs, residual, residual_is_empty: true })
    }

    /// Each sublayer takes the update that the one before it made, adds it to the residual, and makes the next.
    pub fn run(mut self, after_each_layer: impl Fn()) -> Result<()> {
        let weights = &self.layout.weights;
        let mut update = self.embed()?;
        for layer in 0..self.model.layers {
            update = self.attention(update, layer, &weights.layer(layer))?;
            update = self.mlp(update, &weights.layer(layer))?;
            after_each_layer();
        }
        if self.shape.draws > 0 {
            self.project(update, weights.final_norm, weights.head, Some(self.inputs.sampled_rows))?;
            self.device.run(Op::Sample(sampling(self.layout, self.shape.draws)?))?;
        }
        Ok(())
    }

    fn embed(&mut self) -> Result<Tensor> {
        let (table, first_token) = (self.weights(self.layout.weights.embedding)?, self.layout.shard.vocab.start as u32);
        let output = Tensor::new(self.layout.workspace.partial, self.shape.tokens, table.columns, F32)?;
        self.device.run(Op::Embed(Embed { tokens: self.inputs.tokens, table, first_token, output }))?;
        self.device.all_reduce(output, self.layout.workspace.exchange)
    }

    fn attention(&mut self, update: Tensor, layer: u64, weights: &LayerWeights) -> Result<Tensor> {
        let (cache, workspace) = (self.cache(layer)?, &self.layout.workspace);
        let qkv = self.project(update, weights.attention_norm, weights.qkv, None)?;
        let frequencies = Tensor::new(workspace.frequencies, 1, cache.head_dim / 2, F32)?;
        self.device.run(Op::Rotate(Rotate { qkv, frequencies, cache }))?;

        let (scale, decoding) = ((cache.head_dim as f32).sqrt().recip(), self.shape.decoding);
        let scratch = Tensor::new(workspace.attention, 1, workspace.attention.bytes as usize / F32.bytes(), F32)?;
        let output = self.operand(workspace.mixed, qkv.rows, weights.attention_output)?;
        self.device.run(Op::Attend(Attend { qkv, cache, scale, window: None, decoding, scratch, output }))?;
        self.project_back(output, weights.attention_output)
    }

    fn mlp(&mut self, update: Tensor, weights: &LayerWeights) -> Result<Tensor> {
        let gate_up = self.project(update, weights.mlp_norm, weights.gate_up, None)?;
        let output = self.operand(self.layout.workspace.mixed, gate_up.rows, weights.down)?;
        self.device.run(Op::Activate(Activate { gate_up, output }))?;
        self.project_back(output, weights.down)
    }

    /// Opens a sublayer: normalises the residual, and multiplies it by this rank's rows of `matrix`.
    fn project(&mut self, update: Tensor, norm: Matrix, matrix: Matrix, rows: Option<Tensor>) -> Result<Tensor> {
        let (residual, workspace) = (self.residual, &self.layout.workspace);
        let output = self.operand(workspace.normed, rows.map_or(residual.rows, Tensor::count), matrix)?;
        let (weight, epsilon) = (self.weights(norm)?, self.model.norm_epsilon);
        let starts_residual = std::mem::take(&mut self.residual_is_empty);
        self.device.run(Op::Norm(Norm { residual, update, starts_residual, rows, weight, epsilon, output }))?;
        let product = self.matmul(output, matrix, workspace.projected)?;
        self.device.run(Op::MatMul(product)).map(|()| product.output)
    }

    /// Closes a sublayer: multiplies by this rank's columns of `matrix`, and sums over the ranks.
    fn project_back(&mut self, input: Tensor, matrix: Matrix) -> Result<Tensor> {
        let product = self.matmul(input, matrix, self.layout.workspace.partial)?;
        self.device.run(Op::MatMul(product))?;
        self.device.all_reduce(product.output, self.layout.workspace.exchange)
    }

    fn matmul(&self, input: Tensor, matrix: Matrix, into: Region) -> Result<MatMul> {
        let weights = self.weights(matrix)?;
        Ok(MatMul { input, weights, output: Tensor::new(into, input.rows, weights.rows, F32)? })
    }

    fn weights(&self, matrix: Matrix) -> Result<Tensor> {
        Tensor::weights(matrix, self.model.dtype)
    }

    /// Rows that `matrix` can multiply.
    fn operand(&self, region: Region, rows: usize, matrix: Matrix) -> Result<Tensor> {
        Tensor::new(region, rows, matrix.columns as usize, self.device.operand())
    }

    fn cache(&self, layer: u64) -> Result<KvCache> {
        let (kv_heads, head_dim) = (self.layout.shard.kv_heads.clone().count(), self.model.head_dim as usize);
        let block = KvCache::block_elements(kv_heads, head_dim);
        let blocks = Tensor::new(self.layout.kv_cache(layer), self.kv_blocks, block, Half(self.model.dtype))?;
        let Inputs { positions, table_starts, tables, .. } = self.inputs;
        Ok(KvCache { blocks, kv_heads, head_dim, positions, table_starts, tables })
    }
}
