//! Finds the login for a registry in Docker's config.json, which is also what a pull Secret holds.

use std::collections::BTreeMap;
use std::io::ErrorKind::NotFound;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use oci_client::Reference;
use oci_client::secrets::RegistryAuth;
use serde::Deserialize;

use crate::access::Access;
use crate::error::{ErrorKind, Result};

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    auths: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
struct Entry {
    /// `USER:PASSWORD`, in base 64.
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
}

pub fn find(reference: &Reference, access: &Access) -> Result<RegistryAuth> {
    let Some((origin, json)) = config(access)? else { return Ok(RegistryAuth::Anonymous) };
    // The parser's message is left out, because it may quote a password.
    let malformed = || ErrorKind::Denied.because(format!("{origin} is not in the format of Docker's config.json"));
    let Config { auths } = serde_json::from_str(json.trim_start_matches('\u{feff}')).map_err(|_| malformed())?;
    let matching = auths.into_iter().filter(|(scope, _)| covers(scope, reference));
    match matching.max_by_key(|(scope, _)| scope.len()).map(|(_, entry)| entry) {
        Some(Entry { auth: Some(auth), .. }) if !auth.is_empty() => {
            let pair = BASE64_STANDARD.decode(auth.trim()).ok().and_then(|pair| String::from_utf8(pair).ok());
            let (user, password) = pair.as_ref().and_then(|pair| pair.split_once(':')).ok_or_else(malformed)?;
            Ok(RegistryAuth::Basic(user.to_owned(), password.trim_end_matches(['\r', '\n']).to_owned()))
        }
        Some(Entry { username: Some(user), password: Some(password), .. }) => Ok(RegistryAuth::Basic(user, password)),
        _ => Ok(RegistryAuth::Anonymous),
    }
}

/// Where the config is from, and its text.
fn config(access: &Access) -> Result<Option<(String, String)>> {
    if let Some(json) = access.get("DOCKER_AUTH_CONFIG") {
        return Ok(Some(("the pull Secret (DOCKER_AUTH_CONFIG)".to_owned(), json.to_owned())));
    }
    let named = access.get_own("REGISTRY_AUTH_FILE").map(str::to_owned);
    let folder = access.get_own("DOCKER_CONFIG").map(str::to_owned);
    let usual = || Some(folder.or_else(|| Some(format!("{}/.docker", access.get_own("HOME")?)))? + "/config.json");
    let Some(path) = named.clone().or_else(usual) else { return Ok(None) };
    match std::fs::read_to_string(&path) {
        Ok(json) => Ok(Some((path, json))),
        Err(cause) if cause.kind() == NotFound && named.is_none() => Ok(None),
        Err(cause) => Err(ErrorKind::Denied.because(format!("cannot read {path}: {cause}"))),
    }
}

/// As for the kubelet, `scope` is a host, perhaps with `*` for a label, a scheme, or a path that narrows it.
fn covers(scope: &str, reference: &Reference) -> bool {
    let scope = scope.split_once("://").map_or(scope, |(_, rest)| rest).trim_end_matches('/');
    let (host, path) = scope.split_once('/').unwrap_or((scope, ""));
    let host = if ["index.docker.io", "registry-1.docker.io"].contains(&host) { "docker.io" } else { host };
    let (wanted, labels) = (reference.registry().split('.'), host.split('.'));
    let is_host = wanted.clone().count() == labels.clone().count()
        && wanted.zip(labels).all(|(wanted, label)| label == "*" || label.eq_ignore_ascii_case(wanted));
    is_host
        && (["", "v1", "v2"].contains(&path) || format!("{}/", reference.repository()).starts_with(&format!("{path}/")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn login(reference: &str, config: &str) -> Result<RegistryAuth> {
        let access = Access::for_tenant([("DOCKER_AUTH_CONFIG".to_owned(), config.to_owned())]);
        find(&reference.parse().unwrap(), &access)
    }

    #[test]
    fn the_narrowest_entry_for_the_registry_is_used_and_none_for_another() {
        let entry = |user| json!({"username": user, "password": "p"});
        let config = json!({"auths": {
            "https://index.docker.io/v1/": {"auth": BASE64_STANDARD.encode("hub:p\n")},
            "a.example": entry("host"), "a.example/team": entry("team"), "*.b.example": entry("any"),
        }});
        for (reference, user) in [
            ("owner/model", Some("hub")),
            ("a.example/teams/model", Some("host")),
            ("a.example/team/model", Some("team")),
            ("eu.b.example/model", Some("any")),
            ("a.example:5000/model", None),
            ("a.example.other/model", None),
        ] {
            let expected = user.map_or(RegistryAuth::Anonymous, |user| RegistryAuth::Basic(user.into(), "p".into()));
            assert_eq!(login(reference, &config.to_string()).unwrap(), expected, "{reference}");
        }
    }

    #[test]
    fn a_malformed_config_is_not_quoted() {
        let error = login("a.example/model", r#"{"auths": "hunter2"}"#).unwrap_err();
        assert!(error.message.contains("config.json") && !error.message.contains("hunter2"), "{error}");
    }
}
