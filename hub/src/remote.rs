//! One file of the hub, as the download engine reads it.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use reqwest::{Response, StatusCode, Url};
use shardwright_download::{Body, ByteStream, ReadError, RemoteFile};

use crate::Error;
use crate::names::FileRef;
use crate::transport::{ByteRange, Metadata, Transport, header, network_failure};

pub struct HubFile<'a> {
    transport: &'a Transport,
    file_ref: FileRef<'a>,
    size: Option<u64>,
    /// Where the hub last sent us. Asking the hub for each range would use up its rate limit.
    location: Mutex<Option<Url>>,
}

impl<'a> HubFile<'a> {
    pub fn new(transport: &'a Transport, file_ref: FileRef<'a>, metadata: &Metadata) -> Self {
        Self { transport, file_ref, size: metadata.size, location: Mutex::new(metadata.location.clone()) }
    }

    async fn body(&self, range: Range<u64>) -> Result<Body, Error> {
        let is_to_the_end = range.end == self.size.unwrap_or(u64::MAX);
        let asked = ByteRange { first: range.start, last: (!is_to_the_end).then(|| range.end - 1) };
        for asked in [Some(asked).filter(|_| range.start > 0 || !is_to_the_end), None] {
            let response = self.get(asked).await?;
            match first_byte(&response) {
                _ if response.status() == StatusCode::OK => return Ok(Body::Whole(chunks(response))),
                Some(first) if first == range.start => return Ok(Body::Range(chunks(response))),
                Some(0) => return Ok(Body::Whole(chunks(response))),
                _ if asked.is_none() => {
                    return Err(self.file_ref.bad_response(format!("the hub answered {}", response.status())));
                }
                // The server cannot give this range, so it is asked for the whole file.
                _ => {}
            }
        }
        Err(self.file_ref.bad_response("the hub gives neither a range of it nor all of it"))
    }

    async fn get(&self, range: Option<ByteRange>) -> Result<Response, Error> {
        let known = self.location().clone();
        if let Some(location) = known {
            match self.transport.get_at(location, self.file_ref, range).await {
                Ok(response) => return Ok(response),
                Err(error @ Error::Unreachable { retry_after: Some(_), .. }) => return Err(error),
                // A signed link expires, and may be good for only one method or range.
                Err(error) => tracing::debug!("asking the hub for a new link to {}: {error}", self.file_ref.file),
            }
            *self.location() = None;
        }
        let (metadata, response) = self.transport.get(self.file_ref, range).await?;
        *self.location() = metadata.location;
        Ok(response)
    }

    fn location(&self) -> MutexGuard<'_, Option<Url>> {
        self.location.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl RemoteFile for HubFile<'_> {
    fn name(&self) -> String {
        format!("{} of {}", self.file_ref.file, self.file_ref.repo)
    }

    fn size(&self) -> Option<u64> {
        self.size
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Body, ReadError>> {
        self.body(range).map(|body| body.map_err(classify)).boxed()
    }
}

fn chunks(response: Response) -> ByteStream {
    let next = async |mut response: Response| match response.chunk().await {
        Ok(chunk) => Ok(chunk.map(|chunk| (chunk, response))),
        Err(cause) => Err(classify(network_failure(response.url(), cause))),
    };
    stream::try_unfold(response, next).boxed()
}

fn classify(error: Error) -> ReadError {
    match error {
        Error::Unreachable { retry_after, .. } => ReadError::transient(error).with_retry_after(retry_after),
        _ => ReadError::permanent(error),
    }
}

/// Where in the file a partial response starts.
fn first_byte(response: &Response) -> Option<u64> {
    let range = header(response, "content-range").filter(|_| response.status() == StatusCode::PARTIAL_CONTENT)?;
    range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}
