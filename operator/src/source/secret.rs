//! Reads a source's credentials, in the model's namespace.

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use shardwright_crds::SecretKey;

use crate::reason::{Cause, Reason};

/// `field` is the one of the spec that names the Secret.
pub async fn read_secret(secrets: &Api<Secret>, reference: &SecretKey, field: &str) -> Result<Option<String>, Cause> {
    let SecretKey { name, key, optional } = reference;
    let secret = secrets.get_opt(name).await.map_err(|error| Cause::not_fetched(&format!("Secret {name}"), error))?;
    let denied = |problem: String| Reason::ModelAccessDenied.because(format!("Secret {name} {problem}."));
    match secret.map(|secret| secret.data.and_then(|mut data| data.remove(key))) {
        Some(Some(value)) => String::from_utf8(value.0).map(Some).map_err(|_| denied(format!("has no text in {key}"))),
        _ if *optional => Ok(None),
        Some(None) => Err(denied(format!("has no key {key}, which {field} needs"))),
        None => Err(denied(format!("does not exist, but {field} names it"))),
    }
}
