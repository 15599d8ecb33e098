//! Asks a model's pod how it is. `/readyz` and `/adapters` need no API key, so neither side needs a permission in the cluster.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use axum::body::{Body, to_bytes};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde::de::DeserializeOwned;
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(5);
pub const MAX_BODY_BYTES: usize = 4096;

/// Whether the pod is ready, and the body of its answer.
pub async fn get(address: SocketAddr) -> Result<(bool, Value)> {
    get_json(address, "/readyz", MAX_BODY_BYTES).await
}

/// Whether the answer is a success, and its body. Uses no proxy, and follows no redirect.
pub async fn get_json<T: DeserializeOwned>(address: SocketAddr, path: &str, max_bytes: usize) -> Result<(bool, T)> {
    let exchange = async {
        let client = Client::builder(TokioExecutor::new()).build_http::<Body>();
        let response = client.get(format!("http://{address}{path}").parse()?).await?;
        let is_success = response.status().is_success();
        let body = to_bytes(Body::new(response.into_body()), max_bytes).await?;
        Ok((is_success, serde_json::from_slice(&body)?))
    };
    tokio::time::timeout(TIMEOUT, exchange).await?
}
