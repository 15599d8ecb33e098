//! Formats log-probabilities for OpenAI's chat and text completions.

use serde_json::{Map, Value, json};
use shardwright_engine::Token;
use shardwright_text::Vocabulary;

use crate::generation::CompletionOutput;

pub fn of_chat(output: &CompletionOutput, vocabulary: &Vocabulary) -> Value {
    let entry = |id, logprob: f32| json!({"token": vocabulary.token_str(id), "logprob": logprob, "bytes": vocabulary.bytes(id)});
    let with_alternatives = |token: &Token| {
        let mut own = entry(token.id, token.log_probability);
        own["top_logprobs"] = token.alternatives.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
        own
    };
    let content: Value = output.tokens.iter().map(|decoded| with_alternatives(&decoded.token)).collect();
    json!({"content": content, "refusal": null})
}

/// `offset` is the number of characters that this choice has sent so far, and is updated.
pub fn of_text(output: &CompletionOutput, offset: &mut usize, vocabulary: &Vocabulary) -> Value {
    // Each token's id, log-probabilities and text offset. A prompt's first token has no log-probabilities.
    let mut all: Vec<(u32, Option<&Token>, usize)> = Vec::new();
    if let Some((prefill_output, echo)) = output
        .prefill_output
        .as_ref()
        .and_then(|prefill_output| Some((prefill_output, prefill_output.prompt.echo.as_ref()?)))
    {
        let prompt_logprobs = [None].into_iter().chain(prefill_output.prompt_logprobs.iter().map(Some));
        all.extend(
            prefill_output
                .prompt
                .tokens
                .iter()
                .zip(prompt_logprobs)
                .zip(&echo.offsets)
                .map(|((id, score), at)| (*id, score, *at)),
        );
        *offset += echo.text.chars().count();
    }
    for decoded in &output.tokens {
        all.push((decoded.token.id, Some(&decoded.token), *offset));
        *offset += decoded.text.chars().count();
    }
    let top_logprobs = |token: &Token| {
        let mut by_token_str = Map::new();
        for (id, logprob) in token.alternatives.iter().chain([&(token.id, token.log_probability)]) {
            by_token_str.entry(vocabulary.token_str(*id)).or_insert(json!(logprob));
        }
        by_token_str
    };
    json!({
        "tokens": Vec::from_iter(all.iter().map(|(id, ..)| vocabulary.token_str(*id))),
        "token_logprobs": Vec::from_iter(all.iter().map(|(_, token, _)| token.map(|token| token.log_probability))),
        "top_logprobs": Vec::from_iter(all.iter().map(|(_, token, _)| token.map(top_logprobs))),
        "text_offset": Vec::from_iter(all.iter().map(|(.., offset)| offset)),
    })
}
