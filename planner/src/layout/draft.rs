//! How a rank's model and its draft share one arena and one device.

use shardwright_ops::{Encoding, Heads, Mixers, Precision, Tensor};

use super::rank::RankLayout;
use super::weights::{Scope, Weights};

/// The checkpoint that some weights come from. A head for multi-token prediction is in the model's own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Model,
    DraftModel,
}

impl RankLayout {
    /// The model or the head that drafts for this one. It has weights and caches of its own, and the same workspace.
    pub fn draft(&self) -> Option<&Self> {
        self.draft.as_deref()
    }

    /// This, and then any draft.
    pub fn with_draft(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.draft())
    }

    pub fn is_draft(&self) -> bool {
        self.target_vocabulary.is_some()
    }

    /// Whether it is a draft that goes on from the model's hidden states.
    pub fn is_draft_head(&self) -> bool {
        self.model.draft_head().is_some()
    }

    /// Whether its logits are those of the tokens with the same numbers. An EAGLE-3 head scores only some.
    pub fn scores_whole_vocabulary(&self) -> bool {
        self.model.scored_vocab() == self.model.vocab
    }

    pub fn weights_from(&self, origin: Origin) -> Vec<&Weights> {
        let has_draft_model = self.model.speculation.is_some_and(|config| config.method.has_draft_model());
        let is_own = |layout: &&Self| (layout.is_draft() && has_draft_model) == (origin == Origin::DraftModel);
        self.with_draft().filter(is_own).map(|layout| &layout.weights).collect()
    }

    /// The formats that its device must handle.
    pub fn precision(&self) -> Precision {
        let is_used = |encoding: &Encoding| self.with_draft().any(|each| each.model.encodings().contains(*encoding));
        let packed_weights = Encoding::ALL.into_iter().filter(is_used).collect();
        Precision { dtype: self.model.dtype, packed_weights, kv_cache: self.model.kv_cache_dtype }
    }

    /// What its device must have kernels for. Those depend only on the size of a head.
    pub fn mixers_with_draft(&self) -> Mixers {
        let (own, Some(draft)) = (self.mixers(), self.draft().map(Self::mixers)) else { return self.mixers() };
        let size = |heads: Heads| (heads.head_dim, heads.latent_dim);
        let first = own.attention[0];
        let second = own.attention().chain(draft.attention()).find(|other| Some(size(*other)) != first.map(size));
        Mixers { attention: [first, second], recurrent: own.recurrent.or(draft.recurrent) }
    }

    /// A draft head may use its target's.
    pub(super) fn embedding(&self) -> Tensor {
        match self.target_vocabulary.filter(|_| self.model.draft_head().is_some_and(|head| !head.has_embedding())) {
            Some([embedding, _]) => embedding,
            None => self.weights.matrix(Scope::Embedding, &self.model.spec.embedding).tensor,
        }
    }

    /// None unless the model generates.
    pub(super) fn lm_head(&self) -> Option<Tensor> {
        let head = self.model.spec.lm_head.as_ref()?;
        Some(match self.target_vocabulary.filter(|_| self.model.draft_head().is_some_and(|head| !head.has_lm_head())) {
            Some([_, lm_head]) => lm_head,
            None if self.model.tied_embeddings => self.embedding(),
            None => self.weights.matrix(Scope::Head, &head.weight).tensor,
        })
    }

    pub(super) fn vocabulary_weights(&self) -> [Tensor; 2] {
        [self.embedding(), self.lm_head().expect("a model with a draft generates")]
    }
}
