//! `s3://BUCKET/FOLDER`. S3 has no commits, so a model is pinned by a digest of its objects' ETags.

mod credentials;
mod transport;

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, RetryConfig};
use reqwest::Url;
use sha2::{Digest, Sha256};
use shardwright_download::RetryPolicy;

use crate::access::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::store::{self, Answer, File, Files, Object, Store, is_model_file};
use crate::weights::printable;
use transport::Transport;

const MAX_OBJECTS: usize = 20_000;
/// Empty pages do not count towards that, and a faulty store may send them for ever.
const LISTING_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Folder {
    bucket: AmazonS3,
    prefix: Path,
    /// Whose credentials sign the requests. `None` if they are not signed.
    identity: Option<&'static str>,
}

impl Folder {
    /// `address` is `BUCKET/FOLDER`.
    pub fn new(address: &str, access: &Access, proxy: Option<&str>) -> Result<Self> {
        let invalid = |rule: &str| ErrorKind::Invalid.because(rule);
        let (bucket, prefix) = address.split_once('/').unwrap_or((address, ""));
        if !is_name(bucket, "._-") {
            return Err(invalid("expected s3://BUCKET/FOLDER; the store's address goes in AWS_ENDPOINT_URL"));
        }
        let prefix = Path::parse(prefix).map_err(|_| invalid("the folder has an empty part, a '.' or a '..'"))?;
        let region = access.get("AWS_REGION").or(access.get("AWS_DEFAULT_REGION")).unwrap_or("us-east-1");
        if !is_name(region, "_-") {
            return Err(invalid("AWS_REGION is not the name of a region, such as eu-west-1"));
        }
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_region(region)
            .with_retry(RetryConfig { max_retries: 0, ..Default::default() })
            .with_http_connector(Transport::new(access, proxy)?);
        if let Some(endpoint) = access.get("AWS_ENDPOINT_URL_S3").or(access.get("AWS_ENDPOINT_URL")) {
            let is_plain = |url: &Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
            let url =
                Url::parse(endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()) && is_plain(url));
            let rule = "the endpoint must be a URL such as https://minio.example.com:9000, with no password or query";
            builder = builder.with_endpoint(url.ok_or_else(|| invalid(rule))?);
        }
        let (builder, identity) = credentials::configure(builder, access)?;
        Ok(Self { bucket: builder.build().map_err(|error| ErrorKind::Invalid.because(error))?, prefix, identity })
    }

    /// The files, and their digest, which must equal `pinned`.
    pub async fn list(&self, pinned: Option<&str>, policy: RetryPolicy) -> Result<(Files, String)> {
        let mut files = Files::new();
        for ObjectMeta { location, size, e_tag, .. } in store::retry(policy, || self.objects()).await? {
            let key = location.to_string();
            let name = key.get(self.prefix.as_ref().len()..).unwrap_or_default().trim_start_matches('/').to_owned();
            // A trainer goes on adding checkpoints beside the model, and tools leave hidden folders there.
            if name.split('/').any(|part| part.starts_with('.') || part.starts_with("checkpoint-")) {
                continue;
            }
            let file = match e_tag {
                _ if !is_model_file(&name) => File::Skipped,
                Some(etag) => File::whole(Object { key, size, etag: Some(etag.trim_matches('"').to_owned()) }),
                None => return Err(ErrorKind::Unsupported.because("the store gives no ETags to pin the objects by")),
            };
            files.insert(name, file);
        }
        let digest = digest(&files);
        match pinned {
            Some(pinned) if pinned != digest => {
                Err(Error::changed(format!("objects were replaced, added or removed after it was pinned to {pinned}")))
            }
            _ => Ok((files, digest)),
        }
    }

    async fn objects(&self) -> Result<Vec<ObjectMeta>> {
        if let Some(identity) = self.identity {
            let credential = self.bucket.credentials().get_credential().await;
            credential.map_err(|error| explain(error).within(format!("cannot get credentials from {identity}")))?;
        }
        let listed = self.bucket.list(Some(&self.prefix)).take(MAX_OBJECTS + 1).try_collect::<Vec<_>>();
        let endless = |_| ErrorKind::Unreachable.because(format!("its listing did not end within {LISTING_TIMEOUT:?}"));
        let listed = tokio::time::timeout(LISTING_TIMEOUT, listed).await.map_err(endless)?;
        let objects = listed.map_err(|error| self.explain_denial(explain(error), "s3:ListBucket"))?;
        if objects.len() > MAX_OBJECTS {
            let problem = format!("it holds more than {MAX_OBJECTS} objects; give the model's own folder");
            return Err(ErrorKind::Invalid.because(problem));
        }
        Ok(objects)
    }

    fn explain_denial(&self, error: Error, action: &str) -> Error {
        match (error.kind, self.identity) {
            (ErrorKind::Denied, Some(identity)) => {
                error.kind.because(format!("{error}. The credentials came from {identity}, and need {action}"))
            }
            (ErrorKind::Denied, None) => error.kind.because(format!(
                "{error}. No credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY \
                 (model.s3.credentialsSecretRef), or give the pod's service account a workload identity"
            )),
            _ => error,
        }
    }
}

