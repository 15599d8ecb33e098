//! An encoder or a decoder, from its token ids to its last layer's output.

use shardwright_ops::{Embedding, Op};

use super::instruction::Role;
use super::lowering::{Lowering, Update};
use crate::layout::weights::Scope;
use crate::positions::Positions;
use crate::spec::SublayerNorm;

impl Lowering<'_> {
    /// The final norm is left to the head, which may want only some rows.
    pub fn stack(&mut self) -> Update {
        let (mut update, stack) = (self.embed(), self.stack);
        for (index, layer) in self.layers.of(&self.layout.model.spec.stacks[stack].layers) {
            self.scope = Scope::Layer { stack, index };
            update = self.layer(index, layer, update);
        }
        self.scope = Scope::Stack(stack);
        update
    }

    /// The tokens' embeddings are the first update. Those of positions and token types start the residual.
    fn embed(&mut self) -> Update {
        let (spec, residual) = (&self.layout.model.spec, self.residual(self.partial.rows));
        let op = Embedding {
            tokens: self.inputs.token_ids,
            table: self.weights(&spec.embedding),
            first_token: self.layout.shard.vocab.start as u32,
            scale: spec.embedding_scale,
            accumulates: false,
            output: self.partial,
        };
        let op = match self.pass.is_async && !self.layout.encodes(self.pass.shape) {
            true => Op::EmbeddingOfSampled(op, self.layout.sampler_in(self.views, 0).1),
            false => Op::Embedding(op),
        };
        self.run(Role::EmbedTokens, op);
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
}
