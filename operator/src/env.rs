//! Environment variables of the runtime's container.

use k8s_openapi::api::core::v1::{EnvVar, EnvVarSource, SecretKeySelector};
use shardwright_crds::SecretKey;

pub fn plain(name: &str, value: &str) -> EnvVar {
    EnvVar { name: name.to_owned(), value: Some(value.to_owned()), value_from: None }
}

pub fn from_secret(variable: &str, secret: &SecretKey) -> EnvVar {
    let SecretKey { name, key, optional } = secret.clone();
    let selector = SecretKeySelector { name, key, optional: Some(optional) };
    let source = EnvVarSource { secret_key_ref: Some(selector), ..Default::default() };
    EnvVar { name: variable.to_owned(), value: None, value_from: Some(source) }
}
