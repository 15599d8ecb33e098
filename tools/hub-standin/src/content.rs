//! A file's bytes as a response: whole, from an offset, or with an injected fault.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE};
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt, stream};

use crate::Fault;
use crate::catalog::Blob;

const CHUNK_BYTES: u64 = 256 << 10;
/// hyper drops what it has buffered when a body fails, so we pause to let it send those bytes before we cut.
const PAUSE_BEFORE_CUT: Duration = Duration::from_millis(50);

pub fn affects_body(fault: &Fault) -> bool {
    !matches!(fault, Fault::Status(_) | Fault::StorageStatus(_) | Fault::Header(..))
}

pub fn respond(blob: &Blob, asked_offset: Option<u64>, fault: Option<Fault>) -> Response {
    let offset = match fault {
        Some(Fault::IgnoreRange) => None,
        Some(Fault::RangeFrom(offset)) => Some(offset),
        _ => asked_offset,
    };
    let (size, start) = (blob.size, offset.unwrap_or(0));
    if offset.is_some() && start >= size {
        return (StatusCode::RANGE_NOT_SATISFIABLE, [(CONTENT_RANGE, format!("bytes */{size}"))]).into_response();
    }
    let body = match body(blob, start, fault) {
        Ok(body) => body,
        Err(error) => return (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    };
    let status = if offset.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    let range = offset.map(|_| [(CONTENT_RANGE, format!("bytes {start}-{}/{size}", size - 1))]);
    (status, range, [(CONTENT_LENGTH, size - start)], [(ACCEPT_RANGES, "bytes")], body).into_response()
}

fn body(blob: &Blob, start: u64, fault: Option<Fault>) -> io::Result<Body> {
    let mut file = File::open(&blob.path)?;
    file.seek(SeekFrom::Start(start))?;
    Ok(match fault {
        Some(Fault::CutAfter(bytes)) => {
            let cut = stream::once(tokio::time::sleep(PAUSE_BEFORE_CUT)).map(|()| Err(io::Error::other("cut")));
            Body::from_stream(chunks(file.take(bytes)).chain(cut))
        }
        Some(Fault::StallAfter(bytes)) => Body::from_stream(chunks(file.take(bytes)).chain(stream::pending())),
        Some(Fault::Corrupt) => {
            let mut first = [0];
            file.read_exact(&mut first)?;
            Body::from_stream(chunks(io::Cursor::new([!first[0]]).chain(file)))
        }
        _ => Body::from_stream(chunks(file)),
    })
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
