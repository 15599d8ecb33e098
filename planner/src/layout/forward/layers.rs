//! One layer: its sublayers in order, with the norms and all-reduces between them.

use shardwright_ops::{Activate, Op, Tensor};

use super::instruction::Role;
use super::lowering::{Lowering, NormOutput, Update};
use crate::layout::workspace::Buffer;
use crate::spec::{Ffn, LayerSpec, Mixer, PerLayerInput, SublayerNorm};

impl Lowering<'_> {
    /// The mixer takes `input` if there is one, and otherwise the residual.
    pub fn layer(&mut self, index: usize, layer: &LayerSpec, mut update: Update, input: Option<Tensor>) -> Update {
        if layer.mixer != Mixer::None {
            let norm = layer.mixer_norm.before();
            let hidden = input.unwrap_or_else(|| self.add_and_norm(Role::InputNorm, update, norm, NormOutput::ALL));
            match &layer.mixer {
                Mixer::Attention(attention) => self.self_attention(index, &layer.mixer, attention, hidden),
                Mixer::Latent(latent) => self.latent_attention(index, &layer.mixer, latent, hidden),
                Mixer::Recurrent(recurrent) => self.recurrent(index, recurrent, hidden),
                Mixer::None => {}
            }
            update = self.all_reduce(&layer.mixer_norm, layer.attention().and_then(|own| own.o_bias.as_ref()));
        }

        if let Some(cross) = &layer.cross {
            let hidden = self.add_and_norm(Role::InputNorm, update, cross.norm.before(), NormOutput::ALL);
            self.cross_attention(index, &layer.mixer, cross, hidden);
            update = self.all_reduce(&cross.norm, cross.o_bias.as_ref());
        }

        if layer.ffn != Ffn::None {
            let hidden = self.add_and_norm(Role::PreFfnNorm, update, layer.ffn_norm.before(), NormOutput::ALL);
            update = self.ffn(&layer.ffn, &layer.ffn_norm, hidden);
        }

        if let Some(per_layer) = &layer.per_layer_input {
            update = self.per_layer_input(index, per_layer, update);
        }
        Update { residual_scale: self.optional(layer.output_scale.as_ref()), ..update }
    }

    /// Every rank computes all of it, so there is nothing to sum.
    fn per_layer_input(&mut self, index: usize, own: &PerLayerInput, update: Update) -> Update {
        let hidden = self.add_and_norm(Role::PreFfnNorm, update, None, NormOutput::ALL);
        let (input, all) = (self.column_parallel(Role::PerLayerProj, hidden, &own.gate), self.per_layer_inputs());
        let output = self.activations(Buffer::RowParallelInput, input.rows, input.columns);
        let up = Some((all, index * input.columns));
        let output_scale = std::f32::consts::FRAC_1_SQRT_2 / self.layout.precision().overflow_scale();
        let op = Activate { up, output_scale, ..Activate::new(input, own.activation, output) };
        self.run(Role::ActFn, Op::Activate(op));
        self.row_parallel(Role::PerLayerProj, output, &own.projection);
        self.update(self.partial, &SublayerNorm::Output(own.norm.clone()))
    }
}
