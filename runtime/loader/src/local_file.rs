//! Opens one of a model's files, and recognises what is often found in its place.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek};
use std::path::Path;

use anyhow::{Result, bail, ensure};

pub const BYTE_ORDER_MARK: &str = "\u{feff}";
const LFS_POINTER_START: &str = "version https://git-lfs.github.com/spec/";

/// The file and its size. The caller adds the path to an error.
pub fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = match (fs::metadata(path), fs::read_link(path)) {
        (Err(error), Ok(target)) if error.kind() == ErrorKind::NotFound => {
            bail!("it links to {}, which does not exist; copy or mount that too", target.display())
        }
        (metadata, _) => metadata?,
    };
    // Opening a pipe would block, and a device may have no end.
    ensure!(metadata.is_file(), "it is not a regular file");
    let (mut file, mut start) = (File::open(path)?, Vec::new());
    (&file).take((BYTE_ORDER_MARK.len() + LFS_POINTER_START.len()) as u64).read_to_end(&mut start)?;
    refuse_lfs_pointer(&start)?;
    file.rewind()?;
    Ok((file, metadata.len()))
}

pub fn ensure_holds(size: u64, needed: u64) -> Result<()> {
    ensure!(size >= needed, "it is truncated: it has {size} bytes, and needs {needed}");
    Ok(())
}

pub fn refuse_lfs_pointer(start: &[u8]) -> Result<()> {
    let start = start.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(start);
    ensure!(
        !start.starts_with(LFS_POINTER_START.as_bytes()),
        "it is a Git LFS pointer, not the file itself; run `git lfs install && git lfs pull` in the clone that it came from"
    );
    Ok(())
}
