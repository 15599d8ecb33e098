//! A file's bytes as a response: whole, a range, or with an injected fault.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE};
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt, stream};

use crate::catalog::Blob;
use crate::{Fault, Request};

const CHUNK_BYTES: u64 = 256 << 10;
/// hyper drops what it has buffered when a body fails, so we pause to let it send those bytes before we cut.
const PAUSE_BEFORE_CUT: Duration = Duration::from_millis(50);

pub fn affects_body(fault: &Fault) -> bool {
    !matches!(fault, Fault::Status(_) | Fault::RateLimit(_) | Fault::StorageStatus(_) | Fault::Header(..))
}

pub fn respond(blob: &Blob, request: &Request, fault: Option<Fault>) -> Response {
    let (offset, last) = match fault {
        Some(Fault::IgnoreRange) => (None, None),
        Some(Fault::RangeFrom(offset)) => (Some(offset), None),
        _ => (request.offset, request.last),
    };
    let (size, start) = (blob.size, offset.unwrap_or(0));
    let end = last.map_or(size, |last| last.saturating_add(1).min(size));
    if offset.is_some() && start >= end {
        return (StatusCode::RANGE_NOT_SATISFIABLE, [(CONTENT_RANGE, format!("bytes */{size}"))]).into_response();
    }
    let body = match body(blob, start..end, fault) {
        Ok(body) => body,
        Err(error) => return (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    };
    let status = if offset.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    let range = offset.map(|_| [(CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1))]);
    (status, range, [(CONTENT_LENGTH, end - start)], [(ACCEPT_RANGES, "bytes")], body).into_response()
}

fn body(blob: &Blob, range: Range<u64>, fault: Option<Fault>) -> io::Result<Body> {
    let mut file = File::open(&blob.path)?;
    file.seek(SeekFrom::Start(range.start))?;
    let file = file.take(range.end - range.start);
    Ok(match fault {
        Some(Fault::CutAfter(bytes)) => {
            let cut = stream::once(tokio::time::sleep(PAUSE_BEFORE_CUT)).map(|()| Err(io::Error::other("cut")));
            Body::from_stream(chunks(file.take(bytes)).chain(cut))
        }
        Some(Fault::StallAfter(bytes)) => Body::from_stream(chunks(file.take(bytes)).chain(stream::pending())),
        Some(Fault::Corrupt) => Body::from_stream(chunks(with_wrong_first_byte(file)?)),
        Some(Fault::CorruptAndStallAfter(bytes)) => {
            Body::from_stream(chunks(with_wrong_first_byte(file)?.take(bytes)).chain(stream::pending()))
        }
        _ => Body::from_stream(chunks(file)),
    })
}

fn with_wrong_first_byte(mut source: impl Read) -> io::Result<impl Read> {
    let mut first = [0];
    source.read_exact(&mut first)?;
    Ok(io::Cursor::new([!first[0]]).chain(source))
}

fn chunks(mut source: impl Read) -> impl Stream<Item = io::Result<Vec<u8>>> {
    stream::iter(std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        match source.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk) {
            Ok(0) => None,
            read => Some(read.map(|_| chunk)),
        }
    }))
}
