//! API keys, which clients send as a bearer token, or as Anthropic's `x-api-key`. A pod checks them, and so does the
//! operator before it wakes a model.

use anyhow::{Context, Result, ensure};
use http::{HeaderMap, HeaderName, header};
use sha2::{Digest, Sha256};

pub const KEY_HEADERS: [HeaderName; 2] = [header::AUTHORIZATION, HeaderName::from_static("x-api-key")];
/// The variables that may give a server its key. Only the first that is set counts.
pub const KEY_VARIABLES: [&str; 3] = ["SHARDWRIGHT_API_KEY", "VLLM_API_KEY", "API_KEY"];
pub const MAX_KEY_FILE_BYTES: usize = 64 << 10;

/// Each key's SHA-256. Comparing digests keeps the comparison's timing from leaking a key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeyDigests(Vec<[u8; 32]>);

impl KeyDigests {
    pub fn of(keys: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self(keys.into_iter().map(|key| digest(key.as_ref())).collect())
    }

    /// A file with one key on each line. No error quotes it.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() <= MAX_KEY_FILE_BYTES, "it has over {MAX_KEY_FILE_BYTES} bytes");
        let text = str::from_utf8(bytes).context("it is not UTF-8")?.trim_start_matches('\u{feff}');
        let keys = Vec::from_iter(text.lines().map(str::trim).filter(|line| !line.is_empty()));
        ensure!(!keys.is_empty(), "the API key is empty");
        // Otherwise a comment, JSON's brackets or YAML's dashes would be keys that anyone can guess.
        let is_token = |line: &&str| {
            line.contains(char::is_alphanumeric)
                && line.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~+/=".contains(&byte))
        };
        ensure!(
            keys.len() == 1 || keys.iter().all(is_token),
            "of several lines, each must be a key of letters, digits and -._~+/="
        );
        Ok(Self::of(keys))
    }

    pub fn admit(&self, headers: &HeaderMap) -> bool {
        let [authorization, plain] = KEY_HEADERS.map(|name| headers.get(name)?.to_str().ok());
        let credentials = authorization.and_then(|value| value.split_once(' '));
        let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        bearer.into_iter().chain(plain).any(|key| self.0.contains(&digest(key)))
    }
}

/// Trims the key, because a Secret that was made from a file often ends in a newline.
fn digest(key: &str) -> [u8; 32] {
    Sha256::digest(key.trim()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_syntax_of_a_list_is_not_taken_for_keys() {
        for text in ["[\n  \"a\",\n  \"b\"\n]", "---\na", "- a\n- b", "#old\na", "keys:\n  a"] {
            assert!(KeyDigests::parse(text.as_bytes()).is_err(), "{text}");
        }
        assert_eq!(KeyDigests::parse(b"sk-a_1\r\n+b/2==\r\n").unwrap(), KeyDigests::of(["sk-a_1", "+b/2=="]));
    }
}
