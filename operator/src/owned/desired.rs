//! An object as it should be: whether the live one matches, and the server-side apply that makes it so.

use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::kinds::Owned;
use super::managed_fields::{is_hand_edit, taken_over};
use crate::digest::digest;
use crate::names::FIELD_MANAGER;
use crate::quantity;

/// A digest of the object as it was last applied. It shows that a field was dropped, which [`includes`] cannot see.
const APPLIED_DIGEST: &str = "shardwright.dev/applied-digest";
/// Controllers write the status just after an edit, so a takeover often meets a newer resourceVersion.
const TAKEOVER_RETRIES: u32 = 3;

pub struct Desired<K> {
    object: K,
    api: Api<K>,
}

impl<K: Owned> Desired<K> {
    pub fn new(object: K, client: &Client) -> Self {
        let api = Api::namespaced(client.clone(), &object.namespace().unwrap_or_default());
        Self { object: with_digest(object), api }
    }

    pub fn name(&self) -> String {
        self.object.name_any()
    }

    /// If so, an apply would change nothing, and the request is saved.
    pub fn matches(&self, live: &K) -> bool {
        matches(&self.object, live)
    }

    /// From the API server, since the cache may be behind.
    pub async fn get(&self) -> kube::Result<Option<K>> {
        self.api.get_opt(&self.name()).await
    }

    /// For an object that is never changed afterwards.
    pub async fn create(&self) -> kube::Result<K> {
        let params = PostParams { field_manager: Some(FIELD_MANAGER.to_owned()), dry_run: false };
        self.api.create(&params, &self.object).await
    }

    /// Has the API server validate and admit the object, without storing it.
    pub async fn dry_run(&self) -> kube::Result<()> {
        let params = PatchParams::apply(FIELD_MANAGER).force().dry_run();
        self.api.patch(&self.name(), &params, &Patch::Apply(&self.object)).await.map(drop)
    }

    /// `live` is from [`Self::get`], and must belong to the model.
    pub async fn apply(&self, live: Option<K>) -> kube::Result<K> {
        let (mut object, mut params) = (self.object.clone(), PatchParams::apply(FIELD_MANAGER));
        object.prepare_for_apply();
        // Only an object that is known to be ours is forced, and the uid ties the request to it. If someone has just
        // taken a name that was free, the apply fails on any field that both of us set, such as the selector.
        if let Some(live) = live {
            object.metadata_mut().uid = live.uid();
            self.take_over_fields(live).await?;
            if object.has_duplicate_keys() {
                return self.api.patch(&self.name(), &params, &Patch::Merge(object)).await;
            }
            params = params.force();
        }
        self.api.patch(&self.name(), &params, &Patch::Apply(object)).await
    }

    /// Makes the whole spec ours, so that the next apply removes whatever it does not set.
    async fn take_over_fields(&self, mut live: K) -> kube::Result<()> {
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..Default::default() };
        let (uid, mut retries) = (live.uid(), 0);
        while let Some(entries) = taken_over(live.managed_fields(), K::API_VERSION) {
            // Without its digest the object stays out of date, even if the operator stops before the apply.
            let patch = json!({"metadata": {
                "uid": uid,
                "resourceVersion": live.resource_version(),
                "managedFields": entries,
                "annotations": {APPLIED_DIGEST: null},
            }});
            match self.api.patch(&self.name(), &params, &Patch::Merge(patch)).await {
                Err(kube::Error::Api(refusal)) if refusal.is_conflict() && retries < TAKEOVER_RETRIES => retries += 1,
                patched => return patched.map(drop),
            }
            live = self.api.get(&self.name()).await?;
        }
        Ok(())
    }
}

fn with_digest<K: Owned>(mut object: K) -> K {
    if !K::HAS_IMMUTABLE_SPEC {
        let digest = digest(&object);
        object.annotations_mut().insert(APPLIED_DIGEST.to_owned(), digest);
    }
    object
}

fn matches<K: Owned>(desired: &K, live: &K) -> bool {
    includes(&json!(live), &json!(desired)) && !live.managed_fields().iter().any(is_hand_edit)
}

/// Whether `live` is `desired` plus fields that others set, such as the API server's defaults.
fn includes(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (Value::Object(_) | Value::Null, Value::Object(fields)) => {
            fields.iter().all(|(name, field)| includes(&live[name], field))
        }
        (Value::Array(live), Value::Array(desired)) => {
            let mut live = live.iter();
            desired.iter().all(|desired| live.any(|live| includes(live, desired)))
        }
        // The API server drops empty values, and puts quantities in canonical form.
        (Value::Null, _) => [json!(null), json!(""), json!(false), json!(0), json!([])].contains(desired),
        (Value::String(live), Value::String(desired)) => {
            live == desired || quantity::parse(live).is_some_and(|amount| Some(amount) == quantity::parse(desired))
        }
        _ => live == desired,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::Deployment;

    use super::*;

    fn deployment(container: Value) -> Deployment {
        let spec = json!({"selector": {}, "template": {"spec": {"containers": [container]}}});
        serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap()
    }

    #[test]
    fn what_the_api_server_and_webhooks_do_is_no_difference_but_edits_are() {
        let container = |env: Value, cpu: &str| json!({"name": "c", "env": env, "resources": {"limits": {"cpu": cpu}}});
        let desired = with_digest(deployment(container(json!([{"name": "A", "value": ""}]), "0.5")));
        let is_match = |env: Value, cpu: &str, manager: &str| {
            let mut live = Deployment { metadata: desired.metadata.clone(), ..deployment(container(env, cpu)) };
            let entries = json!([{"manager": manager, "fieldsV1": {"f:spec": {}}}]);
            live.metadata.managed_fields = serde_json::from_value(entries).unwrap();
            matches(&desired, &live)
        };
        let added = json!([{"name": "INJECTED"}, {"name": "A"}]);
        assert!(is_match(added.clone(), "500m", FIELD_MANAGER));
        assert!(!is_match(added.clone(), "500m", "kubectl-edit"));
        assert!(!is_match(added, "1", FIELD_MANAGER));
        assert!(!is_match(json!([{"name": "INJECTED"}]), "500m", FIELD_MANAGER));
    }

    #[test]
    fn a_field_that_is_no_longer_set_is_a_difference() {
        let live = with_digest(deployment(json!({"name": "c", "args": ["a"]})));
        assert!(matches(&live, &live) && !matches(&with_digest(deployment(json!({"name": "c"}))), &live));
    }
}
