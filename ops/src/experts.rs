//! The ops of a mixture of experts. Their shapes do not depend on what the router chooses, so a CUDA graph can hold
//! them.
//!
//! A choice is a pair of a token and one of its `top_k` experts. Between [`SelectExperts`] and [`MoeSum`], activations
//! have a row for each choice, sorted by expert and then by token. The choices of other ranks' experts come last.

use crate::element::Element::{F32, U32};
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// The router's kernel keeps a token's scores in shared memory.
pub const MAX_EXPERTS: u64 = 1024;
/// The experts' kernels load this many weights at a time, so each rank's `in_features` must be a multiple of it.
pub const EXPERT_RUN: u64 = 8;
/// How many index lists a device may keep in [`Routing::lists`].
pub const ROUTING_LISTS: u64 = 6;

/// What [`SelectExperts`] leaves on the device for the other ops.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub experts: usize,
    /// The first of the experts that this rank has, and how many. With expert parallelism, the choices of the others
    /// have rows that no op fills, and add nothing to the sum.
    pub first_local: usize,
    pub local_experts: usize,
    /// `[tokens, top_k]`, f32: the weight of each chosen expert, in the order in which they were chosen.
    pub topk_weights: Tensor,
    /// `[ROUTING_LISTS, choices]`, u32: scratch space, which each back end uses in its own way.
    pub lists: Tensor,
}

/// What turns the router's logits into scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

/// DeepSeek's group-limited routing: a token chooses only from the groups whose two best scores have the highest sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: usize,
    pub chosen: usize,
}

/// The router: picks each token's `top_k` highest scores, with ties to the lower expert. They become the weights.
#[derive(Clone, Copy, Debug)]
pub struct SelectExperts {
    /// `[tokens, experts or more]`, f32. Each row starts with the router's logits.
    pub scores: Tensor,
    /// `[1, experts]`, 16-bit. It is added to the logits.
    pub logit_bias: Option<Tensor>,
    pub scoring: Scoring,
    /// `[1, experts]`, f32. It is added to the scores for choosing, and not for weighing.
    pub correction_bias: Option<Tensor>,
    pub groups: Option<ExpertGroups>,
    /// Whether the weights of the chosen experts are scaled to add up to one.
    pub renormalises: bool,
    /// Multiplies the weights after that.
    pub scale: f32,
    /// `[1, experts]`, 16-bit: so does each expert's own.
    pub expert_scales: Option<Tensor>,
    pub routing: Routing,
}

impl SelectExperts {
    pub fn softmax(scores: Tensor, renormalises: bool, routing: Routing) -> Self {
        let (logit_bias, correction_bias, groups, expert_scales) = (None, None, None, None);
        let (scoring, scale) = (Scoring::Softmax, 1.0);
        Self { scores, logit_bias, scoring, correction_bias, groups, renormalises, scale, expert_scales, routing }
    }
}

/// A grouped GEMM: a [`MatMul`](crate::MatMul) in which each row of the output uses the weights of its own expert.
#[derive(Clone, Copy, Debug)]
pub struct ExpertMatMul {
    /// `[choices, in_features]`, or `[tokens, in_features]` if it `gathers`, in the activation dtype.
    pub input: Tensor,
    /// The input has a row for each token, which all its choices read.
    pub gathers: bool,
    /// `[local_experts × out_features, in_features]`. Each expert's matrix is [packed](crate::Op::Pack) separately.
    pub weights: Tensor,
    /// `[1, local_experts × out_features]`, 16-bit, and a factor: their product is added to the output.
    pub bias: Option<(Tensor, f32)>,
    pub routing: Routing,
    /// `[choices, out_features]`, f32.
    pub output: Tensor,
}

