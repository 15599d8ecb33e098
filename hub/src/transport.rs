//! One request to the hub, following its redirects. Retries are up to the caller.

use std::error::Error as _;
use std::ops::Deref;
use std::time::Duration;

use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderValue, RANGE};
use reqwest::{Client, Method, Response, StatusCode, Url, redirect};

use crate::error::OFFLINE;
use crate::hash::Hash;
use crate::names::{FileRef, is_sha1};
use crate::rate_limit::RateLimits;
use crate::tls::{tls, trusted};
use crate::{Denial, Error, RetryPolicy, http_error};

const MAX_REDIRECTS: usize = 10;

#[derive(Clone)]
pub struct Transport {
    client: Client,
    endpoint: Url,
    rate_limits: RateLimits,
    api_rate_limits: RateLimits,
    pub token: Option<String>,
    pub retry_policy: RetryPolicy,
    /// Every request fails without being sent.
    pub is_offline: bool,
}

/// A file's metadata, from the response headers. The first response with a header wins, because the storage host that a
/// redirect leads to has ETags of its own.
#[derive(Default)]
pub struct Metadata {
    commit: Option<String>,
    etag: Option<String>,
    pub size: Option<u64>,
    /// Where the redirects have led, if that is not the hub. It may be signed, and so a secret.
    pub location: Option<Url>,
}

/// As in a `Range` header.
#[derive(Clone, Copy)]
pub struct ByteRange {
    pub first: u64,
    /// `None` for the end of the file.
    pub last: Option<u64>,
}

impl Transport {
    pub fn new(endpoint: &str) -> Result<Self, Error> {
        let invalid = |cause: String| Error::InvalidEndpoint { cause };
        let endpoint = Url::parse(endpoint.trim()).map_err(|cause| invalid(format!("it is not a URL ({cause})")))?;
        if !matches!(endpoint.scheme(), "http" | "https") {
            return Err(invalid("it starts with neither http:// nor https://".to_owned()));
        }
        let client = Client::builder()
            .user_agent(concat!("shardwright/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .tls_backend_preconfigured(tls(trusted()?).map_err(|cause| invalid(cause.to_string()))?)
            .build()
            .map_err(|cause| invalid(root_cause(cause)))?;
        let (rate_limits, api_rate_limits, retry_policy) = Default::default();
        Ok(Self { client, endpoint, rate_limits, api_rate_limits, token: None, retry_policy, is_offline: false })
    }

    /// The endpoint without any password in it.
    pub fn host(&self) -> String {
        self.endpoint.origin().ascii_serialization()
    }

    pub async fn head(&self, file_ref: FileRef<'_>) -> Result<Metadata, Error> {
        Ok(self.follow_redirects(Method::HEAD, self.url(file_ref), file_ref, None).await?.0)
    }

    /// The answer may start elsewhere than `range`, or be a 416.
    pub async fn get(&self, file_ref: FileRef<'_>, range: Option<ByteRange>) -> Result<(Metadata, Response), Error> {
        self.follow_redirects(Method::GET, self.url(file_ref), file_ref, range).await
    }

    /// The same from an earlier answer's [`Metadata::location`].
    pub async fn get_at(&self, url: Url, file_ref: FileRef<'_>, range: Option<ByteRange>) -> Result<Response, Error> {
        Ok(self.follow_redirects(Method::GET, url, file_ref, range).await?.1)
    }

    /// Asks for the API's description of the revision, which lists its files.
    pub async fn describe_revision(&self, file_ref: FileRef<'_>) -> Result<Response, Error> {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(["api", "models"]).extend(file_ref.repo.split('/'));
            path.extend(["revision", file_ref.revision]);
        }
        // The API has a lower rate limit of its own, which must not hold up the files.
        let api = Self { rate_limits: self.api_rate_limits.clone(), ..self.clone() };
        api.get_at(url, file_ref, None).await
    }

    pub async fn next_chunk(&self, body: &mut Response) -> Result<Option<impl Deref<Target = [u8]> + use<>>, Error> {
        let url = body.url().clone();
        self.with_stall_timeout(&url, body.chunk()).await
    }

    async fn follow_redirects(
        &self,
        method: Method,
        mut url: Url,
        file_ref: FileRef<'_>,
        range: Option<ByteRange>,
    ) -> Result<(Metadata, Response), Error> {
        let mut metadata = Metadata::default();
        for _ in 0..MAX_REDIRECTS {
            let mut response = self.send(method.clone(), &url, file_ref, range).await?;
            if method == Method::HEAD && lacks_head(&response) {
                response = self.send(Method::GET, &url, file_ref, range).await?;
            }
            let status = response.status();
            if status.as_u16() >= 400 && !(status == StatusCode::RANGE_NOT_SATISFIABLE && range.is_some()) {
                return Err(self.failure(file_ref, &response));
            }
            metadata.update_from(&response, self.is_hub(&url));
            if !status.is_redirection() {
                return Ok((metadata, response));
            }
            let next = header(&response, "location").and_then(|location| url.join(location).ok());
            metadata.location = next.clone().filter(|next| !self.is_hub(next));
            if method == Method::HEAD && metadata.is_complete() {
                return Ok((metadata, response));
            }
            url = next.ok_or_else(|| file_ref.bad_response("a redirect leads nowhere"))?;
        }
        Err(file_ref.bad_response(format!("more than {MAX_REDIRECTS} redirects in a row")))
    }

    async fn send(
        &self,
        method: Method,
        url: &Url,
        file_ref: FileRef<'_>,
        range: Option<ByteRange>,
    ) -> Result<Response, Error> {
        if self.is_offline {
            return Err(unreachable(url, OFFLINE.to_owned()));
        }
        if self.is_hub(url) {
            self.rate_limits.check(&self.token, || self.host())?;
        }
        // Lengths and ranges must count the file's own bytes.
        let mut request = self.client.request(method, url.clone()).header(ACCEPT_ENCODING, "identity");
        if let Some(ByteRange { first, last }) = range {
            let last = last.map(|last| last.to_string()).unwrap_or_default();
            request = request.header(RANGE, format!("bytes={first}-{last}"));
        }
        if let Some(token) = self.token.as_ref().filter(|_| self.is_hub(url)) {
            let mut bearer = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| Error::AccessDenied { repo: file_ref.repo.to_owned(), denial: Denial::BadToken })?;
            bearer.set_sensitive(true);
            request = request.header(AUTHORIZATION, bearer);
        }
        self.with_stall_timeout(url, request.send()).await
    }

