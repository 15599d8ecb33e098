//! Embedders and rerankers against the output of sentence-transformers.

use serde::Deserialize;
use serde_json::json;

use crate::reference::read;
use crate::server::Server;
use crate::{EMBEDDINGS, RERANK, concurrently};

/// The largest Euclidean distance allowed from an embedding of length 1.
pub const DISTANCE: f32 = 0.02;

/// An input, the tokens that are left of it after the cut, and its embedding in float32.
#[derive(Clone, Deserialize)]
pub struct Embedded {
    pub input: String,
    pub tokens: usize,
    pub embedding: Vec<f32>,
}

/// A query and its documents, the tokens of all their pairs, and the logit of each in float32.
#[derive(Clone, Deserialize)]
pub struct Ranked {
    pub query: String,
    pub documents: Vec<String>,
    pub tokens: usize,
    pub logits: Vec<f32>,
}

pub fn embeddings(model: &str) -> Vec<Embedded> {
    read(&format!("embedders/{model}"))
}

pub fn rankings(model: &str) -> Vec<Ranked> {
    read(&format!("rerankers/{model}"))
}

/// Embeds all inputs in one request, and checks its count of tokens.
pub fn embed(server: &Server, cases: &[Embedded]) -> Vec<Vec<f32>> {
    embed_with(server, "", cases)
}

fn embed_with(server: &Server, model: &str, cases: &[Embedded]) -> Vec<Vec<f32>> {
    let inputs = Vec::from_iter(cases.iter().map(|case| &case.input));
    let reply = server.reply(EMBEDDINGS, json!({"model": model, "input": inputs}));
    assert_eq!(reply["usage"]["prompt_tokens"], cases.iter().map(|case| case.tokens).sum::<usize>());
    (0..cases.len()).map(|index| serde_json::from_value(reply["data"][index]["embedding"].clone()).unwrap()).collect()
}

/// The Euclidean distance, as a share of the length of `expected`, which is 1 if the model normalises.
pub fn distance(embedding: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(embedding.len(), expected.len());
    let squares: f32 = embedding.iter().zip(expected).map(|(ours, theirs)| (ours - theirs).powi(2)).sum();
    (squares / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

pub fn worst_distance(server: &Server, cases: &[Embedded]) -> f32 {
    worst_distance_of(server, "", cases)
}

pub fn worst_distance_of(server: &Server, model: &str, cases: &[Embedded]) -> f32 {
    worst(
        embed_with(server, model, cases)
            .iter()
            .zip(cases)
            .map(|(embedding, case)| distance(embedding, &case.embedding)),
    )
}

/// The largest error in a logit. `activation` is what sentence-transformers applies to this model's logits.
pub fn worst_logit_error(server: &Server, cases: &[Ranked], activation: Activation) -> f32 {
    worst_logit_error_of(server, "", cases, activation)
}

pub fn worst_logit_error_of(server: &Server, model: &str, cases: &[Ranked], activation: Activation) -> f32 {
    let errors = concurrently(cases, |case| {
        let reply = server.reply(RERANK, json!({"model": model, "query": case.query, "documents": case.documents}));
        assert_eq!(reply["usage"]["total_tokens"], case.tokens);
        let mut results: Vec<Scored> = serde_json::from_value(reply["results"].clone()).unwrap();
        assert!(results.is_sorted_by(|better, worse| better.relevance_score >= worse.relevance_score), "{reply}");
        results.sort_by_key(|result| result.index);
        assert!(results.iter().map(|result| result.index).eq(0..case.documents.len()), "{reply}");
        let logits = results.iter().map(|Scored { relevance_score: score, .. }| match activation {
            Activation::Identity => *score,
            Activation::Sigmoid => (score / (1.0 - score)).ln(),
        });
        worst(logits.zip(&case.logits).map(|(ours, theirs)| (ours as f32 - theirs).abs()))
    });
    worst(errors.into_iter())
}

#[derive(Clone, Copy)]
pub enum Activation {
    Identity,
    Sigmoid,
}

#[derive(Deserialize)]
struct Scored {
    index: usize,
    relevance_score: f64,
}

fn worst(errors: impl Iterator<Item = f32>) -> f32 {
    errors.map(f32::abs).max_by(f32::total_cmp).unwrap()
}

#[track_caller]
pub fn assert_at_most(what: &str, error: f32, bound: f32) {
    println!("{what}: {error:.5}");
    assert!(error <= bound, "{what}: {error} is over {bound}");
}
