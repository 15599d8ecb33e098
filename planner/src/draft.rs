//! Gives a model its draft, and refuses one that does not match.

use std::sync::Arc;

use crate::config::ModelConfig;
use crate::models::eagle3;
use crate::spec::{DraftHead, HeadKind, Mixer};
use crate::speculation::{MAX_SPECULATIVE_TOKENS, SpeculativeConfig, SpeculativeMethod};
use crate::task::Task;

/// The models of one family pad the same vocabulary to different sizes, but by less than one part in so many.
const PADDING_PARTS: u64 = 1000;
/// A step has room for so many rows of logits, if its sequences' drafts could fill them.
const LEAST_ROWS: u64 = 64;
/// A GPU compiles attention for so many sizes of heads.
const MAX_HEAD_SIZES: usize = 2;

impl ModelConfig {
    /// The same model, with speculative decoding. `draft_json` is the `config.json` of the draft model, if the method
    /// [has one](SpeculativeMethod::has_draft_model). The error says why the two do not go together.
    pub fn with_speculation(
        self,
        method: SpeculativeMethod,
        num_speculative_tokens: Option<u32>,
        draft_json: Option<&str>,
    ) -> Result<Self, String> {
        // Each draft token of a recurrent model takes a whole state.
        let default = if method == SpeculativeMethod::Ngram && self.recurrent_heads().is_none() { 15 } else { 7 };
        let num_speculative_tokens = num_speculative_tokens.unwrap_or(default);
        if !(1..=MAX_SPECULATIVE_TOKENS).contains(&num_speculative_tokens) {
            let most = MAX_SPECULATIVE_TOKENS;
            return Err(format!("numSpeculativeTokens must be from 1 to {most}, not {num_speculative_tokens}"));
        }
        if self.is_encoder_decoder() && method != SpeculativeMethod::Ngram {
            return Err(format!("an encoder-decoder model can speculate only by ngram, not by {method}"));
        }
        let draft = match (method, draft_json) {
            (SpeculativeMethod::Ngram, None) => None,
            (SpeculativeMethod::Mtp, None) => Some(self.mtp_head()?),
            (SpeculativeMethod::Draft, Some(json)) => Some(self.draft_model(json)?),
            (SpeculativeMethod::Eagle3, Some(json)) => Some(self.eagle3_head(json)?),
            (_, None) => return Err(format!("speculation by {method} needs a draft model")),
            (_, Some(_)) => return Err(format!("speculation by {method} takes no draft model")),
        };
        draft.iter().try_for_each(|draft| self.check_kernels_suit(draft))?;
        let speculation = Some(SpeculativeConfig { method, num_speculative_tokens });
        Ok(Self { speculation, draft: draft.map(Arc::new), ..self })
    }

    /// In the model of a [`Plan`](crate::Plan), it is None if the plan cannot speculate.
    pub fn speculation(&self) -> Option<SpeculativeConfig> {
        self.speculation
    }

    /// The model as so many pipeline stages run it. The draft would need the last stage's tokens in the first.
    pub(crate) fn over_nodes(&self, nodes: u32) -> Self {
        if nodes > 1 { self.without_speculation() } else { self.clone() }
    }

    pub(crate) fn without_speculation(&self) -> Self {
        Self { speculation: None, draft: None, ..self.clone() }
    }

    /// The rows of logits in a step of so many sequences and tokens: one for each sequence, and one for each draft token.
    pub(crate) fn step_rows(&self, sequences: u64, tokens: u64) -> u64 {
        sequences.max((sequences * (1 + self.speculative_tokens())).min(LEAST_ROWS).min(tokens))
    }

    pub(crate) fn speculative_tokens(&self) -> u64 {
        self.speculation.map_or(0, |config| config.num_speculative_tokens.into())
    }

    /// Set if this is a draft that goes on from its target's hidden states.
    pub(crate) fn draft_head(&self) -> Option<&DraftHead> {
        self.spec.last_stack().draft_head.as_ref()
    }

    /// The tokens that its LM head scores. An EAGLE-3 head has only the common ones.
    pub(crate) fn scored_vocab(&self) -> u64 {
        match self.draft_head().map(|head| &head.kind) {
            Some(HeadKind::Eagle3(eagle3)) => eagle3.vocab,
            _ => self.vocab,
        }
    }

    fn mtp_head(&self) -> Result<Self, String> {
        let head = self.spec.mtp_head().ok_or(
            "speculation by mtp needs a layer for multi-token prediction, and config.json has none that is supported",
        )?;
        Self::parse_as(&self.json.0, |_, _| Ok(head)).map_err(|error| error.to_string())
    }

    fn draft_model(&self, json: &str) -> Result<Self, String> {
        if eagle3::is_head(json) {
            return Err("the draft model is an EAGLE-3 head: speculate by eagle3".to_owned());
        }
        let draft = Self::parse(json).map_err(|error| format!("the draft model's {error}"))?;
        if draft.task != Task::Generate || draft.is_encoder_decoder() {
            return Err("the draft model must be a decoder that generates text".to_owned());
        }
        if draft.vocab.abs_diff(self.vocab) > self.vocab / PADDING_PARTS {
            return Err(other_vocabulary(draft.vocab, self.vocab));
        }
        Ok(draft)
    }

    fn eagle3_head(&self, json: &str) -> Result<Self, String> {
        let read = |as_llama: String| {
            Self::parse_as(&as_llama, |config, llama| eagle3::read(config, llama, self.spec.dimensions))
        };
        let head = eagle3::as_llama(json).and_then(read).map_err(|error| format!("the draft model's {error}"))?;
        if head.vocab == self.vocab { Ok(head) } else { Err(other_vocabulary(head.vocab, self.vocab)) }
    }

    /// Both run on the same kernels.
    fn check_kernels_suit(&self, draft: &Self) -> Result<(), String> {
        let mut sizes = Vec::from_iter([self, draft].into_iter().flat_map(|model| {
            let attending = model.spec.layer_kinds().filter(|layer| layer.mixer.attention_scale().is_some());
            attending.map(|layer| {
                let latent_dim = if let Mixer::Latent(latent) = &layer.mixer { Some(latent.latent_dim) } else { None };
                (model.shape_of(&layer.mixer).head_dim, latent_dim)
            })
        }));
        sizes.sort_unstable();
        sizes.dedup();
        if sizes.len() > MAX_HEAD_SIZES {
            let sizes = Vec::from_iter(sizes.iter().map(|(size, _)| size.to_string())).join(", ");
            return Err(format!("the model and the draft model have more than two sizes of heads: {sizes}"));
        }
        let states = [self, draft]
            .map(|model| model.recurrent_heads().map(|heads| (heads.recurrence, heads.key_dim, heads.value_dim)));
        match states {
            [Some(own), Some(other)] if own != other => {
                Err("the draft model's recurrent layers are of another kind or head size than the model's".to_owned())
            }
            _ => Ok(()),
        }
    }
}

fn other_vocabulary(of_draft: u64, of_model: u64) -> String {
    format!("the draft model has another vocabulary: its `vocab_size` is {of_draft}, and the model's is {of_model}")
}