/// Adds up the rows of each token's choices, each multiplied by its weight.
#[derive(Clone, Copy, Debug)]
pub struct MoeSum {
    /// `[choices, hidden]`, f32.
    pub rows: Tensor,
    pub routing: Routing,
    /// `[tokens, hidden]`, f32: the output of the shared expert, which is added too.
    pub shared: Option<Tensor>,
    /// `[tokens, any]`, f32. The sigmoid of a row's last value multiplies `shared`.
    pub shared_gate: Option<Tensor>,
    /// `[tokens, hidden]`, f32 or the activation dtype.
    pub output: Tensor,
}

impl Routing {
    /// `tokens × top_k`.
    pub fn choices(&self) -> usize {
        self.topk_weights.count()
    }

    pub(crate) fn tensors(&self) -> [Tensor; 2] {
        [self.topk_weights, self.lists]
    }

    pub(crate) fn suits(&self, tokens: usize) -> bool {
        (self.topk_weights.columns..=MAX_EXPERTS as usize).contains(&self.experts)
            && (1..=self.experts.saturating_sub(self.first_local)).contains(&self.local_experts)
            && self.topk_weights.is(tokens, self.topk_weights.columns, F32)
            && self.lists.is(ROUTING_LISTS as usize, self.choices(), U32)
    }
}

impl ExpertGroups {
    /// Whether they divide the experts evenly, with two or more in each, and leave a token enough to choose from.
    pub fn suit(self, experts: usize, top_k: usize) -> bool {
        (1..=self.count).contains(&self.chosen)
            && experts.is_multiple_of(self.count)
            && experts / self.count >= 2
            && experts / self.count * self.chosen >= top_k
    }
}

impl Validate for SelectExperts {
    fn tensors(&self) -> Vec<Tensor> {
        let optional = [self.logit_bias, self.correction_bias, self.expert_scales].into_iter().flatten();
        optional.chain(self.routing.tensors()).chain([self.scores]).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { scores, logit_bias, correction_bias, groups, expert_scales, routing, .. } = *self;
        routing.suits(scores.rows)
            && scores.is(scores.rows, scores.columns.max(routing.experts), F32)
            && logit_bias.into_iter().chain(expert_scales).all(|vector| vector.is(1, routing.experts, formats.half()))
            && correction_bias.is_none_or(|bias| bias.is(1, routing.experts, F32))
            && groups.is_none_or(|groups| groups.suit(routing.experts, routing.topk_weights.columns))
    }
}

impl Validate for ExpertMatMul {
    fn tensors(&self) -> Vec<Tensor> {
        let Self { input, weights, bias, routing, output, .. } = *self;
        [input, weights, output].into_iter().chain(routing.tensors()).chain(bias.map(|(bias, _)| bias)).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { input, gathers, weights, bias, routing, output } = *self;
        let (tokens, depth) = (routing.topk_weights.rows, weights.columns);
        routing.suits(tokens)
            && depth.is_multiple_of(EXPERT_RUN as usize)
            && input.is(if gathers { tokens } else { routing.choices() }, depth, formats.activation)
            && input.is_aligned()
            && weights.is_weights(routing.local_experts * output.columns, depth, formats.precision)
            && weights.can_split_at(output.columns)
            && weights.is_aligned()
            && bias.is_none_or(|(bias, _)| bias.is(1, weights.rows, formats.half()))
            && output.is(routing.choices(), output.columns, F32)
    }
}

impl Validate for MoeSum {
    fn tensors(&self) -> Vec<Tensor> {
        let optional = self.shared.into_iter().chain(self.shared_gate);
        optional.chain(self.routing.tensors()).chain([self.rows, self.output]).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { rows, routing, shared, shared_gate, output } = *self;
        routing.suits(output.rows)
            && rows.is(routing.choices(), output.columns, F32)
            && shared.is_none_or(|shared| shared.is(output.rows, output.columns, F32))
            && shared_gate.is_none_or(|gate| shared.is_some() && gate.is(output.rows, gate.columns, F32))
            && output.is_f32_or(formats.activation)
    }
}
