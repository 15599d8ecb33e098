//! OpenAI's replies and stream chunks.

use std::collections::HashMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_with::skip_serializing_none;
use shardwright_engine::FinishReason;
use shardwright_text::Vocabulary;

use super::logprobs::{ChatLogprobs, LogprobWriter, PromptLogprobs, TextLogprobs};
use super::message::ChatOutput;
use super::request::ReplyOptions;
use crate::choice::{CompletionOutput, StopReason};
use crate::generation::Usage;
use crate::json_writer::{Array, Text};

const FINGERPRINT: &str = concat!("shardwright-", env!("CARGO_PKG_VERSION"));

/// A reply, or a chunk of a stream.
#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{C}Completion")]
pub struct Completion<C> {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    system_fingerprint: &'static str,
    choices: Array<Choice<C>>,
    /// With `include_usage`, it is null in a stream's other chunks.
    usage: Option<Option<CompletionUsage>>,
    /// For a chat. A text completion has them in each choice.
    prompt_logprobs: Option<PromptLogprobs>,
    /// For a chat, as in vLLM. Each choice has them too.
    prompt_token_ids: Option<Array<u32>>,
}

#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{C}Choice")]
struct Choice<C> {
    index: usize,
    #[serde(flatten)]
    content: C,
    #[serialize_always]
    finish_reason: Option<ChoiceFinishReason>,
    /// The stop string or stop token that ended it.
    stop_reason: Option<Option<StopReason>>,
    token_ids: Option<Array<u32>>,
    prompt_token_ids: Option<Array<u32>>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ChoiceFinishReason {
    Stop,
    Length,
    ToolCalls,
}

#[derive(Serialize, JsonSchema)]
struct CompletionUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
    completion_tokens_details: CompletionTokensDetails,
}

#[derive(Serialize, JsonSchema)]
struct PromptTokensDetails {
    cached_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct CompletionTokensDetails {
    pub reasoning_tokens: usize,
}

/// What a choice holds in one of the two APIs.
pub trait Content: Serialize + Sized + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    const HAS_ONE_PROMPT: bool;

    fn new(output: CompletionOutput, sent: &mut Sent, format: &Format) -> (Self, Arc<CompletionOutput>);
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Text")]
pub struct TextContent {
    text: Text,
    logprobs: Option<TextLogprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
}

impl Content for TextContent {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;
    const HAS_ONE_PROMPT: bool = false;

