//! The HTTP client for pods and for the operator. It uses no proxy, and follows no redirect.

use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::{HeaderMap, Method, Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};

/// Each stream has one. The headers of an answer must fit.
const READ_BUFFER_BYTES: usize = 4 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A pod may be silent for minutes while it computes, so only TCP can tell that its node has gone: after 20 s.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(5);
const KEEP_ALIVE_RETRIES: u32 = 3;
const UNACKNOWLEDGED_TIMEOUT: Duration = Duration::from_secs(20);
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const IDLE_CONNECTIONS_PER_POD: usize = 64;
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Client(legacy::Client<HttpConnector, Full<Bytes>>);

#[derive(Debug)]
pub struct SendError {
    /// If not, the connection could not be made.
    pub may_have_arrived: bool,
    pub cause: String,
}

impl Default for Client {
    fn default() -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        connector.set_keepalive(Some(KEEP_ALIVE_INTERVAL));
        connector.set_keepalive_interval(Some(KEEP_ALIVE_INTERVAL));
        connector.set_keepalive_retries(Some(KEEP_ALIVE_RETRIES));
        connector.set_tcp_user_timeout(Some(UNACKNOWLEDGED_TIMEOUT));
        let mut builder = legacy::Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
        builder.pool_max_idle_per_host(IDLE_CONNECTIONS_PER_POD).http1_read_buf_exact_size(READ_BUFFER_BYTES);
        Self(builder.build(connector))
    }
}

impl Client {
    /// Dropping the future, or a response before its end, closes the connection. That is how a pod learns to stop.
    pub async fn send(
        &self,
        address: SocketAddr,
        (method, path): (Method, &str),
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response<Incoming>, SendError> {
        let request = Request::builder().method(method).uri(format!("http://{address}{path}")).body(Full::new(body));
        let mut request = request.map_err(|error| SendError { may_have_arrived: false, cause: error.to_string() })?;
        *request.headers_mut() = headers;
        self.0.request(request).await.map_err(|error| {
            let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            let cause = causes.last().map(ToString::to_string).unwrap_or_default();
            SendError { may_have_arrived: !error.is_connect(), cause }
        })
    }

    pub async fn is_ready(&self, pod: SocketAddr) -> bool {
        let probe = self.send(pod, (Method::GET, "/readyz"), HeaderMap::new(), Bytes::new());
        matches!(tokio::time::timeout(PROBE_TIMEOUT, probe).await, Ok(Ok(answer)) if answer.status().is_success())
    }
}