    async fn with_stall_timeout<T>(
        &self,
        url: &Url,
        step: impl Future<Output = reqwest::Result<T>>,
    ) -> Result<T, Error> {
        let stall = self.retry_policy.stall;
        match tokio::time::timeout(stall, step).await {
            Ok(result) => result.map_err(|cause| network_failure(url, cause)),
            Err(_) => Err(unreachable(url, format!("nothing arrived for {stall:?}"))),
        }
    }

    fn failure(&self, file_ref: FileRef, response: &Response) -> Error {
        let (status, code) = (response.status(), header(response, "x-error-code"));
        let from_hub = self.is_hub(response.url());
        if from_hub && status == StatusCode::TOO_MANY_REQUESTS {
            let quotas = response.headers().get_all("ratelimit").iter().filter_map(|value| value.to_str().ok());
            self.rate_limits.note(&self.token, &Vec::from_iter(quotas).join(","));
            if let Err(pause) = self.rate_limits.check(&self.token, || self.host()) {
                return pause;
            }
        }
        // A 403 or 404 from a storage host means that its signed URL has expired, so a retry may succeed.
        if http_error::is_transient(status) || (!from_hub && code.is_none()) {
            return Error::Unreachable {
                host: response.url().origin().ascii_serialization(),
                cause: format!("it answered {status}"),
                retry_after: number(response, "retry-after").map(Duration::from_secs),
            };
        }
        http_error::explain(file_ref, status, code, from_hub && self.token.is_some())
    }

    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    fn url(&self, file_ref: FileRef) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            // A revision such as refs/pr/1 is one segment, with its slashes escaped.
            path.pop_if_empty().extend(file_ref.repo.split('/')).push("resolve").push(file_ref.revision);
            path.extend(file_ref.file.split('/'));
        }
        url
    }
}

impl Metadata {
    /// The commit that the response came from, if that is known. If the request was for a commit, the header must not
    /// name another.
    pub fn commit_of(&self, file_ref: FileRef) -> Result<Option<String>, Error> {
        let asked = Some(file_ref.revision.to_owned()).filter(|revision| is_sha1(revision));
        match (asked, self.commit.clone().filter(|commit| is_sha1(commit))) {
            (Some(asked), Some(named)) if asked != named => {
                Err(file_ref.bad_response(format!("it came from commit {named} instead of {asked}")))
            }
            (asked, named) => Ok(asked.or(named)),
        }
    }

    pub fn require_commit(&self, file_ref: FileRef) -> Result<String, Error> {
        self.commit_of(file_ref)?.ok_or_else(|| file_ref.bad_response("the X-Repo-Commit header names no commit"))
    }

    /// The ETag, if it has the form of a hash. A proxy may mark the hub's own as weak.
    pub fn hash(&self) -> Option<Hash> {
        Hash::parse(self.etag.as_ref()?.trim_start_matches("W/").trim_matches('"'))
    }

    /// A weak ETag promises nothing about the bytes, so a mirror's may only look like a git hash. One of 64 digits is
    /// never doubted, because weights have those.
    pub fn is_weak_git_hash(&self) -> bool {
        let is_weak = self.etag.as_ref().is_some_and(|etag| etag.starts_with("W/"));
        is_weak && self.hash().is_some_and(|hash| is_sha1(hash.as_str()))
    }

    fn update_from(&mut self, response: &Response, from_hub: bool) {
        let is_file = response.status() == StatusCode::OK;
        let commit = header(response, "x-repo-commit");
        let own_etag = header(response, "etag").filter(|_| is_file && (from_hub || commit.is_some()));
        let etag = header(response, "x-linked-etag").or(own_etag);
        let size = number(response, "x-linked-size").or(number(response, "content-length").filter(|_| is_file));
        self.commit = self.commit.take().or(commit.map(str::to_owned));
        self.etag = self.etag.take().or(etag.map(str::to_owned));
        self.size = self.size.or(size);
    }

    fn is_complete(&self) -> bool {
        self.commit.is_some() && self.etag.is_some() && self.size.is_some()
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn network_failure(url: &Url, cause: reqwest::Error) -> Error {
    unreachable(url, root_cause(cause))
}

fn unreachable(url: &Url, cause: String) -> Error {
    Error::Unreachable { host: url.origin().ascii_serialization(), cause, retry_after: None }
}

fn number(response: &Response, name: &str) -> Option<u64> {
    header(response, name)?.parse().ok()
}

fn lacks_head(response: &Response) -> bool {
    matches!(response.status(), StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED)
}

/// The innermost cause says the most. The URL is left out, because a signed one is a credential.
fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let innermost = std::iter::successors(error.source(), |&cause| cause.source()).last();
    innermost.map_or_else(|| error.to_string(), ToString::to_string)
}
