//! How much a model is to think, and how its template is told.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use shardwright_text::Chat;

use crate::error::ApiError;

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReasoningEffort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

/// vLLM's parameters, which all three chat APIs take.
#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct ThinkingFields {
    /// After so many tokens, the thought is ended. -1 sets no limit.
    thinking_token_budget: Option<i64>,
    /// If false, the model still thinks, but the reply leaves that out.
    include_reasoning: Option<bool>,
    /// Variables for the chat template, such as `enable_thinking`.
    chat_template_kwargs: Option<Map<String, Value>>,
}

pub struct Thinking {
    /// `None` leaves it to the template.
    pub is_enabled: Option<bool>,
    pub effort: Option<ReasoningEffort>,
    pub max_tokens: Option<usize>,
    pub is_hidden: bool,
}

impl ThinkingFields {
    /// Also returns the template's variables.
    pub fn check(self, effort: Option<ReasoningEffort>) -> Result<(Thinking, Map<String, Value>), ApiError> {
        let refuse = |_| ApiError::invalid("thinking_token_budget", "must be at least 0, or -1 for no limit");
        let max_tokens = self.thinking_token_budget.filter(|tokens| *tokens != -1).map(usize::try_from);
        let variables = self.chat_template_kwargs.unwrap_or_default();
        let by_name = ["enable_thinking", "thinking"].iter().find_map(|name| variables.get(*name)?.as_bool());
        let thinking = Thinking {
            // The template's own switch overrules an effort.
            is_enabled: effort.filter(|_| by_name.is_none()).map(|effort| effort != ReasoningEffort::None),
            effort,
            max_tokens: max_tokens.transpose().map_err(refuse)?,
            is_hidden: self.include_reasoning == Some(false),
        };
        Ok((thinking, variables))
    }
}

impl Thinking {
    /// Some templates have no switch, so a thought that was turned off is also ended as soon as it starts.
    pub(super) fn budget(&self) -> Option<usize> {
        if self.is_enabled == Some(false) { Some(0) } else { self.max_tokens }
    }

    pub(super) fn variables(&self, chat: &Chat) -> impl Iterator<Item = (String, Value)> {
        let all = [
            ("enable_thinking", json!(self.is_enabled)),
            ("thinking", json!(self.is_enabled)),
            ("reasoning_effort", json!(self.effort)),
            ("thinking_budget", json!(self.budget())),
        ];
        let wanted = all.into_iter().filter(|(name, value)| !value.is_null() && chat.reads(name));
        wanted.map(|(name, value)| (name.into(), value))
    }
}
