//! One layer: attention, cross-attention, and an MLP or a mixture of experts.

use shardwright_ops::Element::{F32, U32};
use shardwright_ops::{
    AttentionMask, Bytes, ExpertMatMul, KvCache, MoeSum, Op, PagedAttention, PositionBias, ROUTING_LISTS, RopeAndCache,
    Routing, Tensor, TopkSoftmax,
};

use super::instruction::Role;
use super::lowering::{CROSS_MASK, Lowering, NormOutput, Update, attention_masks, mask_of};
use crate::layout::weights::Scope;
use crate::layout::workspace::Buffer;
use crate::parameter::Parameter;
use crate::spec::{Attention, CrossAttention, Experts, Ffn, LayerSpec, Mixer, Mlp};

/// Split-KV attention has room for about this many partial results, which fills the largest GPU a few times over.
const SPLIT_KV_PARTIALS: u64 = 2048;

impl Lowering<'_> {
    pub fn layer(&mut self, index: usize, layer: &LayerSpec, update: Update) -> Update {
        let hidden = self.add_and_norm(Role::InputNorm, update, layer.mixer_norm.before(), NormOutput::ALL);
        let Mixer::Attention(attention) = &layer.mixer;
        self.self_attention(index, attention, mask_of(self.layout, self.pass.shape, layer), hidden);
        let mut update = self.all_reduce(&layer.mixer_norm, attention.o_bias.as_ref());

        if let Some(cross) = &layer.cross {
            let hidden = self.add_and_norm(Role::InputNorm, update, cross.norm.before(), NormOutput::ALL);
            self.cross_attention(index, cross, attention.scale, hidden);
            update = self.all_reduce(&cross.norm, cross.o_bias.as_ref());
        }

        let hidden = self.add_and_norm(Role::PreFfnNorm, update, layer.ffn_norm.before(), NormOutput::ALL);
        match &layer.ffn {
            Ffn::Dense(mlp) => self.mlp(mlp, hidden),
            Ffn::Moe { router, experts, mlp } => self.moe(router, *experts, mlp, hidden),
        }
        self.all_reduce(&layer.ffn_norm, layer.ffn.mlp().biases.as_ref().map(|[_, down]| down))
    }

    /// Projects the encoder's output for each layer of the decoder, into the blocks that the step lists.
    pub fn cache_for_cross_attention(&mut self, output: Update) {
        let (spec, stack) = (&self.layout.model.spec, self.stack + 1);
        let hidden = self.add_and_norm(Role::FinalNorm, output, spec.stacks[0].final_norm.as_ref(), NormOutput::ALL);
        for (index, layer) in self.layers.of(spec.layers()) {
            let Some(cross) = &layer.cross else { continue };
            self.scope = Scope::Layer { stack, index };
            let op = RopeAndCache {
                qkv: self.column_parallel(Role::QkvProj, hidden, &cross.kv_proj),
                bias: self.optional(cross.kv_bias.as_ref()),
                qk_norm: None,
                frequencies: None,
                magnitude: 1.0,
                cache: self.cache(self.blocks_of(index), 0),
            };
            self.run(Role::RotaryEmb, Op::RopeAndCache(op));
        }
    }

    /// From `hidden` to `partial`, both `[tokens, hidden]`, as are the other sublayers.
    fn self_attention(&mut self, index: usize, attention: &Attention, mask: AttentionMask, hidden: Tensor) {
        let (layout, stack) = (self.layout, &self.layout.model.spec.stacks[self.stack]);
        let cache = match layout.encodes(self.pass.shape) {
            true => self.cache(self.encoder_blocks(), 0),
            false => self.cache(self.blocks_of(index), layout.kv_spec.places[index].0),
        };
        let (qkv, rope) = (self.column_parallel(Role::QkvProj, hidden, &attention.qkv_proj), attention.rope.as_ref());
        let op = RopeAndCache {
            qkv,
            bias: self.optional(attention.qkv_bias.as_ref()),
            qk_norm: attention.qk_norm.as_ref().map(|norm| self.rms_norm(norm)),
            frequencies: rope.map(|rope| layout.frequencies_in(self.views, stack.layers.kind_of[index], rope)),
            magnitude: rope.map_or(1.0, |rope| rope.magnitude),
            cache,
        };
        self.run(Role::RotaryEmb, Op::RopeAndCache(op));
        let position_bias = stack.position_bias.as_ref().map(|bias| PositionBias {
            buckets: layout.buckets_in(self.views, self.stack, bias),
            weights: layout.weights.matrix(Scope::Stack(self.stack), &bias.weights).tensor,
        });
        let output = self.attend(qkv, cache, attention.scale, mask, position_bias);
        self.row_parallel(Role::OProj, output, &attention.o_proj);
    }

    fn cross_attention(&mut self, index: usize, cross: &CrossAttention, scale: f32, hidden: Tensor) {
        let queries = self.column_parallel(Role::QkvProj, hidden, &cross.q_proj);
        self.add_bias(Role::QkvProj, queries, cross.q_bias.as_ref());
        let cache = self.cache(self.blocks_of(index), self.layout.kv_spec.groups.len());
        let output = self.attend(queries, cache, scale, CROSS_MASK, None);
        self.row_parallel(Role::OProj, output, &cross.o_proj);
    }

    fn attend(
        &mut self,
        qkv: Tensor,
        cache: KvCache,
        scale: f32,
        mask: AttentionMask,
        position_bias: Option<PositionBias>,
    ) -> Tensor {
        let (layout, heads) = (self.layout, self.layout.heads());
        if layout.limits.on_gpu {
            let one_partial = Bytes(4) * (layout.model.heads / layout.model.kv_heads) * (layout.model.head_dim + 8);
            self.views.scratch(Buffer::SplitKv, one_partial * SPLIT_KV_PARTIALS);
        }
        let mut lists = self.pass.split_kv.iter().zip(attention_masks(layout, self.pass.shape));
        let op = PagedAttention {
            qkv,
            cache,
            scale,
            window: mask.window,
            key_counts: (!mask.is_causal).then_some(self.inputs.key_counts),
            position_bias,
            split: lists.find_map(|(lists, each)| (each == mask).then_some(*lists)),
            output_scale: layout.precision().overflow_scale().recip(),
            output: self.activations(Buffer::RowParallelInput, qkv.rows, heads.kv_heads * heads.group * heads.head_dim),
        };
        self.run(Role::Attention, Op::PagedAttention(op));
        op.output
    }

    /// `tables` chooses among the step's lists of table starts.
    fn cache(&self, blocks: Tensor, tables: usize) -> KvCache {
        KvCache {
            blocks,
            kv_heads: self.layout.heads().kv_heads,
            head_dim: self.layout.heads().head_dim,
            positions: self.inputs.positions,
            table_starts: self.inputs.table_starts[tables],
            tables: self.inputs.block_tables,
        }
    }

    /// The cache of one of the decoder's layers.
    fn blocks_of(&self, layer: usize) -> Tensor {
        self.layout.kv_cache_tensor(self.layout.kv_spec.places[layer].1)
    }

    /// An encoder needs a layer's keys only while it computes that layer, so all its layers use the same room. The
    /// input's cross-attention blocks serve for that, until they are filled.
    fn encoder_blocks(&self) -> Tensor {
        let cache = self.layout.kv_cache_tensor(0);
        if self.layout.has_cross_attention() {
            return cache;
        }
        self.views.tensor(Buffer::EncoderKv, self.layout.encoder_blocks() as usize, cache.columns, cache.element)
    }

    fn mlp(&mut self, mlp: &Mlp, hidden: Tensor) {
        let gate_up = self.column_parallel(Role::GateUpProj, hidden, &mlp.gate_up_proj);
        let activated = self.activate_mlp(mlp, gate_up);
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
        let activated = self.activate_mlp(mlp, gate_up);
        let rows = self.expert_matmul(Role::DownProj, activated, None, &mlp.down_proj, routing);
        self.run(Role::MoeSum, Op::MoeSum(MoeSum { rows, routing, output: self.partial }));
    }

    fn activate_mlp(&mut self, mlp: &Mlp, input: Tensor) -> Tensor {
        let (width, bias) = (input.columns >> usize::from(mlp.is_gated()), mlp.biases.as_ref().map(|[up, _]| up));
        self.activate(input, width, bias, mlp.activation, self.layout.precision().overflow_scale().recip())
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
}
