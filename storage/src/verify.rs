//! Checks a plain tar layer against its digest. That covers the whole layer, though its members are downloaded apart.

use std::fs;
use std::io::{self, BufReader};
use std::ops::Range;
use std::path::{Path, PathBuf};

use futures::TryStreamExt;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::store::{self, Object, Store};

/// A member's file in the cache, and where it is in the layer.
pub type Member<'a> = (PathBuf, &'a Range<u64>);

/// An empty file beside a member says that it has been checked.
pub fn marker(member: &Path) -> PathBuf {
    member.with_added_extension("checked")
}

/// Hashes those of `members` that are in the cache, and between them the rest of the layer, which is fetched. If the
/// digest is wrong they are removed, so that the next start downloads them again.
pub async fn layer(store: &dyn Store, blob: &Object, mut members: Vec<Member<'_>>) -> Result<()> {
    members.retain(|(path, _)| path.is_file());
    if members.iter().all(|(path, _)| marker(path).exists()) {
        return Ok(());
    }
    // Links may give one member several files.
    members.sort_by_key(|(path, range)| (range.start, marker(path).exists()));
    members.dedup_by_key(|(_, range)| range.start);

    let (mut hash, mut position) = (Sha256::new(), 0);
    for (path, range) in &members {
        hash_gap(store, blob, position..range.start, &mut hash).await?;
        let file = fs::File::open(path);
        let hashing = tokio::task::spawn_blocking(move || {
            io::copy(&mut BufReader::with_capacity(1 << 20, file?), &mut hash).map(|_| hash)
        });
        hash = hashing.await.unwrap_or_else(|panic| Err(panic.into())).map_err(|cause| Error::local(path, cause))?;
        position = range.end;
    }
    hash_gap(store, blob, position..blob.size, &mut hash).await?;

    let verdict = blob.verify(hash);
    for (path, _) in &members {
        let recorded = if verdict.is_ok() { fs::write(marker(path), "") } else { fs::remove_file(path) };
        recorded.map_err(|cause| Error::local(path, cause))?;
    }
    verdict
}

async fn hash_gap(store: &dyn Store, blob: &Object, gap: Range<u64>, hash: &mut Sha256) -> Result<()> {
    let mut parts = store::stream(store, blob, gap).await?;
    while let Some(part) = parts.try_next().await? {
        hash.update(part);
    }
    Ok(())
}
