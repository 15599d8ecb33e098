//! The HTTP client under `object_store`. It turns a refusal into our own error, which the library only wraps.

use async_trait::async_trait;
use futures::TryStreamExt;
use http::StatusCode;
use http_body::Frame;
use http_body_util::StreamBody;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use reqwest::{Certificate, Client, Proxy, Response, redirect};

use crate::access::{Access, CONNECT_TIMEOUT, STALL_TIMEOUT, USER_AGENT, no_client};
use crate::error::{Error, ErrorKind, Result};

const MAX_REFUSAL_BYTES: usize = 4096;

/// The codes of S3 and STS that a message may name.
const CODES: [(&str, ErrorKind, &str); 12] = [
    ("InvalidAccessKeyId", ErrorKind::Denied, "the access key is unknown"),
    ("SignatureDoesNotMatch", ErrorKind::Denied, "the secret key is wrong"),
    ("ExpiredToken", ErrorKind::Denied, "the session token has expired"),
    ("InvalidToken", ErrorKind::Denied, "the session token is wrong"),
    ("InvalidTokenId", ErrorKind::Denied, "the session token is wrong"),
    ("InvalidIdentityToken", ErrorKind::Denied, "the service account's token is not trusted"),
    ("AccessDenied", ErrorKind::Denied, "access is denied"),
    ("RequestTimeTooSkewed", ErrorKind::Unreachable, "this machine's clock is wrong"),
    ("NoSuchBucket", ErrorKind::NotFound, "there is no such bucket"),
    ("InvalidObjectState", ErrorKind::Unsupported, "an object is archived, and must be restored"),
    ("PermanentRedirect", ErrorKind::Invalid, "the bucket is in another region"),
    ("AuthorizationHeaderMalformed", ErrorKind::Invalid, "the bucket is in another region"),
];

#[derive(Clone, Debug)]
pub struct Transport(Client);

impl Transport {
    pub fn new(access: &Access, proxy: Option<&str>) -> Result<Self> {
        let bundles = access.prepare_tls()?;
        let build = || {
            let mut builder = Client::builder()
                .user_agent(USER_AGENT)
                .redirect(redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                .read_timeout(STALL_TIMEOUT);
            for pem in &bundles {
                builder = builder.tls_certs_merge(Certificate::from_pem_bundle(pem.as_bytes())?);
            }
            if let Some(proxy) = proxy {
                builder = builder.proxy(Proxy::all(proxy)?);
            }
            builder.build()
        };
        build().map(Self).map_err(no_client)
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let wrap = |error: Error| HttpError::new(HttpErrorKind::Unknown, error);
        let no_answer = move |error| wrap(Error::no_answer(error));
        let request = request.map(|body| body.as_bytes().cloned().unwrap_or_default()).try_into().map_err(no_answer)?;
        let mut response = self.0.execute(request).await.map_err(no_answer)?;
        if !response.status().is_success() {
            return Err(wrap(refusal(response).await));
        }
        let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
        // A stream states no length, so the library cannot be made to allocate what a header claims.
        let body = StreamBody::new(response.bytes_stream().map_ok(Frame::data).map_err(no_answer));
        let mut answer = HttpResponse::new(HttpResponseBody::new(body));
        (*answer.status_mut(), *answer.headers_mut()) = (status, headers);
        Ok(answer)
    }
}

async fn refusal(mut response: Response) -> Error {
    let mut body = Vec::new();
    while let Ok(Some(chunk)) = response.chunk().await
        && body.len() < MAX_REFUSAL_BYTES
    {
        body.extend_from_slice(&chunk);
    }
    let body = String::from_utf8_lossy(&body);
    if let Some((code, kind, meaning)) = CODES.iter().find(|(code, ..)| body.contains(&format!("<Code>{code}</Code>")))
    {
        let region = response.headers().get("x-amz-bucket-region").and_then(|region| region.to_str().ok());
        let is_region =
            |name: &&str| name.len() < 32 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        return kind.because(match region.filter(is_region).filter(|_| *kind == ErrorKind::Invalid) {
            Some(region) => format!("{meaning} ({code}); set the region to {region}"),
            None => format!("{meaning} ({code})"),
        });
    }
    let status = response.status();
    let kind = match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => ErrorKind::Denied,
        StatusCode::NOT_FOUND => ErrorKind::NotFound,
        StatusCode::PRECONDITION_FAILED | StatusCode::RANGE_NOT_SATISFIABLE => ErrorKind::Changed,
        StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => ErrorKind::Unreachable,
        _ if status.is_server_error() => ErrorKind::Unreachable,
        _ => return ErrorKind::Invalid.because(format!("the server answered {status}; check the endpoint and region")),
    };
    kind.because(format!("the server answered {status}"))
}
