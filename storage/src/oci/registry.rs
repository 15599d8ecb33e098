//! One repository of a registry: its manifests, and ranges of its blobs.

use std::net::IpAddr;
use std::ops::Range;
use std::panic::AssertUnwindSafe;

use async_trait::async_trait;
use futures::{FutureExt, StreamExt, TryStreamExt};
use oci_client::client::{BlobResponse, Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::manifest::{self, ImageIndexEntry, OciImageManifest, OciManifest};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use shardwright_download::RetryPolicy;

use super::login;
use crate::access::{Access, CONNECT_TIMEOUT, STALL_TIMEOUT, USER_AGENT, no_client};
use crate::error::{Error, ErrorKind, Result};
use crate::store::{self, Answer, Object, Store, is_sha256};

const MANIFEST_TYPES: [&str; 4] = [
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
];
/// The limit that the distribution spec suggests.
const MAX_MANIFEST_BYTES: usize = 4 << 20;
const MAX_INDEX_DEPTH: usize = 3;
/// Of a token server's refusal the library keeps only the body, so an outage has to be told by its words.
const OUTAGE_WORDS: [&str; 7] =
    ["unavailable", "gateway", "upstream", "internal server error", "timeout", "too many requests", "toomanyrequests"];

pub struct Repository {
    client: Client,
    reference: Reference,
    login: RegistryAuth,
}

impl Repository {
    pub fn new(address: &str, access: &Access, proxy: Option<&str>) -> Result<Self> {
        let rule = "expected oci://REGISTRY/REPOSITORY:TAG or @sha256:DIGEST, with the repository in lower case";
        let reference: Reference = address.parse().map_err(|_| ErrorKind::Invalid.because(rule))?;
        let is_plain = access.flag("SHARDWRIGHT_OCI_PLAIN_HTTP")?.unwrap_or_else(|| is_loopback(reference.registry()));
        let bundles = access.prepare_tls()?;
        // The library takes certificates one at a time.
        let certificates = bundles.iter().flat_map(|pem| pem.split_inclusive("-----END CERTIFICATE-----"));
        let certificates = certificates.filter(|pem| pem.contains("-----BEGIN CERTIFICATE-----"));
        let config = ClientConfig {
            protocol: if is_plain { ClientProtocol::Http } else { ClientProtocol::Https },
            extra_root_certificates: certificates
                .map(|pem| Certificate { encoding: CertificateEncoding::Pem, data: pem.into() })
                .collect(),
            connect_timeout: Some(CONNECT_TIMEOUT),
            read_timeout: Some(STALL_TIMEOUT),
            user_agent: USER_AGENT,
            http_proxy: proxy.map(str::to_owned),
            https_proxy: proxy.map(str::to_owned),
            ..Default::default()
        };
        // The library also builds a default client, and panics where that fails.
        reqwest::Client::builder().build().map_err(no_client)?;
        Ok(Self { client: config.try_into().map_err(no_client)?, login: login::find(&reference, access)?, reference })
    }

    /// The manifest at `pinned` or else at the reference, and the digest that pins it: its own, or its index's.
    pub async fn resolve(&self, pinned: Option<&str>, policy: RetryPolicy) -> Result<(OciImageManifest, String)> {
        if self.reference.digest().zip(pinned).is_some_and(|(own, pinned)| own != pinned) {
            return Err(ErrorKind::Invalid.because("the reference and --revision name different digests"));
        }
        store::retry(policy, || self.log_in()).await?;

        let (mut manifest, digest) = match (self.manifest(pinned, policy).await, pinned) {
            (Err(Error { kind: ErrorKind::NotFound, .. }), Some(pinned)) if self.reference.digest().is_none() => {
                return Err(Error::changed(format!("the registry does not have the pinned manifest {pinned}")));
            }
            (found, _) => found?,
        };
        for _ in 0..MAX_INDEX_DEPTH {
            let index = match manifest {
                OciManifest::Image(image) => return Ok((image, digest)),
                OciManifest::ImageIndex(index) => index,
            };
            let entry = choose(&index.manifests).ok_or_else(|| ErrorKind::Unsupported.because("its index is empty"))?;
            manifest = self.manifest(Some(&entry.digest), policy).await?.0;
        }
        Err(ErrorKind::Unsupported.because("its indexes are nested too deeply"))
    }

    /// Left to itself, the library hides a failed login, and goes on without one.
    async fn log_in(&self) -> Result<()> {
        let token = self.client.auth(&self.reference, &self.login, RegistryOperation::Pull).await;
        match token.map_err(|error| self.explain(error))? {
            Some(token) if http::HeaderValue::from_str(&token).is_err() => Err(bad_token()),
            _ => Ok(()),
        }
    }

    /// The library panics on a token that cannot be a header, and may fetch a new one for any request.
    async fn call<T>(&self, request: impl Future<Output = Result<T, OciDistributionError>>) -> Result<T> {
        let answer = AssertUnwindSafe(request).catch_unwind().await;
        answer.map_err(|_| bad_token())?.map_err(|error| self.explain(error))
    }

    async fn manifest(&self, digest: Option<&str>, policy: RetryPolicy) -> Result<(OciManifest, String)> {
        let unsupported = |problem| ErrorKind::Unsupported.because(problem);
        let reference = match digest {
            Some(digest) if is_sha256(digest) => self.reference.clone_with_digest(digest.to_owned()),
            Some(_) => return Err(unsupported("a manifest's digest is not a SHA-256")),
            None => self.reference.clone(),
        };
        let pull = || self.client.pull_manifest_raw(&reference, &self.login, &MANIFEST_TYPES);
        let (json, digest) = store::retry(policy, || self.call(pull())).await?;
        if json.len() > MAX_MANIFEST_BYTES || !is_sha256(&digest) {
            return Err(unsupported("its manifest is larger than 4 MiB, or its digest is not a SHA-256"));
        }
        let manifest = serde_json::from_slice(&json);
        Ok((manifest.map_err(|_| unsupported("the answer is not an OCI manifest or index"))?, digest))
    }

    /// The library's own messages are not passed on, because they quote the server's answer.
    fn explain(&self, error: OciDistributionError) -> Error {
        use OciDistributionError::*;
        let denied = || {
            let registry = self.reference.registry();
            ErrorKind::Denied.because(match self.login {
                RegistryAuth::Anonymous => format!(
                    "the registry wants a login, and there is none for {registry} in the pull Secret \
                     (model.oci.pullSecretRef) or in Docker's config.json. Credential helpers are not run"
                ),
                _ => format!("the login for {registry} is wrong, or may not pull this repository"),
            })
        };
        let not_found = || ErrorKind::NotFound.because("the registry has no such repository, tag or digest");
        match error {
            RequestError(error) => Error::no_answer(error),
            AuthenticationFailure(body) if OUTAGE_WORDS.iter().any(|words| body.to_lowercase().contains(words)) => {
                ErrorKind::Unreachable.because("the registry's token server is down, or limits the rate")
            }
            AuthenticationFailure(_) | UnauthorizedError { .. } | ServerError { code: 403, .. } => denied(),
            RegistryError { envelope, .. } => match envelope.errors.first().map(|error| &error.code) {
                Some(OciErrorCode::Unauthorized | OciErrorCode::Denied) => denied(),
                Some(OciErrorCode::Toomanyrequests) => ErrorKind::Unreachable.because("the registry limits the rate"),
                Some(OciErrorCode::BlobUnknown) => ErrorKind::NotFound.because("the registry lacks a layer's blob"),
                _ => not_found(),
            },
            ServerError { code: 404, .. } => not_found(),
            ServerError { code, .. } => ErrorKind::Unreachable.because(format!("the registry answered {code}")),
            DigestError(_) => ErrorKind::Unreachable.because("a manifest does not match its digest"),
            _ => ErrorKind::Unreachable.because("the answer is not that of an OCI registry"),
        }
    }
}

#[async_trait]
impl Store for Repository {
    async fn get(&self, blob: &Object, range: Range<u64>) -> Result<Answer> {
        self.client.store_auth_if_needed(self.reference.resolve_registry(), &self.login).await;
        // Only the digest is passed, so that the URLs that a manifest may list for a layer are never followed.
        let length = Some(range.end - range.start);
        let answer = self.client.pull_blob_stream_partial(&self.reference, blob.key.as_str(), range.start, length);
        let answer = match self.call(answer).await {
            // The login was good for the manifest. So a token has expired, or could not be renewed, and the caller
            // tries again with a new one.
            Err(refusal @ Error { kind: ErrorKind::Denied, .. }) => {
                let cause = self.log_in().await.err().unwrap_or(refusal);
                return Err(ErrorKind::Unreachable.because(format!("the login cannot be renewed: {cause}")));
            }
            answer => answer?,
        };
        let is_whole = matches!(answer, BlobResponse::Full(_));
        let (BlobResponse::Full(body) | BlobResponse::Partial(body)) = answer;
        let body =
            body.stream.map_err(|error| match error.get_ref().is_some_and(|inner| inner.is::<reqwest::Error>()) {
                true => Error::cut(&error),
                false => ErrorKind::Unreachable.because("a layer does not match its digest"),
            });
        Ok(Answer { is_whole, body: body.boxed() })
    }
}

fn bad_token() -> Error {
    ErrorKind::Denied.because("the registry's token has a control character")
}

/// Weights suit any processor, so all replicas take the same entry, whatever they run on.
fn choose(entries: &[ImageIndexEntry]) -> Option<&ImageIndexEntry> {
    let architecture =
        |entry: &ImageIndexEntry| entry.platform.as_ref().map(|platform| platform.architecture.to_string());
    // An attestation has the architecture `unknown`.
    let images = entries.iter().filter(|entry| architecture(entry).as_deref() != Some("unknown"));
    images.min_by_key(|entry| architecture(entry).as_deref() != Some("amd64"))
}

/// Docker and ORAS, too, reach such a registry by plain HTTP.
fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
