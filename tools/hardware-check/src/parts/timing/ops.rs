//! The ops of a step, as the server's forward pass issues them.

use anyhow::Result;
use shardwright_kernels::Element::{F32, Half, U32};
use shardwright_kernels::{
    ActAndMul, ExpertMatMul, FusedAddRmsNorm, GatheredSamples, KvCache, MatMul, MoeSum, Op, PagedAttention, RmsNorm,
    RopeAndCache, Routing, Sample, SampleRequest, SampleResult, SplitKv, Tensor, TopLogits, TopP, TopkSoftmax,
};
use shardwright_planner::{Experts, LayerWeights, Matrix, Plan, ROUTING_LISTS, RankLayout, Region};

use crate::workload::ATTENTION;

const TOP_TOKENS: usize = 50;
/// The name of the norm between a layer's attention and its MLP.
pub const MLP_NORM: &str = "MLP's norm";

pub type Named = (&'static str, Op);

#[derive(Clone, Copy)]
pub struct Ops<'a> {
    pub plan: &'a Plan,
    pub tokens: usize,
    pub sequences: usize,
    pub split: Option<SplitKv>,
}

impl<'a> Ops<'a> {
    pub fn layer(self, layer: u64) -> Result<Vec<Named>> {
        let (model, workspace, weights) =
            (self.plan.model(), &self.layout().workspace, self.layout().weights.layer(layer));
        let (qkv, out) =
            (self.column_parallel(weights.qkv, self.tokens)?, self.row_parallel(weights.attention_output)?);
        let rms = |matrix: Matrix| {
            matrix.tensor(model.dtype).map(|weight| RmsNorm { weight, offset: 0.0, epsilon: model.norm_epsilon })
        };
        let norm = FusedAddRmsNorm {
            residual: Tensor::new(workspace.residual, self.tokens, out.output.columns, F32)?,
            update: out.output,
            update_scale: 1.0,
            update_norm: None,
            starts_residual: false,
            rows: None,
            norm: rms(weights.attention_norm)?,
            output: qkv.input,
        };
        let cache = self.cache(layer)?;
        let frequencies = Tensor::new(workspace.frequencies, 1, cache.head_dim / 2, F32)?;
        let rotate = RopeAndCache { qkv: qkv.output, bias: None, qk_norm: None, frequencies, magnitude: 1.0, cache };
        let attend = PagedAttention {
            qkv: qkv.output,
            cache,
            scale: model.attention_scale,
            window: None,
            split: self.split,
            output_scale: 1.0,
            output: out.input,
        };
        let attention = vec![
            ("norm", Op::FusedAddRmsNorm(norm)),
            ("QKV", Op::MatMul(qkv)),
            ("RoPE", Op::RopeAndCache(rotate)),
            (ATTENTION, Op::PagedAttention(attend)),
            ("output", Op::MatMul(out)),
            (MLP_NORM, Op::FusedAddRmsNorm(FusedAddRmsNorm { norm: rms(weights.mlp_norm)?, ..norm })),
        ];
        let mlp = match model.experts.zip(weights.router) {
            Some((experts, router)) => self.mixture(experts, router, weights)?,
            None => self.dense_mlp(weights)?,
        };
        Ok([attention, mlp].concat())
    }

    pub fn head(self) -> Result<MatMul> {
        self.column_parallel(self.layout().weights.head, self.sequences)
    }

    pub fn top(self) -> Result<Op> {
        let output = Tensor::new(self.layout().workspace.mixed, self.sequences, 2 * TOP_TOKENS, U32)?;
        Ok(Op::TopLogits(TopLogits { logits: self.head()?.output, first_token: 0, output }))
    }

    /// The first draw, and all the rounds of top-p that a queued step launches.
    pub fn drawing(self, top_p: f32) -> Result<Vec<Op>> {
        let (workspace, logits) = (&self.layout().workspace, self.head()?.output);
        let parts = Sample::parts(logits.columns);
        let words = self.sequences * parts * size_of::<SampleResult>() / U32.bytes();
        let draws = GatheredSamples { results: Tensor::new(workspace.sample_results, 1, words, U32)?, parts };
        let requests = Tensor::records::<SampleRequest>(workspace.sample_requests, self.sequences)?;
        let sample =
            Op::Sample(Sample { logits, first_token: 0, requests, results: draws.of_rank(0, self.sequences)? });
        let round = [sample, Op::TopP(TopP { requests, draws })];
        Ok(if top_p < 1.0 { round.repeat(1 + TopP::redraws(top_p, logits.columns)) } else { vec![sample] })
    }

