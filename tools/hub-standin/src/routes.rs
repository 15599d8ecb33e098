//! The URLs of the hub and of its storage host.

use std::time::{Duration, Instant};

use axum::extract::{self, Path};
use axum::http::header::{AUTHORIZATION, ETAG, HOST, LOCATION, RANGE, RETRY_AFTER};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::catalog::{Blob, HubError};
use crate::content;
use crate::state::{Fault, Request, Shared, State};

const COMMIT: &str = "x-repo-commit";

/// Owner, name, revision and file.
type Address = Path<(String, String, String, String)>;

pub fn hub(state: Shared) -> Router {
    Router::new()
        .route("/{owner}/{name}/resolve/{revision}/{*file}", get(resolve))
        .route("/api/resolve-cache/models/{owner}/{name}/{commit}/{*file}", get(small_file))
        .route("/api/models/{owner}/{name}/revision/{revision}", get(list_files))
        .with_state(state)
}

pub fn storage(state: Shared) -> Router {
    Router::new().route("/{owner}/{name}/{commit}/{*file}", get(large_file)).with_state(state)
}

async fn resolve(
    shared: extract::State<Shared>,
    Path((owner, name, revision, file)): Address,
    http: Parts,
) -> Response {
    let mut state = shared.lock();
    let request = record(&mut state, &http, false);
    let repo = format!("{owner}/{name}");
    if let Some(status) = state.outages.get(&repo) {
        return failure(*status);
    }
    let fault =
        state.take_fault(&file, |fault| matches!(fault, Fault::Status(_) | Fault::RateLimit(_) | Fault::Header(..)));
    if let Some(Fault::RateLimit(seconds)) = fault {
        state.rate_limits.insert(request.token.clone(), Instant::now() + Duration::from_secs(seconds));
    }
    if let Some(left) = state.rate_limits.get(&request.token).and_then(|end| end.checked_duration_since(Instant::now()))
    {
        let quota = format!("\"resolvers\";r=0;t={}", left.as_secs());
        return (StatusCode::TOO_MANY_REQUESTS, [("ratelimit", quota)]).into_response();
    }
    if let Some(Fault::Status(status)) = fault {
        return failure(status);
    }
    let authorized = state.catalog.authorize(&repo, request.token.as_deref());
    let response = match authorized.and_then(|()| state.catalog.find(&repo, &revision, &file)) {
        Err(_) if state.is_simple_mirror => StatusCode::NOT_FOUND.into_response(),
        Err(error) => error.into_response(),
        Ok((commit, blob)) if state.is_simple_mirror => {
            let metadata = (request.method == "HEAD").then(|| [(COMMIT, commit), ("etag", quoted(&blob.etag))]);
            (metadata, send(&mut state, &request, &file, &blob)).into_response()
        }
        Ok((commit, blob)) => redirect(&state, &http, &repo, commit, &blob),
    };
    match fault {
        Some(Fault::Header(name, value)) => ([(name, value)], response).into_response(),
        _ => response,
    }
}

fn redirect(state: &State, http: &Parts, repo: &str, commit: String, blob: &Blob) -> Response {
    let escaped_file = http.uri.path().splitn(6, '/').last().unwrap_or_default();
    let path = format!("{repo}/{commit}/{escaped_file}");
    let metadata = [(COMMIT, commit), ("x-linked-etag", quoted(&blob.etag))];
    if !blob.is_large {
        let location = format!("/api/resolve-cache/models/{path}");
        return (StatusCode::TEMPORARY_REDIRECT, metadata, [(LOCATION, location)]).into_response();
    }
    let Some(asked) = header(http, HOST).and_then(|host| host.parse::<Authority>().ok()) else {
        return StatusCode::BAD_REQUEST.into_response();
    };
    let location = format!("http://{}:{}/{path}", asked.host(), state.storage_port);
    (StatusCode::FOUND, metadata, [("x-linked-size", blob.size)], [(LOCATION, location)]).into_response()
}

async fn small_file(
    shared: extract::State<Shared>,
    Path((owner, name, commit, file)): Address,
    http: Parts,
) -> Result<Response, HubError> {
    let mut state = shared.lock();
    let request = record(&mut state, &http, false);
    let repo = format!("{owner}/{name}");
    state.catalog.authorize(&repo, request.token.as_deref())?;
    let (_, blob) = state.catalog.find(&repo, &commit, &file)?;
    Ok(([(ETAG, quoted(&blob.etag))], send(&mut state, &request, &file, &blob)).into_response())
}

async fn list_files(
    shared: extract::State<Shared>,
    Path((owner, name, revision)): Path<(String, String, String)>,
    http: Parts,
) -> Result<Response, HubError> {
    let mut state = shared.lock();
    let request = record(&mut state, &http, false);
    let repo = format!("{owner}/{name}");
    if let Some(status) = state.outages.get(&repo).copied().or(state.is_simple_mirror.then_some(404)) {
        return Ok(failure(status));
    }
    state.catalog.authorize(&repo, request.token.as_deref())?;
    let names = state.catalog.file_names(&repo, &revision)?;
    // Such a repository stands for a model whose weights are left out.
    if names == ["config.json"] {
        return Ok(failure(404));
    }
    Ok(Json(json!({"siblings": Vec::from_iter(names.iter().map(|name| json!({"rfilename": name})))})).into_response())
}

async fn large_file(
    shared: extract::State<Shared>,
    Path((owner, name, commit, file)): Address,
    http: Parts,
) -> Result<Response, HubError> {
    let mut state = shared.lock();
    let request = record(&mut state, &http, true);
    if let Some(Fault::StorageStatus(status)) = state.take_fault(&file, |f| matches!(f, Fault::StorageStatus(_))) {
        return Ok(failure(status));
    }
    let (_, blob) = state.catalog.find(&format!("{owner}/{name}"), &commit, &file)?;
    // Storage has its own ETag, which looks like the file's SHA-256 but is not.
    let etag = quoted(&format!("{:x}", Sha256::digest(&blob.etag)));
    Ok(([(ETAG, etag)], send(&mut state, &request, &file, &blob)).into_response())
}

fn send(state: &mut State, request: &Request, file: &str, blob: &Blob) -> Response {
    let fault = if request.method == "GET" { state.take_fault(file, content::affects_body) } else { None };
    content::respond(blob, request, fault)
}

fn failure(status: u16) -> Response {
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    (status, (status == StatusCode::TOO_MANY_REQUESTS).then_some([(RETRY_AFTER, "1")]), ()).into_response()
}

fn record(state: &mut State, http: &Parts, to_storage: bool) -> Request {
    // Other kinds of range are ignored, as HTTP allows.
    let range = header(http, RANGE).and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
    let offset = range.and_then(|(first, _)| first.parse().ok());
    let request = Request {
        method: http.method.to_string(),
        path: http.uri.path().to_owned(),
        to_storage,
        token: header(http, AUTHORIZATION).map(|value| value.trim_start_matches("Bearer ").to_owned()),
        offset,
        last: offset.and(range).and_then(|(_, last)| last.parse().ok()),
    };
    state.requests.push(request.clone());
    request
}

fn header(http: &Parts, name: HeaderName) -> Option<&str> {
    http.headers.get(name)?.to_str().ok()
}

fn quoted(etag: &str) -> String {
    format!("\"{etag}\"")
}

impl IntoResponse for HubError {
    fn into_response(self) -> Response {
        (self.0, self.1.map(|code| [("x-error-code", code)]), ()).into_response()
    }
}
