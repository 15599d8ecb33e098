//! Turns the hub's HTTP errors into ours.

use reqwest::StatusCode;

use crate::names::FileRef;
use crate::{Denial, Error, Missing};

/// Whether the same request may succeed later.
pub fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT)
}

/// `code` is the `X-Error-Code` header, which mirrors often leave out.
pub fn explain(file_ref: FileRef, status: StatusCode, code: Option<&str>, has_token: bool) -> Error {
    let repo = || file_ref.repo.to_owned();
    let revision = || file_ref.revision.to_owned();
    let denied = |denial| Error::AccessDenied { repo: repo(), denial };
    let not_found = |missing| Error::NotFound { repo: repo(), missing };
    match (status, code) {
        (_, Some("GatedRepo")) if has_token => denied(Denial::GatedForThisToken),
        (_, Some("GatedRepo")) => denied(Denial::GatedWithoutToken),
        (_, Some("RevisionNotFound")) => not_found(Missing::Revision(revision())),
        (_, Some("EntryNotFound")) => not_found(Missing::Config(revision())),
        (StatusCode::UNAUTHORIZED, _) if has_token => denied(Denial::BadToken),
        // Anonymous callers get 401 for an unknown repository, so that they cannot discover private ones.
        (StatusCode::UNAUTHORIZED, _) | (_, Some("RepoNotFound")) => not_found(Missing::Repo),
        (StatusCode::FORBIDDEN, _) => denied(Denial::Forbidden),
        (StatusCode::NOT_FOUND, _) => not_found(Missing::Unspecified(revision())),
        _ => file_ref.bad_response(format!("the hub answered {status}")),
    }
}

/// Whether the error, for a repository and commit that are known to exist, says only that the file does not.
pub fn is_absent_file(error: &Error) -> bool {
    matches!(error, Error::NotFound { missing: Missing::Config(_) | Missing::Unspecified(_), .. })
}
