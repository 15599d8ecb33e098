//! OpenAI's `/v1/embeddings`.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwright_engine::PoolingInput;
use shardwright_planner::Task;
use shardwright_text::{InputOptions, TextProcessor};

use super::batch::{Batch, PoolingFields, PoolingUsage};
use crate::body::{Count, merged};
use crate::error::ApiError;
use crate::json_writer::Array;
use crate::pooling_config::PoolingConfig;
use crate::prompt::Input;
use crate::server::Server;
use crate::{admission, limits, response, token_ids};

#[derive(Deserialize, JsonSchema)]
#[schemars(transform = merged)]
pub struct EmbeddingRequest(EmbeddingFields, PoolingFields);

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct EmbeddingFields {
    /// A string or a list of token ids, or a list of up to 2048 of either.
    #[schemars(extend("type" = ["string", "array"]))]
    input: Value,
    encoding_format: Option<EncodingFormat>,
    /// Keeps so many numbers from the start of each embedding, and then normalises it if the model does.
    dimensions: Option<Count<1>>,
    /// True by default.
    add_special_tokens: Option<bool>,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum EncodingFormat {
    #[default]
    Float,
    /// Of 32-bit floats, little-endian.
    Base64,
}

#[derive(Serialize, JsonSchema)]
pub struct EmbeddingList {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    data: Array<Embedding>,
    usage: PoolingUsage,
}

#[derive(Serialize, JsonSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: EncodedVector,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum EncodedVector {
    Floats(Vec<f32>),
    Base64(String),
}

/// How the model's output becomes an embedding.
#[derive(Clone, Copy)]
struct Format {
    encoding: EncodingFormat,
    /// The request's, which is cut before it is normalised.
    dimensions: Option<usize>,
    /// The checkpoint's, which sentence-transformers cuts afterwards.
    default_dimensions: usize,
    normalizes: bool,
}

pub async fn embeddings(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    let prepared = admission::receive(&server, request, |server, service, mut body, admitted| {
        let config = service.pooling(Task::Embed)?;
        let EmbeddingRequest(fields, common) = body.read()?;
        let mut batch = Batch::new(common, config.hidden, config, server, admitted)?;
        let format = Format::new(&fields, config)?;
        tokenize(fields, config, &service.text, &mut batch).map(|()| (batch, format))
    });
    let (mut batch, format) = prepared.await?;
    let outputs = batch.run(&server).await?.into_iter().enumerate();
    let embedding = move |(index, output)| Embedding { object: "embedding", index, embedding: format.apply(output) };
    let reply = EmbeddingList {
        id: format!("embd-{}", batch.id),
        object: "list",
        created: chrono::Utc::now().timestamp(),
        model: batch.model.clone(),
        data: Array::new(outputs.map(embedding)),
        usage: batch.usage(),
    };
    Ok(response::json(&reply, &server.pools.long_replies, batch))
}

fn tokenize(
    fields: EmbeddingFields,
    config: &PoolingConfig,
    text: &TextProcessor,
    batch: &mut Batch,
) -> Result<(), ApiError> {
    if fields.input.as_array().is_some_and(Vec::is_empty) {
        return Err(ApiError::invalid("input", "must not be empty"));
    }
    let inputs = Input::list("input", fields.input)?;
    let (count, most) = (inputs.len(), limits::POOLING_INPUTS);
    if count > most {
        return Err(ApiError::invalid("input", format!("has {count} inputs, and a request may have {most}")));
    }
    let (memory, max_tokens) = (batch.admitted.memory.clone(), batch.max_tokens);
    let add_special_tokens = fields.add_special_tokens.unwrap_or(true);
    for (at, input) in inputs.into_iter().enumerate() {
        let param = if count > 1 { format!("input[{at}]") } else { "input".into() };
        let encode = |input: &str, max_tokens| {
            let options =
                InputOptions { src_lang: None, tgt_lang: None, add_special_tokens, max_tokens, counts_excess: false };
            text.encode_input(input, options, &memory).map_err(|error| ApiError::in_param(&param, error))
        };
        let tokens = match input {
            Input::Text(input) => {
                let _copies = memory.scratch(config.memory_to_prepare(&input))?;
                encode(&config.prepare(&config.prompt, &input), max_tokens)?.tokens
            }
            Input::Tokens(mut tokens) if tokens.len() > max_tokens => {
                token_ids::truncate(&mut tokens, max_tokens, &encode("", config.max_tokens)?.tokens);
                tokens
            }
            Input::Tokens(tokens) => tokens,
            Input::Chat(_) => return Err(ApiError::invalid(&param, "must be a string or a list of token ids")),
        };
        batch.push(&param, PoolingInput { second_segment: tokens.len(), tokens })?;
    }
    Ok(())
}

impl Format {
    fn new(fields: &EmbeddingFields, config: &PoolingConfig) -> Result<Self, ApiError> {
        let (dimensions, most) = (fields.dimensions.map(|count| count.0), config.hidden);
        if dimensions > Some(most) {
            return Err(ApiError::invalid("dimensions", format!("must be at most {most}, the size of an embedding")));
        }
        let PoolingConfig { default_dimensions, normalizes, .. } = *config;
        Ok(Self { encoding: fields.encoding_format.unwrap_or_default(), dimensions, default_dimensions, normalizes })
    }

    fn apply(self, mut vector: Vec<f32>) -> EncodedVector {
        vector.truncate(self.dimensions.unwrap_or(usize::MAX));
        if self.normalizes {
            // The floor is PyTorch's, and leaves a vector of zeros as it is.
            let norm = vector.iter().map(|number| f64::from(*number).powi(2)).sum::<f64>().sqrt().max(1e-12);
            vector.iter_mut().for_each(|number| *number = (f64::from(*number) / norm) as f32);
        }
        vector.truncate(self.dimensions.unwrap_or(self.default_dimensions));
        match self.encoding {
            EncodingFormat::Float => EncodedVector::Floats(vector),
            EncodingFormat::Base64 => {
                let bytes = Vec::from_iter(vector.into_iter().map(f32::to_le_bytes));
                EncodedVector::Base64(BASE64_STANDARD.encode(bytes.as_flattened()))
            }
        }
    }
}
