//! Repositories, their commits, and who may read them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use axum::http::StatusCode;
use sha1::Sha1;
use sha2::{Digest, Sha256};

/// The real hub keeps weights, and any file from this size on, outside git.
const LARGE_FILE_BYTES: u64 = 10_000_000;

#[derive(Clone)]
pub struct Blob {
    pub path: PathBuf,
    pub size: u64,
    /// The SHA-256 of a large file, and git's object id of a small one.
    pub etag: String,
    pub is_large: bool,
}

impl Blob {
    fn read(path: PathBuf) -> io::Result<Self> {
        let mut file = File::open(&path)?;
        let size = file.metadata()?.len();
        let is_large = size >= LARGE_FILE_BYTES || path.extension().is_some_and(|ending| ending == "safetensors");
        let etag = if is_large {
            let mut hasher = Sha256::new();
            io::copy(&mut file, &mut hasher)?;
            format!("{:x}", hasher.finalize())
        } else {
            let mut hasher = Sha1::new_with_prefix(format!("blob {size}\0"));
            io::copy(&mut file, &mut hasher)?;
            format!("{:x}", hasher.finalize())
        };
        Ok(Self { path, size, etag, is_large })
    }
}

#[derive(Default)]
pub struct Commit {
    files: BTreeMap<String, Blob>,
}

impl Commit {
    pub fn read(folder: &Path) -> io::Result<Self> {
        let mut commit = Self::default();
        commit
            .add(folder, "")
            .map_err(|e| io::Error::new(e.kind(), format!("cannot read {}: {e}", folder.display())))?;
        Ok(commit)
    }

    fn add(&mut self, folder: &Path, prefix: &str) -> io::Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
            if entry.path().is_dir() {
                self.add(&entry.path(), &format!("{name}/"))?;
            } else {
                self.files.insert(name, Blob::read(entry.path())?);
            }
        }
        Ok(())
    }

    /// Depends on the content alone, so that it survives a restart.
    fn id(&self) -> String {
        let listing: String = self.files.iter().map(|(name, blob)| format!("{name} {}\n", blob.etag)).collect();
        format!("{:x}", Sha1::digest(listing))
    }
}

#[derive(Default)]
struct Repo {
    branches: HashMap<String, String>,
    commits: HashMap<String, Commit>,
}

#[derive(Default)]
pub struct Catalog {
    repos: HashMap<String, Repo>,
    gates: HashMap<String, String>,
    tokens: HashSet<String>,
}

/// A status, and its `X-Error-Code` if the real hub sends one.
pub struct HubError(pub StatusCode, pub Option<&'static str>);

impl Catalog {
    pub fn publish(&mut self, repo: &str, branch: &str, commit: Commit) -> String {
        let id = commit.id();
        let repo = self.repos.entry(repo.to_owned()).or_default();
        repo.branches.insert(branch.to_owned(), id.clone());
        repo.commits.insert(id.clone(), commit);
        id
    }

    pub fn gate(&mut self, repo: &str, token: &str) {
        self.issue_token(token);
        self.gates.insert(repo.to_owned(), token.to_owned());
    }

    pub fn issue_token(&mut self, token: &str) {
        self.tokens.insert(token.to_owned());
    }

    pub fn authorize(&self, repo: &str, token: Option<&str>) -> Result<(), HubError> {
        let is_closed = self.gates.get(repo).is_some_and(|key| Some(key.as_str()) != token);
        match token {
            Some(token) if !self.tokens.contains(token) => Err(HubError(StatusCode::UNAUTHORIZED, None)),
            Some(_) if is_closed => Err(HubError(StatusCode::FORBIDDEN, Some("GatedRepo"))),
            None if is_closed => Err(HubError(StatusCode::UNAUTHORIZED, Some("GatedRepo"))),
            None if !self.repos.contains_key(repo) => Err(HubError(StatusCode::UNAUTHORIZED, None)),
            _ => Ok(()),
        }
    }

    /// The commit that `revision` names, and the file in it.
    pub fn find(&self, repo: &str, revision: &str, file: &str) -> Result<(String, Blob), HubError> {
        let (id, commit) = self.commit(repo, revision)?;
        Ok((id.to_owned(), commit.files.get(file).ok_or(missing("EntryNotFound"))?.clone()))
    }

    pub fn file_names(&self, repo: &str, revision: &str) -> Result<Vec<String>, HubError> {
        Ok(self.commit(repo, revision)?.1.files.keys().cloned().collect())
    }

    fn commit<'a>(&'a self, repo: &str, revision: &'a str) -> Result<(&'a str, &'a Commit), HubError> {
        let repo = self.repos.get(repo).ok_or(missing("RepoNotFound"))?;
        let id = repo.branches.get(revision).map_or(revision, String::as_str);
        Ok((id, repo.commits.get(id).ok_or(missing("RevisionNotFound"))?))
    }
}

fn missing(code: &'static str) -> HubError {
    HubError(StatusCode::NOT_FOUND, Some(code))
}
