//! Log-probabilities, in the two shapes that OpenAI gives them.

use serde_json::{Map, Value, json};

use crate::generation::Piece;
use shardwright_engine::Token;
use shardwright_text::Vocabulary;

pub fn of_chat(piece: &Piece, vocabulary: &Vocabulary) -> Value {
    let entry =
        |id, logprob: f32| json!({"token": vocabulary.spelling(id), "logprob": logprob, "bytes": vocabulary.bytes(id)});
    let with_alternatives = |token: &Token| {
        let mut own = entry(token.id, token.log_probability);
        own["top_logprobs"] = token.alternatives.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
        own
    };
    let content: Value = piece.tokens.iter().map(|spoken| with_alternatives(&spoken.token)).collect();
    json!({"content": content, "refusal": null})
}

/// `offset` counts the characters of the choice so far.
pub fn of_text(piece: &Piece, offset: &mut usize, vocabulary: &Vocabulary) -> Value {
    // An id, its log-probabilities and its offset. Nothing precedes a prompt's first token, so it has none.
    let mut all: Vec<(u32, Option<&Token>, usize)> = Vec::new();
    if let Some((start, echo)) = piece.start.as_ref().and_then(|start| Some((start, start.prompt.echo.as_ref()?))) {
        let scores = [None].into_iter().chain(start.scores.iter().map(Some));
        all.extend(
            start.prompt.tokens.iter().zip(scores).zip(&echo.offsets).map(|((id, score), at)| (*id, score, *at)),
        );
        *offset += echo.text.chars().count();
    }
    for spoken in &piece.tokens {
        all.push((spoken.token.id, Some(&spoken.token), *offset));
        *offset += spoken.text.chars().count();
    }
    let likeliest = |token: &Token| {
        let mut by_spelling = Map::new();
        for (id, logprob) in token.alternatives.iter().chain([&(token.id, token.log_probability)]) {
            by_spelling.entry(vocabulary.spelling(*id)).or_insert(json!(logprob));
        }
        by_spelling
    };
    json!({
        "tokens": Vec::from_iter(all.iter().map(|(id, ..)| vocabulary.spelling(*id))),
        "token_logprobs": Vec::from_iter(all.iter().map(|(_, token, _)| token.map(|token| token.log_probability))),
        "top_logprobs": Vec::from_iter(all.iter().map(|(_, token, _)| token.map(likeliest))),
        "text_offset": Vec::from_iter(all.iter().map(|(.., offset)| offset)),
    })
}
