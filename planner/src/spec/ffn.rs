//! The feed-forward part of a layer.

use shardwright_ops::{Activation, ClampedSwiglu, ExpertGroups, Scoring};

use super::norm::RmsNorm;
use crate::parameter::Parameter;

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a model has only a few kinds of layer")]
pub enum Ffn {
    Dense(Mlp),
    Moe(Moe),
    None,
}

impl Ffn {
    /// The dense MLP, or the shape of each expert.
    pub fn mlp(&self) -> Option<&Mlp> {
        if let Self::Dense(mlp) | Self::Moe(Moe { mlp, .. }) = self { Some(mlp) } else { None }
    }

    pub fn moe(&self) -> Option<&Moe> {
        if let Self::Moe(moe) = self { Some(moe) } else { None }
    }

    /// The MLP that every token goes through: the only one, or the shared expert.
    pub fn dense(&self) -> Option<&Mlp> {
        if let Self::Dense(mlp) | Self::Moe(Moe { shared: Some(mlp), .. }) = self { Some(mlp) } else { None }
    }

    pub fn experts(&self) -> Option<Experts> {
        self.moe().map(|moe| moe.experts)
    }

    pub(super) fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let routed = self.moe().into_iter().flat_map(|Moe { router, mlp, latent, norms, .. }| {
            let vectors = [&router.bias, &router.correction_bias, &router.expert_scales].into_iter().flatten();
            let norms = norms.iter().flat_map(|all| [&all.shared_output, &all.router, &all.input, &all.output]);
            let router = [&router.weight].into_iter().chain(vectors);
            router.chain(mlp.parameters()).chain(latent.iter().flatten()).chain(norms.map(|norm| &norm.weight))
        });
        routed.chain(self.dense().into_iter().flat_map(Mlp::parameters))
    }
}

/// `down(activation(gate(x)) × up(x))`, or without a gate `down(activation(up(x)))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mlp {
    pub width: u64,
    pub gate_up_proj: Parameter,
    pub activation: Activation,
    pub down_proj: Parameter,
    /// Those of the two products. With a gate, only experts can have them.
    pub biases: Option<[Parameter; 2]>,
}

impl Mlp {
    pub fn is_gated(&self) -> bool {
        self.gate_up_proj.0.iter().flat_map(|tensor| &tensor.rows).count() == 2
    }

    fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        [&self.gate_up_proj, &self.down_proj].into_iter().chain(self.biases.iter().flatten())
    }
}

/// A mixture of experts.
#[derive(Clone, Debug, PartialEq)]
pub struct Moe {
    pub router: Router,
    pub experts: Experts,
    /// Each expert. Its tensor names have a `*` for its number.
    pub mlp: Mlp,
    /// In place of the experts' activation.
    pub clamped: Option<ClampedSwiglu>,
    /// The shared expert, which takes every token.
    pub shared: Option<Mlp>,
    /// The projections into a narrower space in which the experts work, and back. Every rank has both whole.
    pub latent: Option<[Parameter; 2]>,
    pub norms: Option<BranchNorms>,
}

impl Moe {
    pub fn new(router: Router, experts: Experts, mlp: Mlp) -> Self {
        Self { router, experts, mlp, clamped: None, shared: None, latent: None, norms: None }
    }
}

/// How a mixture of experts routes its tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Experts {
    pub count: u64,
    /// How many each token goes through: the router's top-k.
    pub chosen: u64,
    /// The routing weights of the chosen are scaled to add up to one.
    pub renormalises: bool,
}

/// The fields are those of [`SelectExperts`](shardwright_ops::SelectExperts).
#[derive(Clone, Debug, PartialEq)]
pub struct Router {
    /// A row for each expert. If there is one more, it gives the gate of the shared expert.
    pub weight: Parameter,
    pub bias: Option<Parameter>,
    pub scoring: Scoring,
    pub correction_bias: Option<Parameter>,
    pub groups: Option<ExpertGroups>,
    pub scale: f32,
    pub expert_scales: Option<Parameter>,
}

impl Router {
    pub fn softmax(weight: &'static str) -> Self {
        let (weight, scoring) = (Parameter::router(weight), Scoring::Softmax);
        Self { weight, bias: None, scoring, correction_bias: None, groups: None, scale: 1.0, expert_scales: None }
    }
}

/// In Gemma 4, the shared expert and the routed ones are two branches, each with its own norms. The layer's norm before
/// the feed-forward part is only the shared expert's.
#[derive(Clone, Debug, PartialEq)]
pub struct BranchNorms {
    pub shared_output: RmsNorm,
    /// Gives the router's input, which is also divided by `sqrt(hidden)`.
    pub router: RmsNorm,
    pub input: RmsNorm,
    pub output: RmsNorm,
}
