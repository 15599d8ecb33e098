//! Writes an object, unless it is already as wanted.

use std::fmt::Debug;

use k8s_openapi::NamespaceResourceScope;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::digest::digest;

/// The operator's name in managed fields and Events.
pub const MANAGER: &str = "shardwright-operator";
/// Shows that a field is no longer wanted, which [`includes`] cannot see.
const APPLIED_DIGEST: &str = "shardwright.dev/applied-digest";

/// Returns the object as it now is in the cluster.
pub async fn apply<K>(client: &Client, mut wanted: K, live: Option<&K>) -> kube::Result<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + Serialize + DeserializeOwned,
{
    let digest = digest(&wanted);
    wanted.annotations_mut().insert(APPLIED_DIGEST.to_owned(), digest);
    if let Some(live) = live.filter(|live| includes(&json!(live), &json!(wanted))) {
        return Ok(live.clone());
    }
    let api = Api::<K>::namespaced(client.clone(), &wanted.namespace().unwrap_or_default());
    api.patch(&wanted.name_any(), &PatchParams::apply(MANAGER).force(), &Patch::Apply(&wanted)).await
}

/// Whether `live` is `wanted` plus fields that others set, such as the API server's defaults.
fn includes(live: &Value, wanted: &Value) -> bool {
    match (live, wanted) {
        (Value::Object(_), Value::Object(fields)) => fields.iter().all(|(name, field)| includes(&live[name], field)),
        (Value::Array(live), Value::Array(wanted)) => {
            live.len() == wanted.len() && live.iter().zip(wanted).all(|(live, wanted)| includes(live, wanted))
        }
        _ => live == wanted,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_no_difference_but_edits_are() {
        let wanted = json!({"ports": [{"port": 8000}], "name": "llama"});
        assert!(includes(&json!({"ports": [{"port": 8000, "protocol": "TCP"}], "name": "llama", "uid": 1}), &wanted));
        assert!(!includes(&json!({"ports": [{"port": 80}], "name": "llama"}), &wanted));
        assert!(!includes(&json!({"ports": [{"port": 8000}, {"port": 80}], "name": "llama"}), &wanted));
        assert!(!includes(&json!({"ports": [{"port": 8000}]}), &wanted));
    }
}
