//! The forward pass: lowers a model's layers to one rank's list of ops, for every model and device.
//!
//! Tensor parallelism is Megatron's. A sublayer starts with a column-parallel product and ends with a row-parallel
//! one, whose partial outputs an all-reduce sums. The residual add is fused into the next sublayer's norm.
//!
//! The list depends on a step's shape and not on its tokens, so a GPU can record it as a graph and replay it.

use std::num::NonZeroU32;

use shardwright_ops::Element::{F32, U32};
use shardwright_ops::{
    ActAndMul, Bytes, Dtype, Element, Embedding, ExpertMatMul, FusedAddRmsNorm, KvCache, MatMul, MoeSum, Op,
    PagedAttention, ROUTING_LISTS, Region, Result, RopeAndCache, Routing, SplitKv, Tensor, TopkSoftmax,
};

use super::rank::{BatchShape, Inputs, RankLayout};
use super::workspace::{Buffer, Views};
use crate::parameter::Parameter;
use crate::spec::{Attention, Experts, Ffn, LayerSpec, Mixer, Mlp, RmsNorm};

/// From this size, an all-reduce's time goes in moving bytes rather than in waiting, so it sums at 16 bits.
const LEAST_TOKENS_SUMMED_AT_16_BITS: usize = 64;
/// Split-KV attention has room for about this many partial results, which fills the largest GPU a few times over.
const SPLIT_KV_PARTIALS: u64 = 2048;
/// NVIDIA's recommendation for Hopper, the largest of any architecture.
const CUBLAS_WORKSPACE: Bytes = Bytes::mib(32);
/// A larger matrix is dequantised a part at a time, each still large enough to fill a GPU.
const MOST_DEQUANTIZED: Bytes = Bytes::mib(128);

/// One entry of a lowered pass.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    /// None before the first layer and after the last.
    pub layer: Option<usize>,
    pub role: Role,
    pub action: Action,
}

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly all are ops")]
pub enum Action {
    Run(Op),
    AllReduce { values: Tensor, exchange: Region },
    AllGather(Tensor),
}

/// What an instruction is for, by the names that transformers and vLLM give the modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    EmbedTokens,
    InputNorm,
    QkvProj,
    RotaryEmb,
    Attention,
    OProj,
    PreFfnNorm,
    Router,
    SelectExperts,
    GateUpProj,
    ActFn,
    DownProj,
    MoeSum,
    AllReduce,
    FinalNorm,
    LmHead,
    Sampler,
}

impl Instruction {
    pub fn matmul(&self) -> Option<MatMul> {
        if let Action::Run(Op::MatMul(product)) = self.action { Some(product) } else { None }
    }
}

/// What the lowering needs to know of one step, and of the device that will run it.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub shape: BatchShape,
    /// The work lists for each of [`RankLayout::attention_windows`], if the device uses any.
    pub split_kv: &'a [SplitKv],
    /// The step may take its tokens from the last step's samples, and leaves its own on every rank.
    pub is_async: bool,
    /// As [`Device::all_reduce_output`](shardwright_ops::Device::all_reduce_output).
    pub all_reduce_output: &'a dyn Fn(Tensor, Region) -> Tensor,
}

impl Pass<'_> {
    /// For ops that will not be run as a whole.
    fn of_shape(shape: BatchShape) -> Self {
        Self { shape, split_kv: &[], is_async: false, all_reduce_output: &|values, _| values }
    }
}

impl RankLayout {
    /// The ops of one step, in order. Fails if the step is larger than the plan allows.
    pub fn lower(&self, pass: Pass) -> Result<Vec<Instruction>> {
        self.lower_layers(pass, 0..self.model.spec.layers.count())
    }

    /// For a look at the ops of every layer: to time them, or to choose how they run.
    pub fn lower_to_inspect(&self, shape: BatchShape) -> Result<Vec<Instruction>> {
        self.lower(Pass::of_shape(shape))
    }

    /// The same, with only the first layer of each kind. That has every shape of op.
    pub fn lower_each_kind_of_layer(&self, shape: BatchShape) -> Result<Vec<Instruction>> {
        self.lower_layers(Pass::of_shape(shape), self.model.spec.layers.first_of_each_kind())
    }

