//! Log-probabilities, as OpenAI's chat and text completions and vLLM's `prompt_logprobs` give them.

use std::sync::Arc;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;
use shardwright_engine::Token;
use shardwright_text::Vocabulary;

use crate::choice::CompletionOutput;
use crate::json_writer::Array;

#[derive(Serialize, JsonSchema)]
pub struct ChatLogprobs {
    content: Array<ChatTokenLogprobs>,
    refusal: (),
}

#[derive(Serialize, JsonSchema)]
struct ChatTokenLogprobs {
    #[serde(flatten)]
    own: ChatLogprob,
    top_logprobs: Vec<ChatLogprob>,
}

#[derive(Serialize, JsonSchema)]
struct ChatLogprob {
    token: String,
    logprob: f64,
    bytes: Vec<u8>,
}

#[derive(Serialize, JsonSchema)]
pub struct TextLogprobs {
    tokens: Array<String>,
    token_logprobs: Array<Option<f64>>,
    top_logprobs: Array<Option<IndexMap<String, f64>>>,
    text_offset: Array<usize>,
}

/// For each token of the prompt but the first: itself and the likeliest, by their ids.
pub type PromptLogprobs = Array<Option<IndexMap<String, PromptLogprob>>>;

#[derive(Serialize, JsonSchema)]
pub struct PromptLogprob {
    logprob: f64,
    /// 1 is the likeliest.
    rank: Option<u32>,
    decoded_token: String,
}

#[derive(Clone)]
pub struct LogprobWriter {
    pub vocabulary: Arc<Vocabulary>,
    pub tokens_as_ids: bool,
}

impl LogprobWriter {
    pub fn of_chat(&self, output: &Arc<CompletionOutput>) -> ChatLogprobs {
        let (writer, output) = (self.clone(), output.clone());
        let content = (0..output.tokens.len()).map(move |at| {
            let entry = |&(id, logprob): &(u32, f32)| ChatLogprob {
                token: writer.spell(id),
                logprob: logprob.into(),
                bytes: writer.vocabulary.bytes(id),
            };
            let token = &output.tokens[at].token;
            let top_logprobs = token.alternatives.iter().map(entry).collect();
            ChatTokenLogprobs { own: entry(&(token.id, token.log_probability)), top_logprobs }
        });
        ChatLogprobs { content: Array::new(content), refusal: () }
    }

    /// `offset` is the number of characters that this choice has sent so far, and is updated.
    pub fn of_text(&self, output: &Arc<CompletionOutput>, top: usize, offset: &mut usize) -> TextLogprobs {
        let echo = output.echo().map(|(_, echo)| echo);
        let mut offsets = echo.map_or(Vec::new(), |echo| echo.offsets.clone());
        *offset += echo.map_or(0, |echo| echo.text.chars().count());
        for decoded in &output.tokens {
            offsets.push(*offset);
            *offset += decoded.text.chars().count();
        }
        let top_logprobs = move |writer: &Self, token: &Token| {
            let mut by_spelling = IndexMap::new();
            for (id, logprob) in token.alternatives.iter().take(top).chain([&(token.id, token.log_probability)]) {
                by_spelling.entry(writer.spell(*id)).or_insert(f64::from(*logprob));
            }
            by_spelling
        };
        let rows = offsets.len();
        TextLogprobs {
            tokens: self.column(output, rows, |writer, id, _| writer.spell(id)),
            token_logprobs: self.column(output, rows, |_, _, scored| Some(scored?.log_probability.into())),
            top_logprobs: self.column(output, rows, move |writer, _, scored| Some(top_logprobs(writer, scored?))),
            text_offset: Array::new(offsets),
        }
    }

    pub fn of_prompt(&self, output: &Arc<CompletionOutput>, top: usize) -> Option<PromptLogprobs> {
        let (vocabulary, output) = (self.vocabulary.clone(), output.clone());
        Some(Array::new((0..output.prefill_output.as_ref()?.prompt.tokens.len()).map(move |at| {
            let token = output.prefill_output.as_ref()?.token(at).1?;
            let likeliest = token.alternatives.iter().take(top).zip(1..).map(|(own, rank)| (*own, Some(rank)));
            let all = [((token.id, token.log_probability), token.rank)].into_iter().chain(likeliest);
            let entry = |((id, logprob), rank): ((u32, f32), _)| {
                (
                    id.to_string(),
                    PromptLogprob { logprob: logprob.into(), rank, decoded_token: vocabulary.token_str(id) },
                )
            };
            Some(all.map(entry).collect())
        })))
    }

    fn column<T: Serialize>(
        &self,
        output: &Arc<CompletionOutput>,
        rows: usize,
        cell: impl Fn(&Self, u32, Option<&Token>) -> T + Send + 'static,
    ) -> Array<T> {
        let (writer, output) = (self.clone(), output.clone());
        Array::new((0..rows).map(move |at| {
            let (id, scored) = token_at(&output, at);
            cell(&writer, id, scored)
        }))
    }

    fn spell(&self, token: u32) -> String {
        if self.tokens_as_ids { format!("token_id:{token}") } else { self.vocabulary.token_str(token) }
    }
}

/// A token's id and log-probabilities, counted from the start of any echo.
fn token_at(output: &CompletionOutput, at: usize) -> (u32, Option<&Token>) {
    match output.echo() {
        Some((prefill_output, echo)) if at < echo.offsets.len() => prefill_output.token(at),
        echo => {
            let token = &output.tokens[at - echo.map_or(0, |(_, echo)| echo.offsets.len())].token;
            (token.id, Some(token))
        }
    }
}
