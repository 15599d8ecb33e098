//! Why a model cannot be read. A message ends up in a status, so it never quotes what a server answered.

use std::error::Error as StdError;
use std::fmt::Display;
use std::iter::successors;
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The address or a setting is wrong.
    Invalid,
    NotFound,
    Denied,
    /// The files are no longer those that were pinned.
    Changed,
    /// The files are there, but are not a model that we read.
    Unsupported,
    /// A later try may succeed.
    Unreachable,
    /// It is more than the operator reads for a tenant. A pod can read it.
    NeedsPod,
    /// This machine's disk failed.
    Local,
}

impl ErrorKind {
    pub(crate) fn because(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string() }
    }
}

impl Error {
    pub(crate) fn within(self, context: impl Display) -> Self {
        self.kind.because(format!("{context}: {self}"))
    }

    /// Our own error, if a library has wrapped one in `error`.
    pub(crate) fn find_in(error: &(dyn StdError + 'static)) -> Option<Self> {
        causes(error).find_map(|cause| cause.downcast_ref::<Self>()).cloned()
    }

    pub(crate) fn local(path: &Path, cause: impl Display) -> Self {
        ErrorKind::Local.because(format!("cannot write {}: {cause}", path.display()))
    }

    /// The URL is left out, because a signed one is a credential.
    pub(crate) fn no_answer(error: reqwest::Error) -> Self {
        let (is_timeout, is_connect) = (error.is_timeout(), error.is_connect());
        let cause = root_cause(&error.without_url());
        ErrorKind::Unreachable.because(match () {
            _ if is_timeout => "the server did not answer in time".to_owned(),
            _ if cause.contains("corrupt message") => "the server does not speak TLS; ask for plain HTTP".to_owned(),
            _ if is_connect => format!("cannot connect: {cause}"),
            _ => format!("the connection was cut: {cause}"),
        })
    }

    pub(crate) fn cut(error: &(dyn StdError + 'static)) -> Self {
        ErrorKind::Unreachable.because(format!("the connection was cut: {}", root_cause(error)))
    }

    pub(crate) fn changed(what: impl Display) -> Self {
        ErrorKind::Changed.because(format!(
            "{what}. To load what is there now, replan (set the annotation shardwright.dev/replan), \
             or run again without --revision"
        ))
    }
}

fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    // An I/O error's `source` skips the error that it wraps.
    successors(Some(error), |&cause| match cause.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as _),
        None => cause.source(),
    })
}

fn root_cause(error: &(dyn StdError + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

impl From<shardwright_download::Error> for Error {
    fn from(error: shardwright_download::Error) -> Self {
        use shardwright_download::Error::{DiskFull, Io, Remote};
        match error {
            Remote(cause) => Self::find_in(&*cause).unwrap_or_else(|| ErrorKind::Unreachable.because(cause)),
            DiskFull { .. } | Io { .. } => ErrorKind::Local.because(error),
            _ => ErrorKind::Unreachable.because(error),
        }
    }
}