    fn dense_mlp(self, weights: LayerWeights) -> Result<Vec<Named>> {
        let (gate_up, down) = (self.column_parallel(weights.gate_up, self.tokens)?, self.row_parallel(weights.down)?);
        let activate = Op::ActAndMul(self.activate(gate_up.output)?);
        Ok(vec![("gate, up", Op::MatMul(gate_up)), ("activation", activate), ("down", Op::MatMul(down))])
    }

    fn mixture(self, experts: Experts, router: Matrix, weights: LayerWeights) -> Result<Vec<Named>> {
        let (workspace, scoring) = (&self.layout().workspace, self.column_parallel(router, self.tokens)?);
        let shares = Tensor::new(workspace.shares, self.tokens, experts.chosen as usize, F32)?;
        let lists = Tensor::new(workspace.routing, ROUTING_LISTS as usize, shares.count(), U32)?;
        let routing = Routing { experts: experts.count as usize, topk_weights: shares, lists };
        let output = Tensor::new(workspace.partial, self.tokens, scoring.input.columns, F32)?;
        let product = |input, gather_into, matrix: Matrix| -> Result<ExpertMatMul> {
            let weights = matrix.tensor(self.plan.model().dtype)?;
            let output = Tensor::new(workspace.projected, routing.choices(), weights.rows / routing.experts, F32)?;
            Ok(ExpertMatMul { input, gather_into, weights, routing, output })
        };
        let gate_up = product(scoring.input, Some(output), weights.gate_up)?;
        let activate = self.activate(gate_up.output)?;
        let down = product(activate.output, None, weights.down)?;
        Ok(vec![
            ("router", Op::MatMul(scoring)),
            (
                "routing",
                Op::TopkSoftmax(TopkSoftmax { scores: scoring.output, renormalises: experts.renormalises, routing }),
            ),
            ("gate, up", Op::ExpertMatMul(gate_up)),
            ("activation", Op::ActAndMul(activate)),
            ("down", Op::ExpertMatMul(down)),
            ("combining", Op::MoeSum(MoeSum { rows: down.output, routing, output })),
        ])
    }

    fn activate(self, gate_up: Tensor) -> Result<ActAndMul> {
        let model = self.plan.model();
        let output = Tensor::new(self.layout().workspace.mixed, gate_up.rows, gate_up.columns / 2, Half(model.dtype))?;
        Ok(ActAndMul { gate_up, activation: model.activation, output_scale: 1.0, output })
    }

    fn column_parallel(self, matrix: Matrix, rows: usize) -> Result<MatMul> {
        self.product(rows, self.layout().workspace.normed, matrix, self.layout().workspace.projected)
    }

    fn row_parallel(self, matrix: Matrix) -> Result<MatMul> {
        self.product(self.tokens, self.layout().workspace.mixed, matrix, self.layout().workspace.partial)
    }

    fn product(self, rows: usize, from: Region, matrix: Matrix, to: Region) -> Result<MatMul> {
        let weights = matrix.tensor(self.plan.model().dtype)?;
        let input = Tensor::new(from, rows, weights.columns, weights.element)?;
        let dequantized = weights.dequantize_buffer(self.layout().workspace.widened);
        Ok(MatMul { dequantized, ..MatMul::new(input, weights, Tensor::new(to, rows, weights.rows, F32)?) })
    }

    fn cache(self, layer: u64) -> Result<KvCache> {
        let (model, inputs, rows) = (self.plan.model(), self.layout().workspace.inputs, self.tokens);
        let (kv_heads, head_dim) = (model.kv_heads as usize, model.head_dim as usize);
        let words = Tensor::new(inputs, 1, inputs.bytes as usize / U32.bytes(), U32)?;
        let (count, size) = (self.plan.kv_blocks() as usize, KvCache::block_elements(kv_heads, head_dim));
        Ok(KvCache {
            blocks: Tensor::new(self.layout().kv_cache(layer), count, size, model.precision().kv_cache_element())?,
            kv_heads,
            head_dim,
            positions: words.slice(0..rows)?,
            table_starts: words.slice(rows..2 * rows)?,
            tables: words.slice(2 * rows..words.count())?,
        })
    }

    fn layout(self) -> &'a RankLayout {
        &self.plan.ranks()[0]
    }
}
