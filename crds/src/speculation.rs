//! Speculative decoding, in the spec and in the plan.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::ModelSource;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = json!([
    {
        "rule": "has(self.model) || !(self.method in ['draft', 'eagle3'])",
        "message": "the methods draft and eagle3 need a model",
        "fieldPath": ".model",
    },
    {
        "rule": "!has(self.model) || self.method in ['draft', 'eagle3']",
        "message": "only the methods draft and eagle3 take a model",
        "fieldPath": ".model",
    },
    {
        "rule": "!has(self.model) || !has(self.model.huggingFace) || !has(self.model.huggingFace.cache)",
        "message": "a draft model has no cache of its own; it uses the model's",
        "fieldPath": ".model.huggingFace.cache",
    },
])))]
#[serde(rename_all = "camelCase")]
pub struct Speculation {
    /// Where the draft tokens come from. ngram: the prompt and the output so far. draft: a smaller model with the same
    /// vocabulary. mtp: the checkpoint's own layer for multi-token prediction. eagle3: a head trained for the model.
    pub method: SpeculativeMethod,

    /// The draft model, or the EAGLE-3 head. It has the fields of `spec.model`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<ModelSource>,

    /// The most tokens that are drafted for a sequence in one step. Default: 7; for ngram 15, unless the model is a
    /// hybrid.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 15))]
    pub num_speculative_tokens: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SpeculativeMethod {
    Ngram,
    Draft,
    Mtp,
    Eagle3,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlannedSpeculation {
    /// As in the spec.
    pub method: SpeculativeMethod,

    /// The most tokens that are drafted for a sequence in one step.
    pub num_speculative_tokens: u32,

    /// The commit of the draft model that every pod loads. Absent for a volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_commit: Option<String>,

    /// A digest of what that commit was resolved from. Absent without a draft model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_revision_digest: Option<String>,
}
