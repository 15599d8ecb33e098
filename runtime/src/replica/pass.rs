//! The model's forward pass, written once for every device.
//!
//! It only issues ops, and depends only on where the step's lists lie, so a GPU can record it and replay it.

use shardwright_kernels::Element::{F32, U32};
use shardwright_kernels::{
    ActAndMul, Device, Embedding, ExpertMatMul, FusedAddRmsNorm, KvCache, MatMul, MoeSum, Op, PagedAttention, Result,
    RmsNorm, RopeAndCache, Routing, Tensor, TopkSoftmax,
};
use shardwright_planner::{Experts, LayerWeights, Matrix, ModelConfig, Plan, ROUTING_LISTS, RankLayout, Region};

use super::inputs::{Inputs, Shape};
use super::linear::Linear;
use super::sampler::Sampler;

pub struct Pass<'a> {
    device: &'a mut dyn Device,
    model: &'a ModelConfig,
    layout: &'a RankLayout,
    kv_blocks: usize,
    context: u64,
    shape: Shape,
    inputs: Inputs,
    linear: Linear<'a>,
    sampler: Sampler,
    is_queued: bool,
    headroom: f32,
    residual: Tensor,
    residual_is_empty: bool,
}

/// What a sublayer adds to the residual.
struct Update {
    /// Summed over the ranks, but perhaps still in parts.
    values: Tensor,
    /// They are too small by this factor.
    scale: f32,
    norm: Option<Matrix>,
}

impl<'a> Pass<'a> {
    /// If `is_queued`, it may take tokens from the last step's draws, and leaves its own draws on every rank.
    pub fn new(
        device: &'a mut dyn Device,
        plan: &'a Plan,
        rank: usize,
        inputs: Inputs,
        is_queued: bool,
    ) -> Result<Self> {
        let (model, layout, shape) = (plan.model(), &plan.ranks()[rank], inputs.shape);
        Ok(Self {
            model,
            layout,
            kv_blocks: plan.kv_blocks() as usize,
            context: plan.max_context_tokens(),
            shape,
            inputs,
            linear: Linear::new(device, plan, rank, shape)?,
            sampler: Sampler::new(plan, rank, shape.draws)?,
            is_queued,
            residual: Tensor::new(layout.workspace.residual, shape.tokens, model.hidden as usize, F32)?,
            residual_is_empty: true,
            headroom: device.precision().overflow_scale(),
            device,
        })
    }

    /// A sublayer's residual add is fused into the norm that opens the next one.
    pub fn run(mut self, after_each_layer: impl Fn()) -> Result<()> {
        let weights = &self.layout.weights;
        let mut update = self.embed()?;
        for layer in 0..self.model.layers {
            update = self.attention(update, layer, &weights.layer(layer))?;
            update = self.mlp(update, &weights.layer(layer))?;
            after_each_layer();
        }
        if let Some(head) = self.linear.head()? {
            self.normalise(update, weights.final_norm, Some(self.inputs.sampled_rows))?;
            self.multiply(head)?;
            self.sampler.draw(self.device, self.is_queued)?;
        }
        Ok(())
    }

    fn embed(&mut self) -> Result<Update> {
        let (table, first_token) = (self.weights(self.layout.weights.embedding)?, self.layout.shard.vocab.start as u32);
        let (tokens, scale, output) = (self.inputs.tokens, self.model.embedding_scale, self.linear.partial);
        let op = Embedding { tokens, table, first_token, scale, output };
        self.device.run(if self.is_queued {
            Op::EmbeddingOfSampled(op, self.sampler.draws)
        } else {
            Op::Embedding(op)
        })?;
        Ok(Update { scale: 1.0, ..self.sum_over_ranks(None)? })
    }

    fn attention(&mut self, update: Update, layer: u64, weights: &LayerWeights) -> Result<Update> {
        let (cache, workspace, sliding) = (self.cache(layer)?, &self.layout.workspace, self.model.sliding_at(layer));
        self.normalise(update, weights.attention_norm, None)?;
        let qkv = self.multiply(self.linear.column_parallel(weights.qkv, self.shape.tokens)?)?;

        let (rope, table) = sliding.map_or((&self.model.rope, workspace.frequencies), |sliding| {
            (&sliding.rope, workspace.sliding_frequencies)
        });
        self.device.run(Op::RopeAndCache(RopeAndCache {
            qkv,
            bias: weights.qkv_bias.map(|bias| self.weights(bias)).transpose()?,
            qk_norm: weights.head_norms.map(|norms| self.rms(norms)).transpose()?,
            frequencies: Tensor::new(table, 1, rope.frequencies(self.context).len(), F32)?,
            magnitude: rope.magnitude,
            cache,
        }))?;

        let projection = self.linear.row_parallel(weights.attention_output)?;
        self.device.run(Op::PagedAttention(PagedAttention {
            qkv,
            cache,
            scale: self.model.attention_scale,
            window: sliding.map(|sliding| sliding.window),
            split: self.inputs.splits.get(usize::from(sliding.is_some())).copied(),
            output_scale: self.headroom.recip(),
            output: projection.input,
        }))?;
        self.multiply(projection)?;
        self.sum_over_ranks(weights.attention_update_norm)
    }