#[async_trait]
impl Store for Folder {
    async fn get(&self, object: &Object, range: Range<u64>) -> Result<Answer> {
        let changed =
            |how| Error::changed(format!("the object {} was {how} while it was read", printable(&object.key)));
        let key = Path::parse(&object.key).map_err(|error| explain(error.into()))?;
        let if_match = object.etag.as_ref().map(|etag| format!("\"{etag}\""));
        let options = GetOptions { if_match, range: Some(range.into()), ..Default::default() };
        let answer = match self.bucket.get_opts(&key, options).await.map_err(explain) {
            Err(Error { kind: ErrorKind::Changed, .. }) => return Err(changed("replaced")),
            Err(Error { kind: ErrorKind::NotFound, .. }) => return Err(changed("removed")),
            answer => answer.map_err(|error| self.explain_denial(error, "s3:GetObject"))?,
        };
        // Not every store obeys If-Match.
        if answer.meta.e_tag.as_deref().map(|etag| etag.trim_matches('"')) != object.etag.as_deref() {
            return Err(changed("replaced"));
        }
        Ok(Answer { is_whole: false, body: answer.into_stream().map_err(explain).boxed() })
    }
}

/// Plans store it, so how it is computed must never change.
fn digest(files: &Files) -> String {
    let mut hash = Sha256::new();
    for (name, file) in files {
        if let File::Remote { object: Object { size, etag: Some(etag), .. }, .. } = file {
            hash.update(format!("{name}\0{size}\0{etag}\n"));
        }
    }
    format!("sha256:{:x}", hash.finalize())
}

/// The library's own messages are not passed on, because they quote the server's answer.
fn explain(error: object_store::Error) -> Error {
    Error::find_in(&error).unwrap_or_else(|| match error {
        object_store::Error::InvalidPath { .. } => {
            ErrorKind::Unsupported.because("a key in the folder has an empty part, a '..' or a control character")
        }
        _ => ErrorKind::Unreachable.because("the answer is not that of an S3 store; check the endpoint"),
    })
}

fn is_name(text: &str, marks: &str) -> bool {
    text.starts_with(|letter: char| letter.is_ascii_alphanumeric())
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || marks.contains(letter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_is_that_of_the_names_sizes_and_etags() {
        let object = Object { key: "folder/config.json".to_owned(), size: 2, etag: Some("abc".to_owned()) };
        let files = [("config.json".to_owned(), File::whole(object)), ("README.md".to_owned(), File::Skipped)];
        assert_eq!(digest(&files.into()), format!("sha256:{:x}", Sha256::digest("config.json\x002\0abc\n")));
    }
}
