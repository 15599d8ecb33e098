//! Middleware for every API request: assigns an id, checks the API key, and writes the access log.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;

use crate::error::ApiError;
use crate::server::Server;
use crate::{ids, limits};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const ANTHROPIC_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");

/// The caller's `X-Request-Id`, or a new one.
#[derive(Clone)]
pub struct RequestId(pub String);

impl RequestId {
    fn of(headers: &HeaderMap) -> Self {
        let given = headers.get(REQUEST_ID).and_then(|value| value.to_str().ok());
        let given = given.filter(|id| (1..=limits::REQUEST_ID_BYTES).contains(&id.len()));
        Self(given.map_or_else(ids::random, str::to_owned))
    }
}

/// Error messages are left out of the log, because they may quote a prompt.
pub async fn authorize_and_log(State(server): State<Arc<Server>>, mut request: Request, next: Next) -> Response {
    let (id, start) = (RequestId::of(request.headers()), Instant::now());
    let (method, route) = (request.method().clone(), request.extensions().get::<MatchedPath>().cloned());
    let route = route.as_ref().map_or("unknown", MatchedPath::as_str);
    request.extensions_mut().insert(id.clone());
    let mut response = if server.api_keys.admit(request.headers()) {
        let open = (method == Method::POST).then(|| server.open_requests.begin());
        // The body's closure owns the count, so that a stream counts until its end.
        next.run(request).await.map(|body| Body::new(body.map_err(move |error| (error, &open).0)))
    } else {
        let refusal =
            ApiError::new(StatusCode::UNAUTHORIZED, "send this server's API key as a bearer token, or as x-api-key");
        let refusal = refusal.with_code("invalid_api_key").into_response_for(request.uri());
        ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
    };
    let (status, seconds) = (response.status().as_u16(), start.elapsed().as_secs_f64());
    server.metrics.responses.with_label_values(&[route, response.status().as_str()]).inc();
    tracing::info!(request_id = id.0, %method, route, status, seconds, "answered");
    let names = [REQUEST_ID].into_iter().chain(route.starts_with("/v1/messages").then_some(ANTHROPIC_REQUEST_ID));
    response.headers_mut().extend(names.filter_map(|name| Some((name, id.0.parse().ok()?))));
    response
}