    fn mlp(&mut self, update: Update, weights: &LayerWeights) -> Result<Update> {
        self.normalise(update, weights.mlp_norm, None)?;
        if let Some((experts, router)) = self.model.experts.zip(weights.router) {
            self.mixture(experts, router, weights)?;
        } else {
            let gate_up = self.multiply(self.linear.column_parallel(weights.gate_up, self.shape.tokens)?)?;
            self.activate(gate_up)?;
            self.multiply(self.linear.row_parallel(weights.down)?)?;
        }
        self.sum_over_ranks(weights.mlp_update_norm)
    }

    /// Every rank routes alike, and has a part of every expert.
    fn mixture(&mut self, experts: Experts, router: Matrix, weights: &LayerWeights) -> Result<()> {
        let (workspace, partial) = (&self.layout.workspace, self.linear.partial);
        let shares = Tensor::new(workspace.shares, self.shape.tokens, experts.chosen as usize, F32)?;
        let lists = Tensor::new(workspace.routing, ROUTING_LISTS as usize, shares.count(), U32)?;
        let routing = Routing { experts: experts.count as usize, topk_weights: shares, lists };
        let scoring = self.linear.column_parallel(router, self.shape.tokens)?;
        let scores = self.multiply(scoring)?;
        self.device.run(Op::TopkSoftmax(TopkSoftmax { scores, renormalises: experts.renormalises, routing }))?;

        let scratch = Tensor::new(workspace.partial, partial.rows, partial.columns, F32)?;
        let gate_up = self.multiply_by_experts(scoring.input, Some(scratch), weights.gate_up, routing)?;
        let activated = self.activate(gate_up)?;
        let rows = self.multiply_by_experts(activated, None, weights.down, routing)?;
        self.device.run(Op::MoeSum(MoeSum { rows, routing, output: partial }))
    }

    /// Opens a sublayer: adds the last one's update to the residual, and leaves the norm of that in `normed`.
    fn normalise(&mut self, update: Update, norm: Matrix, rows: Option<Tensor>) -> Result<()> {
        let (residual, normed) = (self.residual, self.layout.workspace.normed);
        let op = FusedAddRmsNorm {
            residual,
            update: update.values,
            update_scale: update.scale,
            update_norm: update.norm.map(|norm| self.rms(norm)).transpose()?,
            starts_residual: std::mem::take(&mut self.residual_is_empty),
            rows,
            norm: self.rms(norm)?,
            output: self.operand(normed, rows.map_or(residual.rows, Tensor::count), residual.columns)?,
        };
        self.device.run(Op::FusedAddRmsNorm(op))
    }

    /// Closes a sublayer that has left this rank's share of its output in `partial`.
    fn sum_over_ranks(&mut self, norm: Option<Matrix>) -> Result<Update> {
        Ok(Update {
            values: self.device.all_reduce(self.linear.partial, self.layout.workspace.exchange)?,
            scale: self.headroom,
            norm,
        })
    }

    fn activate(&mut self, gate_up: Tensor) -> Result<Tensor> {
        let output = self.operand(self.layout.workspace.mixed, gate_up.rows, gate_up.columns / 2)?;
        self.device
            .run(Op::ActAndMul(ActAndMul {
                gate_up,
                activation: self.model.activation,
                output_scale: self.headroom.recip(),
                output,
            }))
            .map(|()| output)
    }

    fn multiply(&mut self, product: MatMul) -> Result<Tensor> {
        self.device.run(Op::MatMul(product)).map(|()| product.output)
    }

    fn multiply_by_experts(
        &mut self,
        input: Tensor,
        gather_into: Option<Tensor>,
        matrix: Matrix,
        routing: Routing,
    ) -> Result<Tensor> {
        let (weights, projected) = (self.weights(matrix)?, self.layout.workspace.projected);
        let output = Tensor::new(projected, routing.choices(), weights.rows / routing.experts, F32)?;
        let op = ExpertMatMul { input, gather_into, weights, routing, output };
        self.device.run(Op::ExpertMatMul(op)).map(|()| output)
    }

    fn rms(&self, weight: Matrix) -> Result<RmsNorm> {
        Ok(RmsNorm { weight: self.weights(weight)?, offset: self.model.norm_offset, epsilon: self.model.norm_epsilon })
    }

    fn weights(&self, matrix: Matrix) -> Result<Tensor> {
        matrix.tensor(self.model.dtype)
    }

    fn operand(&self, region: Region, rows: usize, columns: usize) -> Result<Tensor> {
        Tensor::new(region, rows, columns, self.device.activation_dtype())
    }

    fn cache(&self, layer: u64) -> Result<KvCache> {
        let (kv_heads, head_dim) = (self.layout.shard.kv_heads.clone().count(), self.model.head_dim as usize);
        let block = KvCache::block_elements(kv_heads, head_dim);
        let blocks = Tensor::new(
            self.layout.kv_cache(layer),
            self.kv_blocks,
            block,
            self.device.precision().kv_cache_element(),
        )?;
        let Inputs { positions, table_starts, tables, .. } = self.inputs;
        Ok(KvCache { blocks, kv_heads, head_dim, positions, table_starts, tables })
    }
}
