//! Attention over the KV cache: self-attention, latent attention and cross-attention.
//!
//! Each goes from `hidden` to `partial`, both `[tokens, hidden]`.

use shardwright_ops::Element::F32;
use shardwright_ops::{
    AttentionMask, BatchedMatMul, Bytes, Heads, KvCache, LatentRopeAndCache, Op, PagedAttention, PositionBias,
    QkSquares, RopeAndCache, Tensor,
};

use super::instruction::Role;
use super::lowering::{Lowering, NormOutput, Update, stack_of};
use crate::layout::rank::{BatchShape, RankLayout};
use crate::layout::weights::Scope;
use crate::layout::workspace::Buffer;
use crate::rope::Rope;
use crate::spec::{Attention, CrossAttention, Latent, LayerSpec, Mixer};

/// Split-KV attention has room for about this many partial results, which fills the largest GPU a few times over.
const SPLIT_KV_PARTIALS: u64 = 2048;
const CROSS_MASK: AttentionMask = AttentionMask { is_causal: false, window: None };

/// Generation is causal even if the checkpoint was tuned to embed without that mask.
fn mask_of(layout: &RankLayout, shape: BatchShape, mixer: &Mixer) -> AttentionMask {
    let is_causal = !layout.encodes(shape) || layout.model.spec.stacks[0].is_causal;
    AttentionMask { is_causal, window: mixer.sliding_window() }
}

pub(super) fn attention_kinds(layout: &RankLayout, shape: BatchShape) -> Vec<(Heads, AttentionMask)> {
    let of_layer = |layer: &LayerSpec| {
        let masks = [Some(mask_of(layout, shape, &layer.mixer)), layer.cross.as_ref().map(|_| CROSS_MASK)];
        masks.map(|mask| layout.heads_of(&layer.mixer).zip(mask))
    };
    let stack = stack_of(layout, shape);
    let layers = layout.model.spec.stacks[stack].layers.first_of_each_kind(layout.stage.layers_of(stack));
    let mut kinds = Vec::from_iter(layers.flat_map(|(_, layer)| of_layer(layer)).flatten());
    kinds.sort();
    kinds.dedup();
    kinds
}