    fn lower_layers(&self, pass: Pass, layers: impl Iterator<Item = usize>) -> Result<Vec<Instruction>> {
        let is_narrow = self.shard.world_size > 1 && pass.shape.tokens >= LEAST_TOKENS_SUMMED_AT_16_BITS;
        let mut lowering = Lowering::new(self, pass, if is_narrow { self.activations() } else { F32 });
        lowering.model(layers);
        lowering.views.check().map(|()| lowering.instructions)
    }

    /// Each distinct window of the layers' attention. None stands for the whole context.
    pub fn attention_windows(&self) -> Vec<Option<NonZeroU32>> {
        let mut windows =
            Vec::from_iter(self.model.spec.layers.kinds.iter().map(|kind| kind.attention().sliding_window));
        windows.sort();
        windows.dedup();
        windows
    }
}

/// Notes what the largest step needs of each buffer. Layers of one kind need the same, and f32 sums need the most.
pub(super) fn lower_largest_step(layout: &RankLayout) -> Views<'_> {
    let shape =
        BatchShape { tokens: layout.limits.tokens as usize, decodes: 0, logits: layout.limits.sequences as usize };
    let mut lowering = Lowering::new(layout, Pass::of_shape(shape), F32);
    lowering.model(layout.model.spec.layers.first_of_each_kind());
    lowering.views
}

struct Lowering<'a> {
    layout: &'a RankLayout,
    pass: Pass<'a>,
    views: Views<'a>,
    inputs: Inputs,
    /// `[tokens, hidden]`: this rank's share of a sublayer's output.
    partial: Tensor,
    layer: Option<usize>,
    instructions: Vec<Instruction>,
}

/// A sublayer's output, which the next norm adds to the residual.
struct Update {
    /// `[tokens, hidden]`, summed over the ranks; or each rank's share, stacked.
    values: Tensor,
    /// Undoes the [overflow scale](shardwright_ops::Precision::overflow_scale).
    scale: f32,
    post_norm: Option<shardwright_ops::RmsNorm>,
    starts_residual: bool,
}

impl<'a> Lowering<'a> {
    fn new(layout: &'a RankLayout, pass: Pass<'a>, summed_as: Element) -> Self {
        let views = layout.workspace.views();
        Self {
            layout,
            pass,
            inputs: layout.inputs_in(&views, pass.shape),
            partial: views.tensor(Buffer::Partial, pass.shape.tokens, layout.model.hidden as usize, summed_as),
            views,
            layer: None,
            instructions: Vec::new(),
        }
    }

    fn model(&mut self, layers: impl Iterator<Item = usize>) {
        let spec = &self.layout.model.spec;
        let mut update = self.embed_tokens();
        for index in layers {
            self.layer = Some(index);
            update = self.decoder_layer(index, &spec.layers.kinds[spec.layers.kind_of[index]], update);
        }
        self.layer = None;
        if self.pass.shape.logits > 0 {
            let hidden = self.norm(Role::FinalNorm, update, &spec.final_norm, Some(self.inputs.logits_indices));
            self.column_parallel(Role::LmHead, hidden, &spec.lm_head);
            self.sample();
        }
    }

    fn embed_tokens(&mut self) -> Update {
        let spec = &self.layout.model.spec;
        let op = Embedding {
            tokens: self.inputs.token_ids,
            table: self.weights(&spec.embedding),
            first_token: self.layout.shard.vocab.start as u32,
            scale: spec.embedding_scale,
            output: self.partial,
        };
        let (_, last_samples) = self.layout.sampler_in(&self.views, 0);
        let op = if self.pass.is_async { Op::EmbeddingOfSampled(op, last_samples) } else { Op::Embedding(op) };
        self.run(Role::EmbedTokens, op);
        Update { scale: 1.0, starts_residual: true, ..self.all_reduce(None) }
    }

    fn decoder_layer(&mut self, index: usize, layer: &LayerSpec, update: Update) -> Update {
        let hidden = self.norm(Role::InputNorm, update, &layer.input_norm, None);
        match &layer.mixer {
            Mixer::Attention(attention) => self.attention(index, attention, hidden),
        }
        let update = self.all_reduce(layer.post_mixer_norm.as_ref());

        let hidden = self.norm(Role::PreFfnNorm, update, &layer.pre_ffn_norm, None);
        match &layer.ffn {
            Ffn::Dense(mlp) => self.mlp(mlp, hidden),
            Ffn::Moe { router, experts, mlp } => self.moe(router, *experts, mlp, hidden),
        }
        self.all_reduce(layer.post_ffn_norm.as_ref())
    }

