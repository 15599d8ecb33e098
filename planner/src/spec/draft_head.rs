//! A draft that is not a whole model: a layer or two that go on from the target model's hidden states.
//!
//! At position `i` it takes the target's hidden state of that position and the token of the next, and predicts the token
//! after that. For further tokens, its own output stands in for the target's.

use super::norm::RmsNorm;
use crate::parameter::Parameter;

/// The head's input is `[embedding_norm(embedding), hidden_norm(hidden state)]`, side by side.
#[derive(Clone, Debug, PartialEq)]
pub struct DraftHead {
    /// Starts the names of these tensors, and of the final norm.
    pub module: String,
    /// The same for each of its layers.
    pub layer_modules: Vec<String>,
    pub embedding_norm: RmsNorm,
    pub hidden_norm: RmsNorm,
    /// What it multiplies depends on the kind. Every rank has all of it.
    pub fc: Parameter,
    pub kind: HeadKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum HeadKind {
    /// DeepSeek's multi-token prediction. The hidden state is that after the final norm, and `fc` makes the residual of
    /// the input. The embedding and the LM head are the target's.
    Mtp,
    Eagle3(Eagle3),
}

/// `fc` makes the hidden state of three of the target's. That starts the residual, and attention takes the input as it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Eagle3 {
    /// The layers of the target whose inputs it reads.
    pub target_layers: [usize; 3],
    /// The residual starts from the hidden state after its norm.
    pub norms_residual: bool,
    /// Otherwise it uses the target's.
    pub has_embedding: bool,
    /// The tokens of its LM head. The tensor `d2t` says which they are.
    pub vocab: u64,
}

impl DraftHead {
    pub fn eagle3(&self) -> Option<&Eagle3> {
        if let HeadKind::Eagle3(eagle3) = &self.kind { Some(eagle3) } else { None }
    }

    pub fn has_embedding(&self) -> bool {
        self.eagle3().is_some_and(|eagle3| eagle3.has_embedding)
    }

    pub fn has_lm_head(&self) -> bool {
        self.eagle3().is_some()
    }

    pub fn parameters(&self) -> [&Parameter; 3] {
        [&self.embedding_norm.weight, &self.hidden_norm.weight, &self.fc]
    }
}
