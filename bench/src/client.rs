//! The requests that a benchmark makes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use reqwest::header::CONTENT_TYPE;
use reqwest::{RequestBuilder, Response, Url};
use serde_json::{Value, json};

use crate::Arguments;
use crate::error::error_message;
use crate::stream::{self, Timing};
use crate::workload::Workload;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    /// Ends in `/v1/`.
    api: Url,
    key: Option<String>,
}

impl Client {
    pub fn new(arguments: &Arguments) -> Result<Self> {
        let http = reqwest::Client::builder()
            .user_agent(concat!("shardwright/", env!("CARGO_PKG_VERSION")))
            .read_timeout(Duration::from_secs(arguments.timeout.get().into()))
            // Some servers close a connection after a stream without saying so, and the next request on it would fail.
            .pool_max_idle_per_host(0)
            .tls_backend_preconfigured(tls()?)
            .build()?;
        Ok(Self { http, api: api_root(&arguments.url)?, key: arguments.api_key.clone() })
    }

    pub async fn first_model(&self) -> Result<String> {
        let response = self.get("models").await?;
        let list: Value = response.json().await.context("its list of models is not JSON")?;
        list["data"][0]["id"].as_str().map(str::to_owned).context("it lists no model")
    }

    pub async fn complete(&self, workload: &Workload, body: &Value) -> Result<Timing> {
        let (body, sent) = (body.to_string(), Instant::now());
        stream::time(self.successful(self.post(body).await?).await?, sent, workload).await
    }

    /// Posts a completion, and returns whatever answer comes.
    pub async fn post(&self, body: String) -> Result<Response> {
        self.send(self.http.post(self.api.join("completions")?).header(CONTENT_TYPE, "application/json").body(body))
            .await
    }

    /// `path` is relative to `/v1/`.
    pub async fn get(&self, path: &str) -> Result<Response> {
        self.successful(self.send(self.http.get(self.api.join(path)?)).await?).await
    }

    pub async fn successful(&self, response: Response) -> Result<Response> {
        let status = response.status();
        if !status.is_success() {
            let (server, path) = (self.server(), response.url().path().to_owned());
            bail!("{server}{path} answered {status}: {}", error_message(&response.text().await.unwrap_or_default()));
        }
        Ok(response)
    }

    async fn send(&self, mut request: RequestBuilder) -> Result<Response> {
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        request
            .send()
            .await
            .map_err(|error| anyhow!("no answer from {}: {}", self.server(), anyhow!(error).root_cause()))
    }

    fn server(&self) -> String {
        self.api.origin().ascii_serialization()
    }
}

/// `turn` chooses among the models.
pub fn streamed_request(workload: &Workload, turn: usize, prompt: Vec<u32>) -> Value {
    json!({
        "model": workload.models[turn % workload.models.len()],
        "prompt": prompt,
        "max_tokens": workload.output_tokens,
        "temperature": 0,
        "ignore_eos": true,
        "stream": true,
        "stream_options": {"include_usage": true},
    })
}

/// Sets each field of `extra` in `body`.
pub fn merged(mut body: Value, extra: &Value) -> Value {
    extra.as_object().into_iter().flatten().for_each(|(name, value)| body[name] = value.clone());
    body
}

fn api_root(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = url.with_context(|| format!("`{text}` is not a URL such as http://localhost:8000"))?;
    let path = format!("{}/v1/", url.path().trim_end_matches('/').trim_end_matches("/v1"));
    url.set_path(&path);
    Ok(url)
}

fn tls() -> Result<rustls::ClientConfig> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with only a C compiler")]
    let builder = rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth())
}