    /// From `hidden` to `partial`, both `[tokens, hidden]`, as are the two below.
    fn attention(&mut self, index: usize, attention: &Attention, hidden: Tensor) {
        let (layout, heads, (group, place)) = (self.layout, self.layout.heads(), self.layout.kv_spec.places[index]);
        let cache = KvCache {
            blocks: layout.kv_cache_tensor(place),
            kv_heads: heads.kv_heads,
            head_dim: heads.head_dim,
            positions: self.inputs.positions,
            table_starts: self.inputs.table_starts[group],
            tables: self.inputs.block_tables,
        };
        let qkv = self.column_parallel(Role::QkvProj, hidden, &attention.qkv_proj);
        let rope = RopeAndCache {
            qkv,
            bias: attention.qkv_bias.as_ref().map(|bias| self.weights(bias)),
            qk_norm: attention.qk_norm.as_ref().map(|norm| self.rms_norm(norm)),
            frequencies: layout.frequencies_in(&self.views, layout.model.spec.layers.kind_of[index]),
            magnitude: attention.rope.magnitude,
            cache,
        };
        self.run(Role::RotaryEmb, Op::RopeAndCache(rope));

        if layout.limits.on_gpu {
            let one_partial = Bytes(4) * (layout.model.heads / layout.model.kv_heads) * (layout.model.head_dim + 8);
            self.views.scratch(Buffer::SplitKv, one_partial * SPLIT_KV_PARTIALS);
        }
        let (window, lists) = (attention.sliding_window, self.pass.split_kv.iter().copied());
        let split = lists.zip(layout.attention_windows()).find_map(|(lists, each)| (each == window).then_some(lists));
        let output =
            self.activations(Buffer::RowParallelInput, qkv.rows, heads.kv_heads * heads.group * heads.head_dim);
        let output_scale = layout.precision().overflow_scale().recip();
        let op = PagedAttention { qkv, cache, scale: attention.scale, window, split, output_scale, output };
        self.run(Role::Attention, Op::PagedAttention(op));
        self.row_parallel(Role::OProj, output, &attention.o_proj);
    }

    fn mlp(&mut self, mlp: &Mlp, hidden: Tensor) {
        let gate_up = self.column_parallel(Role::GateUpProj, hidden, &mlp.gate_up_proj);
        let activated = self.act_and_mul(mlp, gate_up);
        self.row_parallel(Role::DownProj, activated, &mlp.down_proj);
    }

    /// Every rank routes alike, and has a part of every expert.
    fn moe(&mut self, router: &Parameter, experts: Experts, mlp: &Mlp, hidden: Tensor) {
        let topk_weights = self.views.tensor(Buffer::TopkWeights, hidden.rows, experts.chosen as usize, F32);
        let lists = self.views.tensor(Buffer::Routing, ROUTING_LISTS as usize, topk_weights.count(), U32);
        let routing = Routing { experts: experts.count as usize, topk_weights, lists };
        let scores = self.column_parallel(Role::Router, hidden, router);
        let select = TopkSoftmax { scores, renormalises: experts.renormalises, routing };
        self.run(Role::SelectExperts, Op::TopkSoftmax(select));

        let gather_into = Some(self.views.tensor(Buffer::Partial, hidden.rows, hidden.columns, F32));
        let gate_up = self.expert_matmul(Role::GateUpProj, hidden, gather_into, &mlp.gate_up_proj, routing);
        let activated = self.act_and_mul(mlp, gate_up);
        let rows = self.expert_matmul(Role::DownProj, activated, None, &mlp.down_proj, routing);
        self.run(Role::MoeSum, Op::MoeSum(MoeSum { rows, routing, output: self.partial }));
    }

    fn sample(&mut self) {
        let (sample, gathered) = self.layout.sampler_in(&self.views, self.pass.shape.logits);
        self.run(Role::Sampler, Op::Sample(sample));
        if self.pass.is_async {
            self.push(Role::Sampler, Action::AllGather(gathered.results));
        }
    }

