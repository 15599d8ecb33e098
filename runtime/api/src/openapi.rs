//! The OpenAPI document. Its schemas are generated from the types that the routes read and write.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use crate::anthropic::{CountTokensRequest, MessageEvent, MessageReply, MessagesRequest, TokenCount};
use crate::error::{AnthropicError, OpenAiError, TgiError};
use crate::openai::{ChatCompletionRequest, ChatContent, Completion, CompletionRequest, Model, ModelList, TextContent};
use crate::pooling::{EmbeddingList, EmbeddingRequest, RerankRequest, Reranked};
use crate::responses::{ResponseEvent, ResponseObject, ResponsesRequest};
use crate::tgi::{GenerateRequest, Generated, GeneratedChunk};
use crate::tokenize::{DetokenizeRequest, Detokenized, TokenizeRequest, Tokenized};

const DESCRIPTION: &str = "OpenAI's completions, responses and embeddings with vLLM's extra parameters, reranking, \
    Anthropic's messages, and the routes of Text Generation Inference. A model generates, embeds or reranks, and refuses \
    the other routes. Null is the same as leaving a parameter out. A parameter that is not listed is refused by name.";

type Object = Map<String, Value>;

pub fn document() -> Value {
    let mut api = Document::new();
    api.post::<CompletionRequest, OpenAiError>("/v1/completions", "Continue one prompt or several")
        .json::<Completion<TextContent>>()
        .events::<Completion<TextContent>>();
    api.post::<ChatCompletionRequest, OpenAiError>("/v1/chat/completions", "Answer a conversation")
        .json::<Completion<ChatContent>>()
        .events::<Completion<ChatContent>>();
    api.post::<ResponsesRequest, OpenAiError>("/v1/responses", "Answer a conversation with a list of items")
        .json::<ResponseObject>()
        .events::<ResponseEvent>();
    api.post::<MessagesRequest, AnthropicError>("/v1/messages", "Answer a conversation, as Anthropic does")
        .json::<MessageReply>()
        .events::<MessageEvent>();
    api.post::<CountTokensRequest, AnthropicError>("/v1/messages/count_tokens", "Count a conversation's tokens")
        .json::<TokenCount>();
    api.post::<EmbeddingRequest, OpenAiError>("/v1/embeddings", "Embed one text or several").json::<EmbeddingList>();
    for path in ["/v1/rerank", "/v2/rerank", "/rerank"] {
        api.post::<RerankRequest, OpenAiError>(path, "Order documents by their relevance to a query")
            .json::<Reranked>();
    }
    api.get("/v1/models", "List the served names").json::<ModelList>();
    api.get("/v1/models/{name}", "Describe one served name").json::<Model>().operation["parameters"] =
        json!([{"name": "name", "in": "path", "required": true, "schema": {"type": "string"}}]);

    api.post::<GenerateRequest, TgiError>("/generate", "Continue a prompt, as TGI does").json::<Generated>();
    api.post::<GenerateRequest, TgiError>("/generate_stream", "The same, a token at a time").events::<GeneratedChunk>();
    api.post::<GenerateRequest, TgiError>("/", "Either of TGI's routes, as the body's `stream` says")
        .json::<[Generated; 1]>()
        .events::<GeneratedChunk>();
    api.post::<TokenizeRequest, OpenAiError>("/tokenize", "Turn text or a conversation into tokens")
        .json::<Tokenized>();
    api.post::<DetokenizeRequest, OpenAiError>("/detokenize", "Turn tokens into text").json::<Detokenized>();

    api.get("/info", "The plan, the measured memory, the warmup's checks and the defaults").json::<Object>();
    api.get("/version", "The server's version").json::<Object>();
    api.get("/openapi.json", "This document").json::<Object>();
    for (method, path) in [("get", "/readyz"), ("get", "/health"), ("get", "/ping"), ("post", "/ping")] {
        let ready = api.add(method, path, "Whether the server takes requests").json::<Object>().without_key();
        ready.operation["responses"]["503"] = json!({"description": "Not ready, with the phase and its progress."});
    }
    api.get("/adapters", "How far the server is with each LoRA adapter").json::<Vec<Object>>().without_key();
    api.get("/livez", "Whether the process answers").json::<Object>().without_key();
    api.get("/metrics", "Metrics for Prometheus").content::<String>("text/plain").without_key();
    api.finish()
}

struct Document {
    paths: Value,
    requests: SchemaGenerator,
    replies: SchemaGenerator,
}

struct Operation<'a> {
    operation: &'a mut Value,
    replies: &'a mut SchemaGenerator,
}

impl Document {
    fn new() -> Self {
        let settings = SchemaSettings::draft2020_12().with(|own| own.definitions_path = "/components/schemas".into());
        Self {
            paths: json!({}),
            requests: settings.clone().for_deserialize().into_generator(),
            replies: settings.for_serialize().into_generator(),
        }
    }

    fn get(&mut self, path: &str, summary: &str) -> Operation<'_> {
        self.add("get", path, summary)
    }

    fn post<Request: JsonSchema, Error: JsonSchema>(&mut self, path: &str, summary: &str) -> Operation<'_> {
        let (request, error) = (self.requests.subschema_for::<Request>(), self.replies.subschema_for::<Error>());
        let added = self.add("post", path, summary);
        added.operation["requestBody"] =
            json!({"required": true, "content": {"application/json": {"schema": request}}});
        added.operation["responses"]["default"] = json!({
            "description": "A refusal or a failure. 429 and 503 come with Retry-After.",
            "content": {"application/json": {"schema": error}},
        });
        added
    }

    fn add(&mut self, method: &str, path: &str, summary: &str) -> Operation<'_> {
        let operation = &mut self.paths[path][method];
        *operation = json!({"summary": summary, "responses": {"200": {"description": "The reply."}}});
        Operation { operation, replies: &mut self.replies }
    }

    fn finish(mut self) -> Value {
        let mut schemas = self.requests.take_definitions(true);
        schemas.extend(self.replies.take_definitions(true));
        json!({
            "openapi": "3.1.0",
            "info": {"title": "Shardwright", "description": DESCRIPTION, "version": env!("CARGO_PKG_VERSION")},
            "security": [{}, {"apiKey": []}, {"apiKeyHeader": []}],
            "paths": self.paths,
            "components": {
                "securitySchemes": {
                    "apiKey": {"type": "http", "scheme": "bearer", "description": "Needed if the server has a key."},
                    "apiKeyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key"},
                },
                "schemas": schemas,
            },
        })
    }
}

impl Operation<'_> {
    fn json<Reply: JsonSchema>(self) -> Self {
        self.content::<Reply>("application/json")
    }

    /// `Data` is that of one event.
    fn events<Data: JsonSchema>(self) -> Self {
        self.content::<Data>("text/event-stream")
    }

    fn content<Reply: JsonSchema>(self, media_type: &str) -> Self {
        self.operation["responses"]["200"]["content"][media_type] =
            json!({"schema": self.replies.subschema_for::<Reply>()});
        self
    }

    fn without_key(self) -> Self {
        self.operation["security"] = json!([]);
        self
    }
}
