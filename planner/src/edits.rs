//! Carries edits of a [`ModelConfig`]'s public fields over to its list of layers, which is what gets sized.
//!
//! A program may change a size after parsing, to ask how a similar model would fit.

use std::sync::Arc;

use crate::config::ModelConfig;
use crate::spec::{Experts, Ffn, LayerSpec, Mixer, Moe, Router};

impl ModelConfig {
    /// The same model, with layers that agree with `layers`, `intermediate`, `experts` and `sliding`.
    pub(crate) fn with_edits(&self) -> Self {
        let parsed = self.spec.layers();
        let width = parsed.kinds.iter().find_map(|layer| layer.ffn.mlp()).map(|mlp| mlp.width);
        let experts = parsed.kinds.iter().find_map(|layer| layer.ffn.experts());
        let window = parsed.kinds.iter().find_map(|layer| layer.mixer.sliding_window());
        // A field stands for the layers that had its value after parsing.
        let edit = |layer: &LayerSpec| {
            let mut layer = layer.clone();
            if let Mixer::Attention(attention) = &mut layer.mixer
                && attention.sliding_window == window
            {
                attention.sliding_window = self.sliding.as_ref().map(|sliding| sliding.window);
            }
            if layer.ffn.experts() == experts {
                layer.ffn = with_experts(layer.ffn, self.experts);
            }
            if let Ffn::Dense(mlp) | Ffn::Moe(Moe { mlp, .. }) = &mut layer.ffn
                && Some(mlp.width) == width
            {
                mlp.width = self.intermediate;
            }
            layer
        };
        let kinds = Vec::from_iter(parsed.kinds.iter().map(edit));
        if kinds == parsed.kinds && self.layers == parsed.count() as u64 {
            return self.clone();
        }
        let layers = parsed
            .kind_of
            .iter()
            .cycle()
            .take(self.layers.max(1) as usize)
            .map(|kind| (kinds[*kind].clone(), parsed.formats[*kind].clone()));
        let mut spec = (*self.spec).clone();
        spec.stacks[self.spec.stacks.len() - 1].layers = layers.collect();
        Self { spec: Arc::new(spec), ..self.clone() }
    }
}

fn with_experts(ffn: Ffn, experts: Option<Experts>) -> Ffn {
    match (ffn, experts) {
        (Ffn::Moe(moe), Some(experts)) => Ffn::Moe(Moe { experts, ..moe }),
        (Ffn::Dense(mlp), Some(experts)) => Ffn::Moe(Moe::new(Router::softmax("mlp.gate.weight"), experts, mlp)),
        (Ffn::Dense(mlp) | Ffn::Moe(Moe { mlp, .. }), None) => Ffn::Dense(mlp),
        (Ffn::None, _) => Ffn::None,
    }
}
