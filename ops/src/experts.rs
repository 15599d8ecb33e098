//! The ops of a mixture of experts. Their shapes do not depend on what the router chooses, so a graph can hold them.
//!
//! Between [`TopkSoftmax`] and [`MoeSum`] there is a row for each choice, sorted by expert and then by token.

use crate::Element::{F32, U32};
use crate::{Device, Tensor};

/// The router's kernel has a thread for each expert.
pub const MAX_EXPERTS: u64 = 1024;
/// The experts' kernels load this many weights at a time, so each rank's rows are multiples of it.
pub const EXPERT_RUN: u64 = 8;
/// The lists in which a device sorts the choices of a router, each with a word for every choice.
pub const ROUTING_LISTS: u64 = 6;

/// What [`TopkSoftmax`] leaves on the device for the other ops.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub experts: usize,
    /// A row per token: the share of each expert that it chose, best first.
    pub topk_weights: Tensor,
    /// [`ROUTING_LISTS`] rows with a word for each choice. What they hold is the device's own affair.
    pub lists: Tensor,
}

/// Chooses the experts with each token's highest scores; of equals, the first. A share is the softmax of a score.
#[derive(Clone, Copy, Debug)]
pub struct TopkSoftmax {
    pub scores: Tensor,
    /// The softmax is over the chosen experts, and not over all.
    pub renormalises: bool,
    pub routing: Routing,
}

/// A [`MatMul`](crate::MatMul) in which each row of the output uses its own expert's weights.
#[derive(Clone, Copy, Debug)]
pub struct ExpertMatMul {
    pub input: Tensor,
    /// Set if the input has a row for each token, and not yet one for each choice. It is f32 scratch space of the
    /// input's shape, which only the CPU uses.
    pub gather_into: Option<Tensor>,
    /// The experts' matrices, stacked. Each is [packed](crate::Op::Pack) by itself.
    pub weights: Tensor,
    pub routing: Routing,
    pub output: Tensor,
}

/// Adds up the rows of each token's choices, by their shares.
#[derive(Clone, Copy, Debug)]
pub struct MoeSum {
    pub rows: Tensor,
    pub routing: Routing,
    /// f32, or operands.
    pub output: Tensor,
}

impl Routing {
    /// Those of all tokens together.
    pub fn choices(&self) -> usize {
        self.topk_weights.count()
    }

    fn suits(&self, tokens: usize) -> bool {
        (self.topk_weights.columns..=MAX_EXPERTS as usize).contains(&self.experts)
            && self.topk_weights.is(tokens, self.topk_weights.columns, F32)
            && self.lists.is(ROUTING_LISTS as usize, self.choices(), U32)
    }
}

impl TopkSoftmax {
    pub fn tensors(&self) -> Vec<Tensor> {
        vec![self.scores, self.routing.topk_weights, self.routing.lists]
    }

    pub fn shapes_agree(&self) -> bool {
        self.routing.suits(self.scores.rows) && self.scores.is(self.scores.rows, self.routing.experts, F32)
    }
}

impl ExpertMatMul {
    pub fn tensors(&self) -> Vec<Tensor> {
        let Self { input, gather_into, weights, routing, output } = *self;
        [input, weights, routing.topk_weights, routing.lists, output].into_iter().chain(gather_into).collect()
    }

    pub fn shapes_agree(&self, device: &dyn Device) -> bool {
        let Self { input, gather_into, weights, routing, output } = *self;
        let (tokens, depth) = (routing.topk_weights.rows, weights.columns);
        routing.suits(tokens)
            && depth.is_multiple_of(EXPERT_RUN as usize)
            && input.is(
                if gather_into.is_some() { tokens } else { routing.choices() },
                depth,
                device.activation_dtype(),
            )
            && input.is_aligned()
            && weights.is_weights(routing.experts * output.columns, depth, device.precision())
            && weights.can_split_at(output.columns)
            && weights.is_aligned()
            && gather_into.is_none_or(|scratch| scratch.is(tokens, depth, F32))
            && output.is(routing.choices(), output.columns, F32)
    }
}

impl MoeSum {
    pub fn tensors(&self) -> Vec<Tensor> {
        vec![self.rows, self.routing.topk_weights, self.routing.lists, self.output]
    }

    pub fn shapes_agree(&self, device: &dyn Device) -> bool {
        let Self { rows, routing, output } = *self;
        routing.suits(output.rows)
            && rows.is(routing.choices(), output.columns, F32)
            && output.is_f32_or(device.activation_dtype())
    }
}
