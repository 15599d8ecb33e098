//! Names that become parts of URLs and paths. Each is checked here once, so that none can leave the cache folder.

use crate::Error;

/// One file of one repository at one revision.
#[derive(Debug, Clone, Copy)]
pub struct FileRef<'a> {
    pub repo: &'a str,
    pub revision: &'a str,
    pub file: &'a str,
}

impl<'a> FileRef<'a> {
    pub fn new(repo: &'a str, revision: &'a str, file: &'a str) -> Result<Self, Error> {
        let invalid = |kind, value: &str, rule| Err(Error::InvalidId { kind, value: value.to_owned(), rule });
        if !is_repo_id(repo) {
            return invalid("repository id", repo, "write OWNER/NAME, in letters, digits and single '-', '_' or '.'");
        }
        if !is_relative_path(revision) {
            return invalid("revision", revision, "write a branch, a tag or a commit");
        }
        if !is_relative_path(file) {
            return invalid("file name", file, "write a path inside the repository, without '.' or '..' parts");
        }
        Ok(Self { repo, revision, file })
    }

    pub fn bad_response(&self, cause: impl Into<String>) -> Error {
        Error::BadResponse { repo: self.repo.to_owned(), file: self.file.to_owned(), cause: cause.into() }
    }

    /// `cause` ends in the remedy.
    pub fn corrupt(&self, cause: String) -> Error {
        Error::Corrupt { repo: self.repo.to_owned(), file: self.file.to_owned(), cause }
    }

    pub fn arrived_damaged(&self, damage: &str) -> Error {
        self.corrupt(format!(
            "it arrived damaged twice, and was discarded: {damage}; check any mirror or proxy on the way"
        ))
    }

    pub fn warn_of_no_hash(&self) {
        tracing::warn!("the hub gives no hash for {} of {}, so at most its length is checked", self.file, self.repo);
    }

    pub fn warn_of_weak_etag(&self) {
        let Self { file, repo, .. } = self;
        tracing::warn!("{file} of {repo} does not match its weak ETag, but two downloads agree, so it is used");
    }
}

pub fn is_sha1(text: &str) -> bool {
    is_hex(text, 40)
}

pub fn is_sha256(text: &str) -> bool {
    is_hex(text, 64)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// The hub's own rule. "--" is out because the cache writes it in place of the slash.
fn is_repo_id(id: &str) -> bool {
    let is_part = |part: &str| {
        (1..=96).contains(&part.len())
            && part.trim_matches(['-', '.']) == part
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_part) && !id.contains("--") && !id.contains("..")
}

pub fn is_relative_path(path: &str) -> bool {
    let is_part = |part: &str| !matches!(part, "" | "." | "..") && part.len() <= 255;
    path.len() <= 1024 && path.split('/').all(is_part) && !path.contains(|c: char| c.is_control() || c == '\\')
}