impl Lowering<'_> {
    pub fn self_attention(&mut self, index: usize, mixer: &Mixer, attention: &Attention, hidden: Tensor) {
        let (layout, heads, cache) = (self.layout, self.heads(mixer), self.own_cache(index, mixer));
        let (qkv, rope) = (self.column_parallel(Role::QkvProj, hidden, &attention.qkv_proj), attention.rope.as_ref());
        let op = RopeAndCache {
            qkv,
            heads: heads.kv_heads * heads.group,
            new_kv: attention.new_kv,
            bias: self.optional(attention.qkv_bias.as_ref()),
            qk_norm: attention.qk_norm.as_ref().map(|norm| self.rms_norm(norm)),
            mean_squares: attention.normalizes_across_heads.then(|| self.mean_squares(mixer, qkv)),
            normalizes_values: attention.normalizes_values,
            query_scaling: rope.and_then(|rope| rope.query_scaling),
            frequencies: rope.map(|rope| self.frequencies(index, rope)),
            magnitude: rope.map_or(1.0, |rope| rope.magnitude),
            cache,
        };
        self.run(Role::RotaryEmb, Op::RopeAndCache(op));

        let position_bias = layout.model.spec.stacks[self.stack].position_bias.as_ref().map(|bias| PositionBias {
            buckets: layout.buckets_in(self.views, self.stack, bias),
            weights: layout.weights.matrix(Scope::Stack(self.stack), &bias.weights).tensor,
        });
        let op = PagedAttention {
            position_bias,
            soft_cap: attention.soft_cap,
            sinks: self.optional(attention.sinks.as_ref()),
            is_gated: attention.is_gated,
            ..self.attention(mixer, qkv, cache, mask_of(layout, self.pass.shape, mixer), Buffer::RowParallelInput)
        };
        self.run(Role::Attention, Op::PagedAttention(op));
        self.row_parallel(Role::OProj, op.output, &attention.o_proj);
    }

    /// Over the heads of all ranks. Ranks that have the same KV head each count a share of it.
    fn mean_squares(&mut self, mixer: &Mixer, qkv: Tensor) -> Tensor {
        let (model, Heads { kv_heads, group, head_dim, .. }) = (&self.layout.model, self.heads(mixer));
        let shape = model.shape_of(mixer);
        let counted = [model.heads, shape.kv_heads * self.layout.shard.attention(model, shape).sharers];
        let op = QkSquares {
            qkv,
            widths: [kv_heads * group * head_dim, kv_heads * head_dim],
            scales: counted.map(|heads| ((heads * shape.head_dim) as f32).recip()),
            output: self.views.tensor(Buffer::Aside, qkv.rows, 2, F32),
        };
        self.run(Role::RotaryEmb, Op::QkSquares(op));
        self.sum_over_ranks(op.output)
    }

    pub fn latent_attention(&mut self, index: usize, mixer: &Mixer, latent: &Latent, hidden: Tensor) {
        let keys = self.product(Role::QkvProj, hidden, &latent.kv_a_proj, Buffer::Aside);
        let mut input = hidden;
        if let Some((q_a_proj, norm)) = &latent.q_a {
            let low_rank = self.column_parallel(Role::QkvProj, hidden, q_a_proj);
            input = self.normalize(Role::QkvProj, low_rank, norm, 1.0, Buffer::RowParallelInput);
        }
        let queries = self.column_parallel(Role::QkvProj, input, &latent.q_proj);

        let (tokens, heads, cache) = (hidden.rows, self.heads(mixer).group, self.own_cache(index, mixer));
        let [k_b_proj, v_b_proj] = [&latent.k_b_proj, &latent.v_b_proj].map(|parameter| self.weights(parameter));
        let unrotated = self.activations(Buffer::RowParallelInput, tokens, heads * k_b_proj.columns);
        let absorbed = self.views.tensor(Buffer::MixerInput, tokens, heads * cache.head_dim, F32);
        let op = LatentRopeAndCache {
            queries,
            keys,
            norm: self.rms_norm(&latent.kv_a_norm),
            frequencies: self.frequencies(index, &latent.rope),
            magnitude: latent.rope.magnitude,
            is_interleaved: latent.is_interleaved,
            cache,
            unrotated,
            absorbed,
        };
        self.run(Role::RotaryEmb, Op::LatentRopeAndCache(op));
        let for_each_head = |input, weights, output| Op::BatchedMatMul(BatchedMatMul { heads, input, weights, output });
        self.run(Role::Absorb, for_each_head(unrotated, k_b_proj, absorbed));

        let op = self.attention(mixer, absorbed, cache, mask_of(self.layout, self.pass.shape, mixer), Buffer::Normed);
        self.run(Role::Attention, Op::PagedAttention(op));
        let values = self.activations(Buffer::RowParallelInput, tokens, v_b_proj.rows);
        self.run(Role::Absorb, for_each_head(op.output, v_b_proj, values));
        self.row_parallel(Role::OProj, values, &latent.o_proj);
    }

    pub fn cross_attention(&mut self, index: usize, mixer: &Mixer, cross: &CrossAttention, hidden: Tensor) {
        let queries = self.column_parallel(Role::QkvProj, hidden, &cross.q_proj);
        self.add_bias(Role::QkvProj, queries, cross.q_bias.as_ref());
        let cache = self.decoder_cache(index, mixer, Some(self.layout.kv_spec.groups.len()));
        let op = self.attention(mixer, queries, cache, CROSS_MASK, Buffer::RowParallelInput);
        self.run(Role::Attention, Op::PagedAttention(op));
        self.row_parallel(Role::OProj, op.output, &cross.o_proj);
    }

    /// Projects the encoder's output for each layer of the decoder, into the blocks that the step lists.
    pub fn cache_for_cross_attention(&mut self, output: Update) {
        let (spec, stack) = (&self.layout.model.spec, self.stack + 1);
        let hidden = self.add_and_norm(Role::FinalNorm, output, spec.stacks[0].final_norm.as_ref(), NormOutput::ALL);
        for (index, layer) in self.layers.of(spec.layers(), self.layout.stage.decoder_layers()) {
            let Some(cross) = &layer.cross else { continue };
            self.scope = Scope::Layer { stack, index };
            let kv = self.column_parallel(Role::QkvProj, hidden, &cross.kv_proj);
            let plain = RopeAndCache::plain(kv, None, self.decoder_cache(index, &layer.mixer, Some(0)));
            self.run(
                Role::RotaryEmb,
                Op::RopeAndCache(RopeAndCache { bias: self.optional(cross.kv_bias.as_ref()), ..plain }),
            );
        }
    }

    /// The op with no option, and with its output in `buffer`.
    fn attention(
        &self,
        mixer: &Mixer,
        qkv: Tensor,
        cache: KvCache,
        mask: AttentionMask,
        buffer: Buffer,
    ) -> PagedAttention {
        let (layout, heads) = (self.layout, self.heads(mixer));
        if layout.limits.on_gpu {
            let unsplit_group = layout.model.heads / layout.model.shape_of(mixer).kv_heads;
            let group = heads.latent_dim.map_or(unsplit_group, |_| heads.group as u64);
            self.views.scratch(Buffer::SplitKv, Bytes(4) * group * (heads.value_dim() as u64 + 8) * SPLIT_KV_PARTIALS);
        }
        let mut lists = self.pass.split_kv.iter().zip(attention_kinds(layout, self.pass.shape));
        PagedAttention {
            qkv,
            cache,
            scale: mixer.attention_scale().unwrap_or(1.0),
            window: mask.window,
            key_counts: (!mask.is_causal).then_some(self.inputs.key_counts),
            position_bias: None,
            soft_cap: None,
            sinks: None,
            is_gated: false,
            split: lists.find_map(|(lists, kind)| (kind == (heads, mask)).then_some(*lists)),
            output_scale: layout.precision().overflow_scale().recip(),
            output: self.activations(buffer, qkv.rows, heads.kv_heads * heads.group * heads.value_dim()),
        }
    }

    fn heads(&self, mixer: &Mixer) -> Heads {
        self.layout.heads_of(mixer).expect("the mixer attends")
    }

    fn frequencies(&self, index: usize, rope: &Rope) -> Tensor {
        self.layout.frequencies_in(self.views, self.layout.model.spec.stacks[self.stack].layers.kind_of[index], rope)
    }

    /// An encoder needs a layer's keys only while it computes that layer, so all its layers use the same room. The
    /// input's cross-attention blocks serve for that, until they are filled.
    fn own_cache(&self, index: usize, mixer: &Mixer) -> KvCache {
        let (layout, heads) = (self.layout, self.heads(mixer));
        if !layout.encodes(self.pass.shape) {
            return self.decoder_cache(index, mixer, None);
        }
        let mut blocks = layout.kv_cache_tensor(0);
        if !layout.has_cross_attention() {
            blocks = self.views.tensor(
                Buffer::EncoderKv,
                layout.encoder_blocks() as usize,
                heads.page_elements(),
                blocks.element,
            );
        }
        self.cache(heads, blocks, 0, 0)
    }

    /// `tables` chooses among the step's lists of table starts. Without it, the layer's group does.
    fn decoder_cache(&self, index: usize, mixer: &Mixer, tables: Option<usize>) -> KvCache {
        let place = self.layout.kv_spec.places[index].expect("a layer that attends has a place");
        let blocks = self.layout.kv_cache_tensor(place.tensor);
        self.cache(self.heads(mixer), blocks, place.pages_before, tables.unwrap_or(place.group))
    }

    fn cache(&self, heads: Heads, blocks: Tensor, pages_before: usize, tables: usize) -> KvCache {
        KvCache {
            blocks,
            page_start: pages_before * heads.page_elements(),
            kv_heads: heads.kv_heads,
            head_dim: heads.head_dim,
            latent_dim: heads.latent_dim,
            positions: self.inputs.positions,
            table_starts: self.inputs.table_starts[tables],
            tables: self.inputs.block_tables,
        }
    }
}
