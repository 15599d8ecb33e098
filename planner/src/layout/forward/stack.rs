//! An encoder or a decoder, from its token ids to its last layer's output.

use shardwright_ops::Element::F32;
use shardwright_ops::{Embedding, Op, Tensor};

use super::instruction::Role;
use super::lowering::{Lowering, NormOutput, Update};
use crate::layout::weights::Scope;
use crate::layout::workspace::Buffer;
use crate::positions::Positions;
use crate::spec::{PerLayerEmbedding, SublayerNorm};

impl Lowering<'_> {
    /// The final norm is left to the head, which may want only some rows. A later pipeline stage has received the
    /// residual, with nothing left to add.
    pub fn stack(&mut self) -> Update {
        let (mut update, stack, stage) = (Update::default(), self.stack, &self.layout.stage);
        let spec = &self.layout.model.spec.stacks[stack];
        if stage.starts(stack) {
            update = self.embed();
            if let Some(per_layer) = &spec.per_layer_embedding {
                self.embed_for_each_layer(per_layer, std::mem::take(&mut update));
            }
        }
        let mut input =
            spec.draft_head.as_ref().and_then(|head| self.join_hidden_states(head, std::mem::take(&mut update)));
        for (index, layer) in self.layers.of(&spec.layers, stage.layers_of(stack)) {
            self.scope = Scope::Layer { stack, index };
            update = self.keep_layer_input(index, update);
            update = self.layer(index, layer, update, input.take());
        }
        self.scope = Scope::Stack(stack);
        update
    }

    /// The tokens' embeddings are the first update. Those of positions and token types start the residual.
    fn embed(&mut self) -> Update {
        let (spec, residual) = (&self.layout.model.spec, self.residual(self.partial.rows));
        self.look_up_tokens(self.layout.embedding(), spec.embedding_scale, self.partial);
        let mut update = Update { scale: 1.0, starts_residual: true, ..self.all_reduce(&SublayerNorm::None, None) };

        let stack = &spec.stacks[self.stack];
        self.scope = Scope::Stack(self.stack);
        update.post_norm = stack.embedding_norm.as_ref().map(|norm| self.place(norm));
        let positions = match &stack.positions {
            Some(Positions::Learned(table)) => Some(self.weights(table)),
            Some(Positions::Sinusoidal { .. }) => Some(self.layout.sinusoids_in(self.views)),
            Some(Positions::LearnedAfterNorm(table)) => {
                update.positions = Some(self.weights(table));
                None
            }
            None => None,
        };
        let token_types = self.optional(stack.token_types.as_ref());
        let rows = if spec.dimensions.skips_padding { self.inputs.position_ids } else { self.inputs.positions };
        for (indices, table) in [(rows, positions), (self.inputs.token_types, token_types)] {
            if let Some(table) = table {
                self.look_up(indices, table, !update.starts_residual, residual);
                update.starts_residual = false;
            }
        }
        update
    }

    /// Starts the residual with `embeddings`, and fills in [`per_layer_inputs`](Self::per_layer_inputs).
    fn embed_for_each_layer(&mut self, per_layer: &PerLayerEmbedding, embeddings: Update) {
        let (all, width) = (self.per_layer_inputs(), per_layer.width as usize);
        let by_layer = |tensor: Tensor| Tensor { rows: tensor.count() / width, columns: width, ..tensor };
        let hidden = self.add_and_norm(Role::EmbedTokens, embeddings, None, NormOutput::ALL);
        let projected = Update {
            values: Some(by_layer(self.column_parallel(Role::PerLayerProj, hidden, &per_layer.projection))),
            scale: (hidden.columns as f32).sqrt().recip(),
            own_norm: Some(self.rms_norm(&per_layer.norm)),
            starts_residual: true,
            ..Update::default()
        };
        self.add(Role::EmbedTokens, by_layer(all), projected, None);

        let partial = self.views.tensor(Buffer::Partial, all.rows, all.columns, self.partial.element);
        self.look_up_tokens(self.weights(&per_layer.table), (width as f32).sqrt(), partial);
        let values = Some(by_layer(self.sum_over_ranks(partial)));
        self.add(Role::EmbedTokens, by_layer(all), Update { values, scale: 1.0, ..Update::default() }, None);
    }

    /// `[tokens, layers × width]`, not yet divided by `sqrt(2)`.
    pub fn per_layer_inputs(&self) -> Tensor {
        let width = self.layout.model.spec.stacks[self.stack].per_layer_width();
        self.views.tensor(Buffer::PerLayerInputs, self.partial.rows, width as usize, F32)
    }

    /// In a vocabulary-parallel table.
    fn look_up_tokens(&mut self, table: Tensor, scale: f32, output: Tensor) {
        let (tokens, first_token) = (self.inputs.token_ids, self.layout.shard.vocab.start as u32);
        let op = Embedding { tokens, table, first_token, scale, accumulates: false, output };
        let op = match self.pass.is_async && !self.layout.encodes(self.pass.shape) {
            true => Op::EmbeddingOfSampled(op, self.layout.sampler_in(self.views, 0).1),
            false => Op::Embedding(op),
        };
        self.run(Role::EmbedTokens, op);
    }
}
