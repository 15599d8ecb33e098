//! A model as data: an embedding, one or two stacks of layers, and its heads.
//!
//! Each file in `models/` reads its `config.json` into a [`ModelSpec`]. `layout/forward/` lowers that to ops.

mod draft_head;
mod ffn;
mod layer;
mod mixer;
mod model;
mod norm;

pub use self::draft_head::{DraftHead, Eagle3, HeadKind};
pub use self::ffn::{BranchNorms, Experts, Ffn, Mlp, Moe, Router};
pub use self::layer::{LayerSpec, Layers, PerLayerInput};
pub use self::mixer::{Attention, CrossAttention, HeadShape, Latent, Mixer, Recurrent};
pub use self::model::{
    Dimensions, LmHead, ModelSpec, PerLayerEmbedding, ScoreHead, Stack, StackedExperts, TensorNames,
};
pub use self::norm::{LayerNorm, Norm, RmsNorm, SublayerNorm};
