//! `/v1/rerank`, as in vLLM, Cohere's API and Jina's.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shardwright_engine::PoolingInput;
use shardwright_planner::Task;
use shardwright_text::EncodedInput;

use super::batch::{Batch, PoolingFields, PoolingUsage};
use crate::body::{Count, List, StringOr, merged};
use crate::error::ApiError;
use crate::json_writer::{Array, Text};
use crate::server::{Server, Service};
use crate::{admission, limits, response};

#[derive(Deserialize, JsonSchema)]
#[schemars(transform = merged)]
pub struct RerankRequest(RerankFields, PoolingFields);

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct RerankFields {
    query: String,
    documents: List<StringOr<RerankDocument>, { limits::POOLING_INPUTS }>,
    /// How many of the best to return. By default, and with 0, all.
    top_n: Option<Count<0>>,
    /// True by default.
    return_documents: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a string, or an object with a `text`")]
struct RerankDocument {
    text: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Reranked {
    id: String,
    model: String,
    /// Best first.
    results: Array<RerankResult>,
    usage: PoolingUsage,
}

#[derive(Serialize, JsonSchema)]
struct RerankResult {
    /// Its place in `documents`.
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<ReturnedDocument>,
}

#[derive(Serialize, JsonSchema)]
struct ReturnedDocument {
    text: Text,
}

/// A request that is within its limits.
struct Parsed {
    batch: Batch,
    query: String,
    documents: Vec<String>,
    /// The text to tokenize, which has the query once for each document.
    bytes: usize,
    top_n: Option<usize>,
    returns_documents: bool,
}

pub async fn rerank(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    let parsed = admission::receive(&server, request, |server, service, mut body, admitted| {
        let config = service.pooling(Task::Rerank)?;
        let RerankRequest(fields, common) = body.read()?;
        Parsed::new(fields, Batch::new(common, 1, config, server, admitted)?)
    });
    // A short body can hold much work, so its pool is chosen again.
    let (mut parsed, own) = (parsed.await?, server.clone());
    let tokenized = admission::run(&server, parsed.bytes, parsed.batch.admitted.memory.clone(), move || {
        parsed.tokenize(own.loaded_service()?).map(|()| parsed)
    });
    let Parsed { mut batch, mut documents, top_n, returns_documents, .. } = tokenized.await?;
    let mut logits = Vec::from_iter(batch.run(&server).await?.into_iter().flatten().enumerate());
    // Logits still differ where a sigmoid has rounded them all to 1. Equals keep their order.
    logits.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    logits.truncate(top_n.unwrap_or(usize::MAX));
    let config = server.loaded_service()?.pooling(Task::Rerank)?;
    let result = |(index, logit): (usize, f32)| RerankResult {
        index,
        relevance_score: config.score(logit),
        document: returns_documents.then(|| ReturnedDocument { text: std::mem::take(&mut documents[index]).into() }),
    };
    let reply = Reranked {
        id: format!("rerank-{}", batch.id),
        model: batch.model.clone(),
        results: Array::new(Vec::from_iter(logits.into_iter().map(result))),
        usage: batch.usage(),
    };
    Ok(response::json(&reply, &server.pools.long_replies, batch))
}

impl Parsed {
    fn new(fields: RerankFields, batch: Batch) -> Result<Self, ApiError> {
        let RerankFields { query, documents, top_n, return_documents } = fields;
        let text_of = |(StringOr::String(text) | StringOr::Other(RerankDocument { text }))| text;
        let documents = Vec::from_iter(documents.0.into_iter().map(text_of));
        if documents.is_empty() {
            return Err(ApiError::invalid("documents", "must not be empty"));
        }
        let (length, count, most) = (query.len(), documents.len(), limits::BODY_BYTES);
        if length * count > most {
            let problem = format!("its {length} bytes, once for each of {count} documents, exceed {most} bytes");
            return Err(ApiError::invalid("query", problem));
        }
        let of_documents: usize = documents.iter().map(String::len).sum();
        batch.admitted.memory.grow(length + of_documents + size_of_val(&documents[..]))?;
        Ok(Self {
            batch,
            query,
            documents,
            bytes: length * count + of_documents,
            top_n: top_n.map(|count| count.0).filter(|count| *count > 0),
            returns_documents: return_documents.unwrap_or(true),
        })
    }

    fn tokenize(&mut self, service: &Service) -> Result<(), ApiError> {
        let (config, memory) = (service.pooling(Task::Rerank)?, self.batch.admitted.memory.clone());
        let longest = self.documents.iter().map(|document| config.memory_to_prepare(document)).max().unwrap_or(0);
        let _copies = memory.scratch(config.memory_to_prepare(&self.query) + longest)?;
        let query = config.prepare(&config.prompt, &self.query);
        for (at, document) in self.documents.iter().enumerate() {
            let param = format!("documents[{at}]");
            let pair = service.text.encode_pair(&query, &config.prepare("", document), self.batch.max_tokens, &memory);
            let EncodedInput { tokens, second_segment, .. } =
                pair.map_err(|error| ApiError::in_param(&param, error))?;
            self.batch.push(&param, PoolingInput { tokens, second_segment })?;
        }
        Ok(())
    }
}
