//! The ops of a mixture of experts. Their shapes do not depend on what the router chooses, so a CUDA graph can hold
//! them.
//!
//! A choice is a pair of a token and one of its `top_k` experts. Between [`TopkSoftmax`] and [`MoeSum`], activations
//! have a row for each choice, sorted by expert and then by token.

use crate::element::Element::{F32, U32};
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// The router's kernel has a thread for each expert.
pub const MAX_EXPERTS: u64 = 1024;
/// The experts' kernels load this many weights at a time, so each rank's `in_features` must be a multiple of it.
pub const EXPERT_RUN: u64 = 8;
/// How many index lists a device may keep in [`Routing::lists`].
pub const ROUTING_LISTS: u64 = 6;

/// What [`TopkSoftmax`] leaves on the device for the other ops.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub experts: usize,
    /// `[tokens, top_k]`, f32: the weight of each chosen expert, largest first.
    pub topk_weights: Tensor,
    /// `[ROUTING_LISTS, choices]`, u32: scratch space, which each back end uses in its own way.
    pub lists: Tensor,
}

/// The router: picks each token's `top_k` highest scores, with ties to the lower expert. Their weights are the softmax
/// of the scores.
#[derive(Clone, Copy, Debug)]
pub struct TopkSoftmax {
    /// `[tokens, experts]`, f32: the router's logits.
    pub scores: Tensor,
    /// Whether the softmax is over only the chosen experts, so that their weights add up to one.
    pub renormalises: bool,
    pub routing: Routing,
}

/// A grouped GEMM: a [`MatMul`](crate::MatMul) in which each row of the output uses the weights of its own expert.
#[derive(Clone, Copy, Debug)]
pub struct ExpertMatMul {
    /// `[choices, in_features]`, or `[tokens, in_features]` with `gather_into`, in the activation dtype.
    pub input: Tensor,
    /// Given if the input has a row for each token. It is f32 scratch space of the input's shape, into which the CPU
    /// gathers each expert's rows.
    pub gather_into: Option<Tensor>,
    /// `[experts × out_features, in_features]`. Each expert's matrix is [packed](crate::Op::Pack) separately.
    pub weights: Tensor,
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
    /// `[tokens, hidden]`, f32 or the activation dtype.
    pub output: Tensor,
}

impl Routing {
    /// `tokens × top_k`.
    pub fn choices(&self) -> usize {
        self.topk_weights.count()
    }

    fn suits(&self, tokens: usize) -> bool {
        (self.topk_weights.columns..=MAX_EXPERTS as usize).contains(&self.experts)
            && self.topk_weights.is(tokens, self.topk_weights.columns, F32)
            && self.lists.is(ROUTING_LISTS as usize, self.choices(), U32)
    }
}

impl Validate for TopkSoftmax {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.scores, self.routing.topk_weights, self.routing.lists]
    }

    fn shapes_agree(&self, _: Formats) -> bool {
        self.routing.suits(self.scores.rows) && self.scores.is(self.scores.rows, self.routing.experts, F32)
    }
}

impl Validate for ExpertMatMul {
    fn tensors(&self) -> Vec<Tensor> {
        let Self { input, gather_into, weights, routing, output } = *self;
        [input, weights, routing.topk_weights, routing.lists, output].into_iter().chain(gather_into).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { input, gather_into, weights, routing, output } = *self;
        let (tokens, depth) = (routing.topk_weights.rows, weights.columns);
        routing.suits(tokens)
            && depth.is_multiple_of(EXPERT_RUN as usize)
            && input.is(if gather_into.is_some() { tokens } else { routing.choices() }, depth, formats.activation)
            && input.is_aligned()
            && weights.is_weights(routing.experts * output.columns, depth, formats.precision)
            && weights.can_split_at(output.columns)
            && weights.is_aligned()
            && gather_into.is_none_or(|scratch| scratch.is(tokens, depth, F32))
            && output.is(routing.choices(), output.columns, F32)
    }
}

impl Validate for MoeSum {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.rows, self.routing.topk_weights, self.routing.lists, self.output]
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { rows, routing, output } = *self;
        routing.suits(output.rows)
            && rows.is(routing.choices(), output.columns, F32)
            && output.is_f32_or(formats.activation)
    }
}
