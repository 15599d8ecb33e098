//! The cache on disk, laid out as `huggingface_hub` does, so that each reuses the other's downloads.
//!
//! ```text
//! models--OWNER--NAME/refs/BRANCH               the commit that it last resolved to
//!                     blobs/ETAG                a file's bytes; ETAG.* beside it until they are checked
//!                     snapshots/COMMIT/FILE     a link to its blob
//!                     .no_exist/COMMIT/FILE     empty: the commit has no such file
//!                     .verified/ETAG            ours alone: a large file's size, inode and times when it matched
//! .locks/models--OWNER--NAME/ETAG.lock          held by whoever writes the blob
//! ```

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::hash::Hash;
use crate::names::{FileRef, is_sha1};
use crate::{Error, environment};

#[derive(Debug, Clone)]
pub struct Cache {
    root: PathBuf,
}

impl Cache {
    /// `HF_HUB_CACHE`, else `hub` under `HF_HOME`, which is ~/.cache/huggingface by default.
    pub fn from_env() -> Self {
        Self::at(environment::cache_folder())
    }

    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self { root: path.into() }
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn repo(&self, repo: &str) -> RepoStore {
        let name = format!("models--{}", repo.replace('/', "--"));
        RepoStore { folder: self.root.join(&name), locks: self.root.join(".locks").join(name) }
    }
}

/// One repository's part of the cache.
#[derive(Clone)]
pub(crate) struct RepoStore {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepoStore {
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, name: &str) -> PathBuf {
        self.folder.join("blobs").join(name)
    }

    pub fn lock_file(&self, blob: &str) -> PathBuf {
        self.locks.join(format!("{blob}.lock"))
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_sha1(revision) {
            return Some(revision.to_owned());
        }
        let text = fs::read_to_string(self.reference(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_sha1(commit))
    }

    /// The file that should record the commit of `revision`, if it is there but names no snapshot.
    pub fn damaged_reference(&self, revision: &str) -> Option<PathBuf> {
        let is_whole = self.commit_of(revision).is_some_and(|commit| self.snapshot(&commit).is_dir());
        Some(self.reference(revision)).filter(|path| path.is_file() && !is_whole)
    }

    /// Records that `revision` is `commit`. Writes nothing if that is recorded already, so a full or read-only cache
    /// works.
    pub fn pin(&self, revision: &str, commit: &str) -> Result<(), Error> {
        let snapshot = self.snapshot(commit);
        fs::create_dir_all(&snapshot).map_err(|cause| Error::io(&snapshot, cause))?;
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        create(&self.reference(revision), |path| {
            let mut draft =
                tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(&self.folder)?;
            draft.write_all(commit.as_bytes())?;
            draft.persist(path)?;
            Ok(())
        })
    }

    /// Whether the file has been fetched. It may have been damaged since, and its link may dangle.
    pub fn holds(&self, file_ref: FileRef) -> bool {
        self.entry(file_ref).symlink_metadata().is_ok_and(|entry| !entry.is_dir())
    }

    /// The name of the blob that the file links to, if that is a hash. Only one link is followed: `huggingface_hub` may
    /// make the blob a link too, to a file that is named by another kind of hash.
    pub fn linked_hash(&self, file_ref: FileRef) -> Option<Hash> {
        let target = fs::read_link(self.entry(file_ref)).ok()?;
        Hash::parse(target.file_name()?.to_str()?).filter(|_| target.parent().is_some_and(|up| up.ends_with("blobs")))
    }

    pub fn is_verified(&self, hash: &Hash, stamp: &str) -> bool {
        let path = self.verification(hash);
        path.metadata().is_ok_and(|file| file.len() == stamp.len() as u64)
            && fs::read(path).is_ok_and(|recorded| recorded == stamp.as_bytes())
    }

    /// A record that is missing or torn only costs time, so this takes no lock, and a read-only cache works.
    pub fn remember_verified(&self, hash: &Hash, stamp: &str) {
        if let Err(error) = create(&self.verification(hash), |path| fs::write(path, stamp)) {
            tracing::warn!("the file will be hashed again at the next start: {error}");
        }
    }

    pub fn is_known_absent(&self, file_ref: FileRef) -> bool {
        self.absence(file_ref).is_file()
    }

    /// A failure to write this only costs one request next time, so it is not an error.
    pub fn remember_absent(&self, file_ref: FileRef) {
        if let Err(error) = create(&self.absence(file_ref), |path| File::create(path)) {
            tracing::debug!("{error}");
        }
    }

    /// The link is relative, so that the cache can be moved, or mounted elsewhere. It replaces what was there in one
    /// step, because another process may be reading the snapshot.
    pub fn link(&self, file_ref: FileRef, blob: &Hash) -> Result<(), Error> {
        let target = format!("{}blobs/{}", "../".repeat(file_ref.file.split('/').count() + 1), blob.as_str());
        create(&self.entry(file_ref), |path| {
            if fs::read_link(path).is_ok_and(|current| current == Path::new(&target)) {
                return Ok(());
            }
            Ok(tempfile::Builder::new().make_in(&self.folder, |draft| symlink(&target, draft))?.persist(path)?)
        })
    }

    fn entry(&self, file_ref: FileRef) -> PathBuf {
        self.snapshot(file_ref.revision).join(file_ref.file)
    }

    fn verification(&self, hash: &Hash) -> PathBuf {
        self.folder.join(".verified").join(hash.as_str())
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    fn absence(&self, file_ref: FileRef) -> PathBuf {
        self.folder.join(".no_exist").join(file_ref.revision).join(file_ref.file)
    }
}

/// Makes the folders above `path`, and then lets `make` create it.
fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, Error> {
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path)).map_err(|cause| Error::io(path, cause))
}
