//! The model's forward pass, written once for every device.

use anyhow::Result;
use bytemuck::Zeroable;
use shardwright_kernels::Element::{F32, Half, U32};
use shardwright_kernels::{
    Activate, Attend, Device, Embed, KvCache, MatMul, Norm, Op, Rotate, Sample, SampleRequest, SampleResult, Tensor,
};
use shardwright_planner::{LayerWeights, Matrix, ModelConfig, Plan, RankLayout, Region};

use super::{Rank, Step};

impl Rank {
    /// Returns this rank's draw for each of the step's sampled rows.
    pub fn forward(&mut self, step: &Step) -> Result<Vec<SampleResult>> {
        let mut pass = Pass::new(self.backend.device(), &self.plan, self.index, step)?;
        pass.embed()?;
        for layer in 0..pass.model.layers {
            let weights = pass.layout.weights.layer(layer);
            pass.attention(layer, &weights)?;
            pass.mlp(&weights)?;
            self.pulse.beat();
        }
        if step.draws.is_empty() {
            return Ok(Vec::new());
        }
        pass.logits()?;
        self.draw(&step.draws)
    }

    /// Draws from the logits that the last pass left.
    pub fn draw(&mut self, wanted: &[SampleRequest]) -> Result<Vec<SampleResult>> {
        let (RankLayout { workspace, weights, shard, .. }, device) =
            (&self.plan.ranks()[self.index], self.backend.device());
        let records = |region| Tensor::new(region, wanted.len(), size_of::<SampleRequest>() / 4, U32);
        let (requests, results) = (records(workspace.sample_requests)?, records(workspace.sample_results)?);
        let logits = Tensor::new(workspace.projected, wanted.len(), weights.head.rows as usize, F32)?;

        device.write(requests.offset, bytemuck::cast_slice(wanted))?;
        device.run(Op::Sample(Sample { logits, first_token: shard.vocab.start as u32, requests, results }))?;
        let mut found = vec![SampleResult::zeroed(); wanted.len()];
        device.read(results.offset, bytemuck::cast_slice_mut(&mut found))?;
        Ok(found)
    }
}

struct Pass<'a> {
    device: &'a mut dyn Device,
    model: &'a ModelConfig,
    layout: &'a RankLayout,
    kv_blocks: usize,
    inputs: Inputs,
    residual: Tensor,
    /// The last sublayer's output, which the next norm adds to the residual.
    update: Option<Tensor>,
}

/// The step's lists, on the device.
struct Inputs {
    tokens: Tensor,
    positions: Tensor,
    table_starts: Tensor,
    tables: Tensor,
    sampled_rows: Tensor,
}

impl Inputs {
    fn upload(device: &mut dyn Device, region: Region, step: &Step) -> Result<Self> {
        let lists =
            [&step.tokens, &step.positions, &step.table_starts, &step.tables, &step.sampled_rows].map(Vec::as_slice);
        let words = lists.concat();
        let all = Tensor::new(region, 1, words.len(), U32)?;
        device.write(all.offset, bytemuck::cast_slice(&words))?;
        let list = |index: usize| {
            let start: usize = lists[..index].iter().map(|list| list.len()).sum();
            all.slice(start..start + lists[index].len())
        };
        Ok(Self {
            tokens: list(0)?,
            positions: list(1)?,
            table_starts: list(2)?,
            tables: list(3)?,
            sampled_rows: list(4)?,
        })
    }
}

impl<'a> Pass<'a> {
    fn new(device: &'a mut dyn Device, plan: &'a Plan, rank: usize, step: &Step) -> Result<Self> {
        let (model, layout) = (plan.model(), &plan.ranks()[rank]);
        let inputs = Inputs::upload(device, layout.workspace.inputs, step)?;
        let residual = Tensor::new(layout.workspace.residual, step.tokens.len(), model.hidden as usize, F32)?;
        Ok(Self { device, model, layout, kv_blocks: plan.kv_blocks() as usize, inputs, residual, update: None })
    }

