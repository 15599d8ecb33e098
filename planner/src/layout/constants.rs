//! The tables that follow from the config, and that a rank writes to its workspace once.

use shardwright_ops::Element::{F32, Half, U32};
use shardwright_ops::Tensor;

use super::rank::RankLayout;
use super::workspace::{Buffer, Views};
use crate::positions::{Positions, RelativeBias, sinusoids};
use crate::rope::Rope;

impl RankLayout {
    /// Each with its values. Those of 16 bits are read as weights are, so they need an `Op::Pack`.
    pub fn constants(&self) -> Vec<(Tensor, Vec<f32>)> {
        let (views, spec, context) = (self.workspace.views(), &self.model.spec, self.limits.context);
        let mut constants = Vec::new();
        // A stage has no room for a table that it does not read.
        let reads = |buffer| self.workspace.region(buffer).bytes > 0;
        for (kind, layer) in spec.layers().kinds.iter().enumerate().filter(|_| reads(self.frequencies())) {
            let of_rope = |rope| (self.frequencies_in(&views, kind, rope), Rope::frequencies(rope, context).to_vec());
            constants.extend(layer.mixer.rope().map(of_rope));
        }
        for (index, stack) in spec.stacks.iter().enumerate().filter(|_| reads(Buffer::Buckets)) {
            if let Some(bias) = &stack.position_bias {
                let buckets = bias.buckets(spec.dimensions.buckets, stack.is_causal).map(|bucket| bucket as f32);
                constants.push((self.buckets_in(&views, index, bias), buckets.collect()));
            }
        }
        if let Some(Positions::Sinusoidal { last_pair }) = spec.last_stack().positions
            && reads(Buffer::Sinusoids)
        {
            let mut table = sinusoids(spec.dimensions.position_rows(context), self.model.hidden, last_pair);
            if spec.dimensions.skips_padding {
                table[..self.model.hidden as usize].fill(0.0);
            }
            constants.push((self.sinusoids_in(&views), table));
        }
        constants.extend(self.draft().into_iter().flat_map(Self::constants));
        constants
    }

    fn frequencies(&self) -> Buffer {
        if self.is_draft() { Buffer::DraftFrequencies } else { Buffer::Frequencies }
    }

    pub(super) fn frequencies_in(&self, views: &Views, kind: usize, rope: &Rope) -> Tensor {
        let kinds = &self.model.spec.layers().kinds;
        let widest = kinds.iter().map(|layer| self.model.shape_of(&layer.mixer).head_dim).fold(0, u64::max);
        let all = views.tensor(self.frequencies(), kinds.len(), widest as usize / 2, F32);
        Tensor { columns: rope.frequencies(self.limits.context).len(), ..all.part(kind..kind + 1) }
    }

    pub(super) fn buckets_in(&self, views: &Views, stack: usize, bias: &RelativeBias) -> Tensor {
        let distances = 2 * bias.max_distance as usize + 1;
        views.tensor(Buffer::Buckets, self.model.spec.stacks.len(), distances, U32).part(stack..stack + 1)
    }

    /// The encoder and the decoder share them.
    pub(super) fn sinusoids_in(&self, views: &Views) -> Tensor {
        let rows = self.model.spec.dimensions.position_rows(self.limits.context).count();
        views.tensor(Buffer::Sinusoids, rows, self.model.hidden as usize, Half(self.model.dtype))
    }
}