    /// Adds `update` to the residual, and returns the norm of all its rows, or of those in `rows`.
    fn norm(&mut self, role: Role, update: Update, norm: &RmsNorm, rows: Option<Tensor>) -> Tensor {
        let residual = self.views.tensor(Buffer::Residual, self.partial.rows, self.partial.columns, F32);
        let op = FusedAddRmsNorm {
            residual,
            update: update.values,
            update_scale: update.scale,
            update_norm: update.post_norm,
            starts_residual: update.starts_residual,
            rows,
            norm: self.rms_norm(norm),
            output: self.activations(Buffer::Normed, rows.map_or(residual.rows, Tensor::count), residual.columns),
        };
        self.run(role, Op::FusedAddRmsNorm(op));
        op.output
    }

    /// The column-parallel product: `[rows, hidden]` to `[rows, this rank's outputs]`.
    fn column_parallel(&mut self, role: Role, input: Tensor, parameter: &Parameter) -> Tensor {
        let weights = self.weights(parameter);
        let output = self.views.tensor(Buffer::Projected, input.rows, weights.rows, F32);
        self.matmul(role, input, weights, output);
        output
    }

    /// The row-parallel product: `[tokens, this rank's inputs]` to `partial`, which still needs its all-reduce.
    fn row_parallel(&mut self, role: Role, input: Tensor, parameter: &Parameter) {
        self.matmul(role, input, self.weights(parameter), self.partial);
    }

    fn all_reduce(&mut self, post_norm: Option<&RmsNorm>) -> Update {
        let (values, world_size) = (self.partial, self.layout.shard.world_size);
        // Each rank's segment is rounded up to a whole element.
        let room = if world_size > 1 { (values.count() + world_size) * values.element.bytes() } else { 0 };
        let exchange = self.views.scratch(Buffer::Exchange, Bytes(room as u64));
        self.push(Role::AllReduce, Action::AllReduce { values, exchange });
        Update {
            values: (self.pass.all_reduce_output)(values, exchange),
            scale: self.layout.precision().overflow_scale(),
            post_norm: post_norm.map(|norm| self.rms_norm(norm)),
            starts_residual: false,
        }
    }

    fn act_and_mul(&mut self, mlp: &Mlp, gate_up: Tensor) -> Tensor {
        let output = self.activations(Buffer::RowParallelInput, gate_up.rows, gate_up.columns / 2);
        let output_scale = self.layout.precision().overflow_scale().recip();
        self.run(Role::ActFn, Op::ActAndMul(ActAndMul { gate_up, activation: mlp.activation, output_scale, output }));
        output
    }

    fn matmul(&mut self, role: Role, input: Tensor, weights: Tensor, output: Tensor) {
        let mut dequantized = None;
        if self.layout.limits.on_gpu {
            self.views.scratch(Buffer::Cublas, CUBLAS_WORKSPACE);
            let at_16_bits = Bytes(Dtype::BYTES) * weights.packing.map_or(0, |_| weights.count() as u64);
            dequantized =
                weights.dequantize_buffer(self.views.scratch(Buffer::Dequantized, at_16_bits.min(MOST_DEQUANTIZED)));
        }
        self.run(role, Op::MatMul(MatMul { input, weights, dequantized, output }));
    }

    /// The output has a row for each token's choice of an expert.
    fn expert_matmul(
        &mut self,
        role: Role,
        input: Tensor,
        gather_into: Option<Tensor>,
        parameter: &Parameter,
        routing: Routing,
    ) -> Tensor {
        let weights = self.weights(parameter);
        let output = self.views.tensor(Buffer::Projected, routing.choices(), weights.rows / routing.experts, F32);
        self.run(role, Op::ExpertMatMul(ExpertMatMul { input, gather_into, weights, routing, output }));
        output
    }

    fn rms_norm(&self, &RmsNorm { ref weight, offset, epsilon }: &RmsNorm) -> shardwright_ops::RmsNorm {
        shardwright_ops::RmsNorm { weight: self.weights(weight), offset, epsilon }
    }

    fn weights(&self, parameter: &Parameter) -> Tensor {
        self.layout.weights.matrix(self.layer, parameter).tensor
    }

    fn activations(&self, buffer: Buffer, rows: usize, columns: usize) -> Tensor {
        self.views.tensor(buffer, rows, columns, self.layout.activations())
    }

    fn run(&mut self, role: Role, op: Op) {
        self.push(role, Action::Run(op));
    }

    fn push(&mut self, role: Role, action: Action) {
        self.instructions.push(Instruction { layer: self.layer, role, action });
    }
}