    fn new(output: CompletionOutput, sent: &mut Sent, format: &Format) -> (Self, Arc<CompletionOutput>) {
        let (output, Format { options, logprobs }) = (Arc::new(output), format);
        let content = Self {
            text: (output.echo().map_or("", |(_, echo)| &echo.text).to_owned() + &output.content()).into(),
            logprobs: options.logprobs.map(|top| logprobs.of_text(&output, top, &mut sent.characters)),
            prompt_logprobs: format.prompt_logprobs(&output),
        };
        (content, output)
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Chat")]
pub struct ChatContent {
    #[serde(flatten)]
    output: ChatOutput,
    logprobs: Option<ChatLogprobs>,
}

impl Content for ChatContent {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const HAS_ONE_PROMPT: bool = true;

    fn new(mut output: CompletionOutput, sent: &mut Sent, format: &Format) -> (Self, Arc<CompletionOutput>) {
        let (message, output) = (ChatOutput::new(&mut output, &mut sent.calls, &format.options), Arc::new(output));
        (Self { output: message, logprobs: format.options.logprobs.map(|_| format.logprobs.of_chat(&output)) }, output)
    }
}

/// How much of one choice has been sent.
#[derive(Default)]
pub struct Sent {
    characters: usize,
    calls: usize,
}

#[derive(Clone)]
pub struct Format {
    pub options: ReplyOptions,
    logprobs: LogprobWriter,
}

impl Format {
    fn choice<C: Content>(&self, index: usize, mut output: CompletionOutput, sent: &mut Sent) -> Choice<C> {
        let stop_reason = output.finish.map(|_| output.stop_reason.take());
        let (content, output) = C::new(output, sent, self);
        let finish_reason = output.finish.map(|finish| match finish {
            FinishReason::Length => ChoiceFinishReason::Length,
            _ if sent.calls > 0 => ChoiceFinishReason::ToolCalls,
            _ => ChoiceFinishReason::Stop,
        });
        let prompt_token_ids = self.prompt_token_ids(&output);
        let ids = (0..output.tokens.len()).map(move |at| output.tokens[at].token.id);
        let token_ids = self.options.token_ids.then(|| Array::new(ids));
        Choice { index, content, finish_reason, stop_reason, token_ids, prompt_token_ids }
    }

    fn prompt_token_ids(&self, output: &CompletionOutput) -> Option<Array<u32>> {
        let prompt = output.prefill_output.as_ref().filter(|_| self.options.token_ids)?.prompt.clone();
        Some(Array::new((0..prompt.tokens.len()).map(move |at| prompt.tokens[at])))
    }

    fn prompt_logprobs(&self, output: &Arc<CompletionOutput>) -> Option<PromptLogprobs> {
        self.logprobs.of_prompt(output, self.options.prompt_logprobs.filter(|_| !self.options.stream)?)
    }
}

pub struct Reply {
    pub format: Format,
    id: String,
    model: String,
    created: i64,
    sent: HashMap<usize, Sent>,
}

impl Reply {
    pub fn new(options: ReplyOptions, id: String, model: &str, vocabulary: Arc<Vocabulary>) -> Self {
        let format = Format { options, logprobs: LogprobWriter { vocabulary, tokens_as_ids: options.tokens_as_ids } };
        Self { format, id, model: model.into(), created: chrono::Utc::now().timestamp(), sent: HashMap::new() }
    }

    pub fn whole<C: Content>(self, mut samples: Vec<CompletionOutput>, usage: Usage) -> Completion<C> {
        let (format, ReplyOptions { n, best_of, .. }) = (self.format.clone(), self.format.options);
        for of_one_prompt in samples.chunks_mut(best_of).filter(|_| best_of > n) {
            of_one_prompt.sort_by(|a, b| b.mean_log_probability.total_cmp(&a.mean_log_probability));
        }
        let scored = samples.first_mut().filter(|_| C::HAS_ONE_PROMPT).map(CompletionOutput::split_off_prompt_logprobs);
        let prompt_token_ids = scored.as_ref().and_then(|scored| format.prompt_token_ids(scored));
        let prompt_logprobs = scored.and_then(|scored| format.prompt_logprobs(&Arc::new(scored)));
        let kept = samples.into_iter().enumerate().filter(move |(at, _)| at % best_of < n).map(|(_, sample)| sample);
        let choices = kept.enumerate().map(move |(index, sample)| format.choice(index, sample, &mut Sent::default()));
        Completion { prompt_logprobs, prompt_token_ids, ..self.completion(Array::new(choices), Some(usage)) }
    }

    pub fn chunk<C: Content + Send>(&mut self, output: CompletionOutput, usage: Usage) -> Completion<C> {
        let (index, prompt_token_ids) =
            (output.choice, self.format.prompt_token_ids(&output).filter(|_| C::HAS_ONE_PROMPT));
        let choice = self.format.choice(index, output, self.sent.entry(index).or_default());
        Completion {
            prompt_token_ids,
            ..self.completion(Array::new([choice]), self.format.options.usage_in_each_chunk.then_some(usage))
        }
    }

    /// The stream's final chunk, if `include_usage` was set.
    pub fn usage_chunk<C: Content + Send>(&self, usage: Usage) -> Option<Completion<C>> {
        self.format.options.usage_at_the_end.then(|| self.completion(Array::new([]), Some(usage)))
    }

    fn completion<C: Content>(&self, choices: Array<Choice<C>>, usage: Option<Usage>) -> Completion<C> {
        let usage = usage.map(|usage| CompletionUsage {
            prompt_tokens: usage.prompt_tokens,
            completion_tokens: usage.completion_tokens,
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
            prompt_tokens_details: PromptTokensDetails { cached_tokens: usage.cached_tokens },
            completion_tokens_details: CompletionTokensDetails { reasoning_tokens: usage.reasoning_tokens },
        });
        Completion {
            id: format!("{}-{}", C::ID_PREFIX, self.id),
            object: if self.format.options.stream { C::CHUNK_OBJECT } else { C::OBJECT },
            created: self.created,
            model: self.model.clone(),
            system_fingerprint: FINGERPRINT,
            choices,
            usage: (usage.is_some() || self.format.options.usage_at_the_end).then_some(usage),
            prompt_logprobs: None,
            prompt_token_ids: None,
        }
    }
}
