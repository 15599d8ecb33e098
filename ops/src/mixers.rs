//! The shapes of a model's mixers: the parts of its layers in which tokens see each other.

use crate::attention::Heads;
use crate::recurrent::RecurrentHeads;

/// Those of one rank. A GPU compiles its kernels for their head sizes, and the warmup checks them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mixers {
    /// Gemma 4's sliding and full layers have different heads.
    pub attention: [Option<Heads>; 2],
    pub recurrent: Option<RecurrentHeads>,
}

impl Mixers {
    pub fn attention(self) -> impl Iterator<Item = Heads> {
        self.attention.into_iter().flatten()
    }
}

impl From<Heads> for Mixers {
    fn from(heads: Heads) -> Self {
        Self { attention: [Some(heads), None], recurrent: None }
    }
}

/// Attention with this head size.
impl From<usize> for Mixers {
    fn from(head_dim: usize) -> Self {
        Heads::new(1, 1, head_dim).into()
    }
}
