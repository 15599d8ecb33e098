//! Environment variables of the runtime's container.

use k8s_openapi::api::core::v1::{ConfigMapKeySelector, EnvVar, EnvVarSource, ObjectFieldSelector, SecretKeySelector};
use shardwright_crds::{ConfigMapKey, SecretKey};

pub fn plain(name: &str, value: &str) -> EnvVar {
    EnvVar { name: name.to_owned(), value: Some(value.to_owned()), value_from: None }
}

/// For a user's text, in which the kubelet would otherwise expand `$(NAME)` and turn `$$` into `$`.
pub fn verbatim(name: &str, text: &str) -> EnvVar {
    plain(name, &text.replace('$', "$$"))
}

pub fn from_config_map(variable: &str, reference: &ConfigMapKey) -> EnvVar {
    let ConfigMapKey { name, key } = reference.clone();
    let selector = ConfigMapKeySelector { name, key, optional: None };
    let source = EnvVarSource { config_map_key_ref: Some(selector), ..Default::default() };
    EnvVar { name: variable.to_owned(), value: None, value_from: Some(source) }
}

pub fn from_secret(variable: &str, secret: &SecretKey) -> EnvVar {
    let SecretKey { name, key, optional } = secret.clone();
    let selector = SecretKeySelector { name, key, optional: Some(optional) };
    let source = EnvVarSource { secret_key_ref: Some(selector), ..Default::default() };
    EnvVar { name: variable.to_owned(), value: None, value_from: Some(source) }
}

/// From a label of the pod itself.
pub fn from_label(variable: &str, label: &str) -> EnvVar {
    let selector = ObjectFieldSelector { field_path: format!("metadata.labels['{label}']"), api_version: None };
    let source = EnvVarSource { field_ref: Some(selector), ..Default::default() };
    EnvVar { name: variable.to_owned(), value: None, value_from: Some(source) }
}
