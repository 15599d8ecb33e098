//! CORS, which lets pages from other origins call the API.

use anyhow::{Context, Result, ensure};
use axum::http::{HeaderName, HeaderValue, Method, Uri, header};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

/// `None` if no origin is allowed. `*` allows any.
pub fn layer(origins: &[String]) -> Result<Option<CorsLayer>> {
    let allowed = match origins {
        [] => return Ok(None),
        _ if origins.iter().any(|origin| origin == "*") => AllowOrigin::any(),
        _ => AllowOrigin::list(origins.iter().map(|text| origin(text)).collect::<Result<Vec<_>>>()?),
    };
    let layer = CorsLayer::new().allow_origin(allowed).allow_methods([Method::GET, Method::POST]);
    let exposed = [HeaderName::from_static("x-request-id"), header::RETRY_AFTER];
    Ok(Some(layer.allow_headers(AllowHeaders::mirror_request()).expose_headers(exposed)))
}

/// The origin as a browser sends it: in lower case, and with no slash at the end.
fn origin(text: &str) -> Result<HeaderValue> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_origin = origin.parse::<Uri>().is_ok_and(|uri| uri.scheme().is_some() && uri.path() == "/");
    ensure!(is_origin && !origin.contains('*'), "{text:?} is not an origin such as https://example.com, nor `*`");
    origin.parse().context("an allowed origin is not valid")
}
