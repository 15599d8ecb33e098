//! The folder for one pinned model. No name from a server is used in it unchecked.
//!
//! ```text
//! listing.json    the files, so that a restart needs no server
//! files/NAME      what has been fetched
//! unpacked/N      members of compressed layers, by number
//! ```

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::store::{File, Files};

#[derive(Clone)]
pub struct Cache(PathBuf);

impl Cache {
    pub fn new(root: &Path, uri: &str, commit: &str) -> Self {
        Self(root.join(format!("storage--{:.32x}", Sha256::digest(format!("{uri}\n{commit}")))))
    }

    pub fn listing_path(&self) -> PathBuf {
        self.0.join("listing.json")
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.join("files").join(name)
    }

    pub fn unpacked(&self, name: &str) -> PathBuf {
        self.0.join("unpacked").join(name)
    }

    /// `None` unless it is whole, and so is all that was unpacked.
    pub fn listing(&self) -> Option<Files> {
        let files: Files = serde_json::from_slice(&fs::read(self.listing_path()).ok()?).ok()?;
        let is_lost = |file: &File| match file {
            File::Unpacked { name, size } => !self.unpacked(name).metadata().is_ok_and(|found| found.len() == *size),
            _ => false,
        };
        (!files.values().any(is_lost)).then_some(files)
    }

    pub fn save_listing(&self, files: &Files) -> Result<()> {
        write(&self.listing_path(), |file| file.write_all(&serde_json::to_vec(files)?))
    }
}

/// The file appears only when it is whole.
pub fn write(path: &Path, fill: impl FnOnce(&mut fs::File) -> io::Result<()>) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        // Others who share the cache may read it, as far as the umask allows.
        let mut file = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)?;
        fill(file.as_file_mut())?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        io::Result::Ok(())
    };
    write().map_err(|cause| Error::find_in(&cause).unwrap_or_else(|| Error::local(path, cause)))
}
