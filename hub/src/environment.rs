//! The environment variables of `huggingface_hub`, with its defaults.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;
use std::time::Duration;

use crate::Error;

/// Variables that take the place of the process's own. An empty one counts as unset.
pub type Overrides = BTreeMap<String, String>;

pub fn endpoint(overrides: &Overrides) -> String {
    overridden(overrides, "HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned())
}

pub fn token(overrides: &Overrides) -> Result<Option<String>, Error> {
    // Whoever unsets the token does not want the file's to be sent either.
    if let Some(token) = overrides.get("HF_TOKEN").cloned().or_else(|| text("HF_TOKEN")) {
        return Ok(Some(token));
    }
    let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
    match std::fs::read_to_string(&file) {
        Ok(token) => Ok(Some(token)),
        // A container's user often cannot enter HOME, and public models need no token.
        Err(_) if !file.exists() => Ok(None),
        Err(cause) => Err(Error::io(&file, cause)),
    }
}

pub fn is_offline(overrides: &Overrides) -> bool {
    let value = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].iter().find_map(|name| overridden(overrides, name));
    let value = value.unwrap_or_default();
    ["1", "on", "yes", "true"].iter().any(|on| value.eq_ignore_ascii_case(on))
}

pub fn stall_timeout() -> Option<Duration> {
    text("HF_HUB_DOWNLOAD_TIMEOUT")?.parse().ok().filter(|&seconds| seconds > 0).map(Duration::from_secs)
}

/// Certificates to trust beside the system's, as PEM text: a pod can be given that without a volume.
pub fn extra_certificates() -> Option<String> {
    text("SHARDWRIGHT_HUB_CA")
}

pub fn cache_folder() -> PathBuf {
    path("HF_HUB_CACHE").unwrap_or_else(|| home().join("hub"))
}

fn home() -> PathBuf {
    let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_else(env::temp_dir)
}

fn overridden(overrides: &Overrides, name: &str) -> Option<String> {
    overrides.get(name).cloned().or_else(|| text(name)).filter(|value| !value.trim().is_empty())
}

fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").map(|rest| user_home().join(rest)).unwrap_or(path))
}
