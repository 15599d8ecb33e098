//! Reads config.json into memory, and checks it against its hash.

use reqwest::Response;

use crate::Error;
use crate::names::FileRef;
use crate::transport::{Metadata, Transport};

/// A quantisation config that names each expert takes several MiB.
const MAX_CONFIG_BYTES: usize = 16 << 20;

/// A model's config.json, and the commit that it was read from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PinnedConfig {
    pub commit: String,
    pub json: String,
}

pub(crate) async fn read_pinned(transport: &Transport, file_ref: FileRef<'_>) -> Result<PinnedConfig, Error> {
    let (metadata, bytes) = read(transport, file_ref).await?;
    // Some mirrors give the commit and the hash only in answer to HEAD.
    let (commit, metadata, bytes) = match metadata.commit_of(file_ref)? {
        Some(commit) if metadata.hash().is_some() => (commit, metadata, bytes),
        Some(commit) => {
            let metadata = transport.head(FileRef { revision: &commit, ..file_ref }).await?;
            (commit, metadata, bytes)
        }
        None => {
            let metadata = transport.head(file_ref).await?;
            let commit = metadata.require_commit(file_ref)?;
            // The branch may have moved meanwhile, so read again.
            let (_, bytes) = read(transport, FileRef { revision: &commit, ..file_ref }).await?;
            (commit, metadata, bytes)
        }
    };
    let bytes = verified(transport, FileRef { revision: &commit, ..file_ref }, &metadata, bytes).await?;
    let json = String::from_utf8(bytes).map_err(|_| file_ref.bad_response("it is not UTF-8 text"))?;
    Ok(PinnedConfig { commit, json })
}

/// `first` if it is whole, and otherwise a second download.
async fn verified(
    transport: &Transport,
    file_ref: FileRef<'_>,
    metadata: &Metadata,
    first: Vec<u8>,
) -> Result<Vec<u8>, Error> {
    let hash = metadata.hash();
    if hash.is_none() {
        file_ref.warn_of_no_hash();
    }
    let wrong_size = |bytes: &[u8]| {
        let size = metadata.size.filter(|&size| size != bytes.len() as u64)?;
        Some(format!("it has {} bytes, not the {size} announced", bytes.len()))
    };
    let damage = |bytes: &[u8]| wrong_size(bytes).or_else(|| hash.as_ref()?.mismatch(bytes));

    let Some(cause) = damage(&first) else { return Ok(first) };
    tracing::warn!("downloading {} of {} again: {cause}", file_ref.file, file_ref.repo);
    let (_, second) = read(transport, file_ref).await?;
    match damage(&second) {
        None => Ok(second),
        Some(_) if metadata.is_weak_git_hash() && second == first && wrong_size(&second).is_none() => {
            file_ref.warn_of_weak_etag();
            Ok(second)
        }
        Some(cause) => Err(file_ref.arrived_damaged(&cause)),
    }
}

async fn read(transport: &Transport, file_ref: FileRef<'_>) -> Result<(Metadata, Vec<u8>), Error> {
    let (metadata, body) = transport.get(file_ref, None).await?;
    Ok((metadata, read_body(transport, file_ref, body).await?))
}

pub(crate) async fn read_body(
    transport: &Transport,
    file_ref: FileRef<'_>,
    mut body: Response,
) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    while let Some(chunk) = transport.next_chunk(&mut body).await? {
        bytes.extend_from_slice(&chunk);
        if bytes.len() > MAX_CONFIG_BYTES {
            return Err(file_ref.bad_response(format!("it is larger than {} MiB", MAX_CONFIG_BYTES >> 20)));
        }
    }
    Ok(bytes)
}
