//! Embeddings of tokens, of their positions and of their types.

use crate::element::Element::U32;
use crate::packing::Encoding;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// Looks tokens up in this rank's slice of a vocabulary-parallel embedding: `output[t] = scale × table[tokens[t] -
/// first_token]`. Other ranks' tokens get zeros, so an all-reduce completes the result.
#[derive(Clone, Copy, Debug)]
pub struct Embedding {
    /// `[1, tokens]`, u32.
    pub tokens: Tensor,
    /// `[this rank's vocabulary, hidden]`, 16-bit or quantised as [`Encoding::Int8`].
    pub table: Tensor,
    /// The token in the table's first row.
    pub first_token: u32,
    pub scale: f32,
    /// Adds to what the output holds.
    pub accumulates: bool,
    /// `[tokens, hidden]`, f32 or the activation dtype.
    pub output: Tensor,
}

impl Validate for Embedding {
    fn tensors(&self) -> Vec<Tensor> {
        vec![self.tokens, self.table, self.output]
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { tokens, table, output, .. } = *self;
        tokens.is(1, output.rows, U32)
            && table.is_weights(table.rows, output.columns, formats.precision)
            && table.packing.is_none_or(|packing| packing.encoding == Encoding::Int8)
            && output.is_f32_or(formats.activation)
    }
}
