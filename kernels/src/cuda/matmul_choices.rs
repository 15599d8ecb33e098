//! Which kernel or library a GPU uses for each shape of matrix product.

use std::cell::{Cell, OnceCell};
use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::blas::BlasLt;
use crate::{MatMul, Packing};

/// What multiplies small batches: up to 16 tokens, or up to 256 with quantised weights. Larger ones go to cuBLAS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SmallProducts {
    /// Whichever [`Cuda::tune`](super::Cuda::tune) found faster for the shape. Until then it is cuBLAS.
    #[default]
    Fastest,
    Own,
    Cublas,
}

/// The tokens, rounded up to a power of two, then `out_features`, `in_features` and how the weights are packed.
pub(super) type Shape = (usize, usize, usize, Option<Packing>);

/// How this GPU multiplies each shape.
#[derive(Default)]
pub(super) struct Products {
    pub small: SmallProducts,
    pub own_is_faster: HashMap<Shape, bool>,
    pub fp8: Fp8Products,
}

pub(super) fn shape(op: MatMul) -> Shape {
    (op.input.rows.next_power_of_two(), op.weights.rows, op.weights.columns, op.weights.packing)
}

/// The granularity of an FP8 product's scales.
#[derive(Clone, Debug, PartialEq)]
pub struct Fp8Scales {
    pub input: InputScale,
    pub weights: WeightScales,
}

/// What shares a scale in the input. Except for a static one, a scale is computed from the largest value that it
/// covers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputScale {
    Static(f32),
    Tensor,
    Token,
    /// 128 values of one token.
    Group,
}

/// What shares a scale in the checkpoint's weights. In memory, each group of each row has its own copy of it.
#[derive(Clone, Debug, PartialEq)]
pub enum WeightScales {
    /// The rows of each of the checkpoint's tensors that the matrix stacks.
    Tensors(Vec<Range<usize>>),
    Rows,
    Groups,
    /// Blocks of 128 × 128.
    Blocks,
}

#[derive(Default)]
pub(super) struct Fp8Products {
    pub library: Option<BlasLt>,
    /// The scales of each FP8 matrix, by its offset in the arena.
    pub scales: HashMap<u64, Fp8Scales>,
    pub is_forced: bool,
    /// Whether a shape that has had no trial uses FP8.
    pub is_assumed: bool,
    /// For each shape that has passed its trial, whether FP8 was chosen.
    pub chosen: HashMap<Shape, bool>,
    /// Why this GPU takes no product in FP8.
    pub refusal: OnceCell<String>,
    /// Whether the library takes a scale for each row, as it does from 12.9. The first try settles that.
    pub takes_outer_vectors: Cell<Option<bool>>,
}
