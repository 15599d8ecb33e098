//! The API keys that a model's pods would admit if they ran. They are worked out from the pods' variables.

use k8s_openapi::api::core::v1::{ConfigMap, EnvVar, EnvVarSource};
use kube::{Api, Client};
use shardwright_crds::SecretKey;
use shardwright_protocol::{KEY_VARIABLES, KeyDigests};

use crate::names::{API_KEY_FILE, API_KEY_FILE_VARIABLE};
use crate::reason::{Cause, Reason};
use crate::source::read_secret;

/// Those of a container's variables that bear on its keys.
pub fn variables(all: &[EnvVar]) -> Vec<EnvVar> {
    let counts = |each: &&EnvVar| KEY_VARIABLES.contains(&&*each.name) || each.name == API_KEY_FILE_VARIABLE;
    all.iter().filter(counts).cloned().collect()
}

/// False if only a pod can tell the value of one of `all` that bears on its keys.
pub fn can_check_keys(all: &[EnvVar]) -> bool {
    variables(all).iter().all(|variable| match (&variable.value_from, variable.value.as_deref().unwrap_or_default()) {
        (_, path) if variable.name == API_KEY_FILE_VARIABLE => path == API_KEY_FILE,
        (None, text) => !text.replace("$$", "").contains("$("),
        (Some(source), _) => source.secret_key_ref.is_some() || source.config_map_key_ref.is_some(),
    })
}

/// `None` for a model that is open to all.
pub async fn read(variables: &[EnvVar], client: &Client, namespace: &str) -> Result<Option<KeyDigests>, Cause> {
    if !can_check_keys(variables) {
        return Err(
            Reason::InvalidSpec.because("Only a pod can tell the API key that its env gives. Use apiKeySecretRef.")
        );
    }
    let named = |name: &str| variables.iter().rfind(|each| each.name == name);
    let file = named(API_KEY_FILE_VARIABLE);
    for variable in KEY_VARIABLES.into_iter().filter_map(named) {
        match value(variable, client, namespace).await? {
            // The file is the same key of the same Secret, but may list several.
            Some(text) if file.is_some() => {
                let unusable = |error| Reason::InvalidSpec.because(format!("Its API key cannot be used: {error}."));
                return KeyDigests::parse(text.as_bytes()).map(Some).map_err(unusable);
            }
            // vLLM takes that for no key.
            Some(key) if key.is_empty() && variable.name == "VLLM_API_KEY" => {}
            Some(key) if key.trim().is_empty() => return Err(Reason::InvalidSpec.because("Its API key is empty.")),
            Some(key) => return Ok(Some(KeyDigests::of([key]))),
            None => {}
        }
    }
    Ok(None)
}

/// `None` if the kubelet would leave it unset.
async fn value(variable: &EnvVar, client: &Client, namespace: &str) -> Result<Option<String>, Cause> {
    match (&variable.value_from, variable.value.as_deref().unwrap_or_default()) {
        (Some(EnvVarSource { secret_key_ref: Some(secret), .. }), _) => {
            let (name, key, optional) = (secret.name.clone(), secret.key.clone(), secret.optional == Some(true));
            read_secret(&Api::namespaced(client.clone(), namespace), &SecretKey { name, key, optional }, "its API key")
                .await
        }
        (Some(EnvVarSource { config_map_key_ref: Some(map), .. }), _) => {
            let found = Api::<ConfigMap>::namespaced(client.clone(), namespace).get_opt(&map.name).await;
            let found = found.map_err(|error| Cause::not_fetched(&format!("ConfigMap {}", map.name), error))?;
            match found.and_then(|found| found.data?.remove(&map.key)) {
                None if map.optional != Some(true) => Err(Reason::ReferenceNotFound
                    .because(format!("ConfigMap {} has no key {}, which its API key needs.", map.name, map.key))),
                text => Ok(text),
            }
        }
        (_, text) => Ok(Some(text.replace("$$", "$"))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::build::key_variables;
    use crate::fixtures::spec;

    #[test]
    fn a_key_that_the_kubelet_works_out_cannot_be_checked() {
        let can_check = |variable| {
            can_check_keys(&key_variables(&spec(json!({"apiKeySecretRef": {"name": "a"}, "env": [variable]}))))
        };
        assert!(
            can_check(json!({"name": "API_KEY", "value": "$$(A)"})) && can_check(json!({"name": "B", "value": "$(A)"}))
        );
        assert!(!can_check(json!({"name": "API_KEY", "value": "$$$(A)"})));
        assert!(!can_check(json!({"name": "API_KEY", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}})));
        assert!(!can_check(json!({"name": API_KEY_FILE_VARIABLE, "value": "/volume/keys"})));
    }
}
