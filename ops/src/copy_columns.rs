//! Gathers rows, and concatenates tensors side by side.

use crate::element::Element::U32;
use crate::tensor::Tensor;
use crate::validate::{Formats, Validate};

/// `output[t][first_column + i] = input[rows[t]][i]`. The output's other columns stay as they are.
#[derive(Clone, Copy, Debug)]
pub struct CopyColumns {
    /// `[any, width]`, f32 or the activation dtype.
    pub input: Tensor,
    /// `[1, tokens]`, u32. Without it, each row goes to the same row.
    pub rows: Option<Tensor>,
    pub first_column: usize,
    /// `[tokens, first_column + width or more]`, f32 or the activation dtype.
    pub output: Tensor,
}

impl Validate for CopyColumns {
    fn tensors(&self) -> Vec<Tensor> {
        [self.input, self.output].into_iter().chain(self.rows).collect()
    }

    fn shapes_agree(&self, formats: Formats) -> bool {
        let Self { input, rows, first_column, output } = *self;
        rows.map_or(input.rows == output.rows, |rows| rows.is(1, output.rows, U32))
            && first_column + input.columns <= output.columns
            && [input, output].into_iter().all(|tensor| tensor.is_f32_or(formats.activation))
    }
}
