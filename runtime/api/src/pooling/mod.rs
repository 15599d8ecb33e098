//! The routes of models that pool their output instead of generating: embeddings, and a reranker's scores.

mod batch;
mod embeddings;
mod rerank;

pub use self::embeddings::{EmbeddingList, EmbeddingRequest, embeddings};
pub use self::rerank::{RerankRequest, Reranked, rerank};
