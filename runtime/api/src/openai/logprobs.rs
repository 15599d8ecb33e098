//! Formats log-probabilities for OpenAI's chat and text completions.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use shardwright_engine::Token;
use shardwright_text::Vocabulary;

use crate::generation::CompletionOutput;
use crate::json_writer::{Json, Object};

pub fn of_chat(output: &Arc<CompletionOutput>, vocabulary: &Arc<Vocabulary>) -> Object {
    let (output, vocabulary) = (output.clone(), vocabulary.clone());
    let content = (0..output.tokens.len()).map(move |at| {
        let token = &output.tokens[at].token;
        let entry = |id, logprob: f32| json!({"token": vocabulary.token_str(id), "logprob": logprob, "bytes": vocabulary.bytes(id)});
        let mut own = entry(token.id, token.log_probability);
        own["top_logprobs"] = token.alternatives.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
        own
    });
    Object::default().with("content", Json::array(content)).with("refusal", Value::Null)
}

/// `offset` is the number of characters that this choice has sent so far, and is updated.
pub fn of_text(output: &Arc<CompletionOutput>, offset: &mut usize, vocabulary: &Arc<Vocabulary>) -> Object {
    let echo = output.echo().map(|(_, echo)| echo);
    let mut offsets = echo.map_or(Vec::new(), |echo| echo.offsets.clone());
    *offset += echo.map_or(0, |echo| echo.text.chars().count());
    for decoded in &output.tokens {
        offsets.push(*offset);
        *offset += decoded.text.chars().count();
    }
    let column = |cell: fn(&Vocabulary, u32, Option<&Token>) -> Value| {
        let (output, vocabulary) = (output.clone(), vocabulary.clone());
        Json::array((0..offsets.len()).map(move |at| {
            let (id, scored) = token_at(&output, at);
            cell(&vocabulary, id, scored)
        }))
    };
    Object::default()
        .with("tokens", column(|vocabulary, id, _| vocabulary.token_str(id).into()))
        .with("token_logprobs", column(|_, _, scored| scored.map(|token| token.log_probability).into()))
        .with(
            "top_logprobs",
            column(|vocabulary, _, scored| scored.map(|token| top_logprobs(token, vocabulary)).into()),
        )
        .with("text_offset", Json::array(offsets.into_iter()))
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

fn top_logprobs(token: &Token, vocabulary: &Vocabulary) -> Map<String, Value> {
    let mut by_token_str = Map::new();
    for (id, logprob) in token.alternatives.iter().chain([&(token.id, token.log_probability)]) {
        by_token_str.entry(vocabulary.token_str(*id)).or_insert(json!(logprob));
    }
    by_token_str
}