    fn embed(&mut self) -> Result<()> {
        let (table, first_token) = (self.weights(self.layout.weights.embedding)?, self.layout.shard.vocab.start as u32);
        self.device.run(Op::Embed(Embed { tokens: self.inputs.tokens, table, first_token, output: self.residual }))?;
        Ok(self.device.all_reduce(self.residual, self.layout.workspace.exchange)?)
    }

    fn attention(&mut self, layer: u64, weights: &LayerWeights) -> Result<()> {
        let cache = self.cache(layer)?;
        let frequencies = Tensor::new(self.layout.workspace.frequencies, 1, cache.head_dim / 2, F32)?;
        let qkv = self.project(weights.attention_norm, weights.qkv, None)?;
        self.device.run(Op::Rotate(Rotate { qkv, frequencies, cache }))?;
        let output = self.input_of(weights.attention_output)?;
        self.device.run(Op::Attend(Attend { qkv, cache, scale: (cache.head_dim as f32).sqrt().recip(), output }))?;
        self.project_back(output, weights.attention_output)
    }

    fn mlp(&mut self, weights: &LayerWeights) -> Result<()> {
        let gate_up = self.project(weights.mlp_norm, weights.gate_up, None)?;
        let output = self.input_of(weights.down)?;
        self.device.run(Op::Activate(Activate { gate_up, output }))?;
        self.project_back(output, weights.down)
    }

    fn logits(&mut self) -> Result<Tensor> {
        self.project(self.layout.weights.final_norm, self.layout.weights.head, Some(self.inputs.sampled_rows))
    }

    /// Opens a sublayer: normalises the residual, and multiplies it by this rank's rows of `matrix`.
    fn project(&mut self, norm: Matrix, matrix: Matrix, rows: Option<Tensor>) -> Result<Tensor> {
        let (residual, update, workspace) = (self.residual, self.update, &self.layout.workspace);
        let count = rows.map_or(residual.rows, Tensor::count);
        let normed = Tensor::new(workspace.normed, count, residual.columns, self.device.operand())?;
        let (weight, epsilon) = (self.weights(norm)?, self.model.norm_epsilon);
        self.device.run(Op::Norm(Norm { residual, update, rows, weight, epsilon, output: normed }))?;
        self.multiply(normed, matrix, workspace.projected)
    }

    /// Closes a sublayer: multiplies by this rank's columns of `matrix`, and sums over the ranks.
    fn project_back(&mut self, input: Tensor, matrix: Matrix) -> Result<()> {
        let partial = self.multiply(input, matrix, self.layout.workspace.partial)?;
        self.device.all_reduce(partial, self.layout.workspace.exchange)?;
        self.update = Some(partial);
        Ok(())
    }

    fn multiply(&mut self, input: Tensor, matrix: Matrix, into: Region) -> Result<Tensor> {
        let weights = self.weights(matrix)?;
        let output = Tensor::new(into, input.rows, weights.rows, F32)?;
        self.device.run(Op::MatMul(MatMul { input, weights, output }))?;
        Ok(output)
    }

    fn weights(&self, matrix: Matrix) -> Result<Tensor> {
        Ok(Tensor::weights(matrix, self.model.dtype)?)
    }

    fn input_of(&self, matrix: Matrix) -> Result<Tensor> {
        Ok(Tensor::new(
            self.layout.workspace.mixed,
            self.residual.rows,
            matrix.columns as usize,
            self.device.operand(),
        )?)
    }

    fn cache(&self, layer: u64) -> Result<KvCache> {
        let (kv_heads, head_dim) = (self.layout.shard.kv_heads.clone().count(), self.model.head_dim as usize);
        let block = KvCache::block_elements(kv_heads, head_dim);
        let blocks = Tensor::new(self.layout.kv_cache(layer), self.kv_blocks, block, Half(self.model.dtype))?;
        let Inputs { positions, table_starts, tables, .. } = self.inputs;
        Ok(KvCache { blocks, kv_heads, head_dim, positions, table_starts, tables })
    }
}
